"""`samediff convert`"""

from pathlib import Path
from typing import Annotated

import typer

from samediff.cli.arguments import Model, Outputs, Shapes, TrustShapes, parsed_shapes
from samediff.cli.targets import MODEL_SUFFIXES, require_target, save_model
from samediff.cli.terminal import note, working
from samediff.core.errors import ArgumentError, some_quoted
from samediff.loading import load
from samediff.training.gradient_outputs import add_gradient_outputs


def convert(
    model: Model,
    target: Annotated[Path, typer.Argument(metavar="OUT", help="Its suffix names the format.")],
    outputs: Outputs = None,
    shapes: Shapes = None,
    trust_shapes: TrustShapes = False,
    opset: Annotated[int | None, typer.Option(help="The ONNX opset to write.")] = None,
    gradients: Annotated[
        bool, typer.Option("--gradients", help="Add an output NAME-grad for each float input.")
    ] = False,
    losses: Annotated[
        list[str] | None,
        typer.Option("--loss", metavar="NAME", help="Differentiate this, and not the outputs."),
    ] = None,
    wrt: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="In place of the inputs: a tensor, or weights as in 'fc.*'. Repeatable.",
        ),
    ] = None,
    cotangents: Annotated[
        bool,
        typer.Option("--cotangents", help="Weight each output by a new input, NAME-cotangent."),
    ] = False,
) -> None:
    """Write a model as .onnx or .samediff, with gradients if asked."""
    require_target(target, MODEL_SUFFIXES, [model])
    if (losses or wrt or cotangents) and not gradients:
        raise ArgumentError("--loss, --wrt and --cotangents need --gradients. Add that.")
    with working(f"Loading {model}"):
        graph = load(
            model, outputs=outputs, shapes=parsed_shapes(shapes), trust_shapes=trust_shapes
        )
    if gradients:
        added = add_gradient_outputs(graph, losses or (), wrt or (), cotangents)
        note(f"Differentiating {', plus '.join(added.terms)}")
        note(f"New outputs: {some_quoted(y.name for y in added.gradients)}")
    with working(f"Writing {target}"):
        save_model(graph, target, has_new_shapes=bool(shapes), opset=opset)
    note(f"Wrote {target}")
