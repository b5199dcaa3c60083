"""`samediff convert`"""

from pathlib import Path
from typing import Annotated

import typer

from samediff.cli.terminal import Model, Outputs, Shapes, note, parsed_shapes
from samediff.loading import load


def convert(
    model: Model,
    target: Annotated[Path, typer.Argument(metavar="OUT", help="Its suffix names the format.")],
    outputs: Outputs = None,
    shapes: Shapes = None,
    opset: Annotated[int | None, typer.Option(help="The ONNX opset to write.")] = None,
) -> None:
    """Write a model as .onnx or .samediff."""
    graph = load(model, outputs=outputs, shapes=parsed_shapes(shapes))
    graph.save(target, opset=opset, keep_signature=not shapes or target.suffix.lower() != ".onnx")
    note(f"Wrote {target}")
