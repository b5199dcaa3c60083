"""`samediff inspect`"""

import collections
import math
import textwrap
from typing import Annotated

import typer

from samediff.cli.terminal import Model, Outputs, Shapes, counted, parsed_shapes, print_table
from samediff.graph.variable import Node
from samediff.loading import load


def inspect(
    model: Model,
    outputs: Outputs = None,
    shapes: Shapes = None,
    weights: Annotated[bool, typer.Option("--weights", help="List the weights.")] = False,
    nodes: Annotated[bool, typer.Option("--nodes", help="List the nodes.")] = False,
) -> None:
    """Show a model's inputs, outputs, weights and ops."""
    graph = load(model, outputs=outputs, shapes=parsed_shapes(shapes))
    for title, variables in (("Inputs", graph.inputs), ("Outputs", graph.outputs)):
        print(title)
        print_table((x.name, x.type) for x in variables)

    listed = [node for node in graph.nodes if node.inputs]
    kinds = collections.Counter(map(_kind, listed))
    print(f"Ops: {counted(len(listed), 'node')}")
    print_table(kinds.most_common())
    if nodes:
        print("Nodes")
        print_table(
            (f"{y.name} {y.type}", f"= {_kind(node)}({', '.join(x.name for x in node.inputs)})")
            for node in listed
            for y in node.outputs
        )

    found = graph.make_trainable()
    sizes = [math.prod(w.tensor_type.static_shape or ()) for w in found]
    megabytes = sum(size * w.dtype.itemsize for size, w in zip(sizes, found)) / 1e6
    totals = counted(sum(sizes), "parameter"), counted(len(found), "tensor")
    print(f"Weights: {totals[0]} in {totals[1]}, {megabytes:.3g} MB")
    if weights:
        print_table((w.name, w.type) for w in found)

    if graph.metadata:
        print("Metadata")
        print_table((key, textwrap.shorten(text, 200)) for key, text in graph.metadata.items())
    if config := graph.training_config:
        state = graph.training_state
        print(f"Training: {counted(state.epoch, 'epoch')}, {counted(state.iteration, 'update')}")
        print(f"  {config.updater}")


def _kind(node: Node) -> str:
    """A file format's own op goes by the name that it has there."""
    name = node.op.properties_for_function().get("name")
    return name if node.source is not None and isinstance(name, str) else node.op.op_name
