"""`samediff convert`"""

from pathlib import Path
from typing import Annotated

import typer

from samediff.cli.arguments import Model, Outputs, Shapes, TrustShapes
from samediff.cli.models import load_model
from samediff.cli.targets import MODEL_SUFFIXES, require_target, save_model
from samediff.cli.terminal import note, working
from samediff.core.errors import ArgumentError, some_quoted
from samediff.training.gradient_outputs import add_gradient_outputs, add_jacobian_outputs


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
    jacobian: Annotated[
        bool,
        typer.Option(
            "--jacobian", help="Add an output OUTPUT-INPUT-jacobian for each pair of floats."
        ),
    ] = False,
    per_example: Annotated[
        bool,
        typer.Option("--per-example", help="Give each example of a batch a Jacobian of its own."),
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
    """Write a model as .onnx or .samediff, with gradients or Jacobians if asked."""
    require_target(target, MODEL_SUFFIXES, [model])
    if (cotangents or ((losses or wrt) and not jacobian)) and not gradients:
        raise ArgumentError("--loss, --wrt and --cotangents need --gradients. Add that.")
    if per_example and not jacobian:
        raise ArgumentError("--per-example needs --jacobian. Add that.")
    graph = load_model(model, outputs, shapes, trust_shapes)
    targets = losses or graph.outputs  # before any gradients join them
    if gradients:
        added = add_gradient_outputs(graph, losses or (), wrt or (), cotangents)
        note(f"Differentiating {', plus '.join(added.terms)}")
        note(f"New outputs: {some_quoted(y.name for y in added.gradients)}")
    if jacobian:
        for y in add_jacobian_outputs(graph, graph.resolve(targets), wrt or (), per_example):
            note(f"New output: {y.name!r}, {y.type}")
    with working(f"Writing {target}"):
        save_model(graph, target, has_new_shapes=bool(shapes), opset=opset)
    note(f"Wrote {target}")
