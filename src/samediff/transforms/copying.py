"""Private copies of a graph, for passes to work on."""

from collections.abc import Iterable, Mapping

from samediff.core.types import TensorType
from samediff.graph.graph import Graph, nodes_needed_for, sources_of
from samediff.graph.variable import SDVariable


def copy_into(
    target: Graph,
    outputs: Iterable[SDVariable],
    replacements: Mapping[SDVariable, SDVariable] | None = None,
    keep_names: bool = True,
) -> dict[SDVariable, SDVariable]:
    """Copy what `outputs` need into `target`, and return each variable's copy.

    Stored values are shared with the original. `replacements` gives the copies of some variables.
    """
    outputs, copies = list(outputs), dict(replacements or {})
    nodes = nodes_needed_for(outputs, given=copies)
    for x in sources_of(outputs, given=copies):
        name = x.name if keep_names else None
        if x.weight is None:
            copies[x] = target.add_input(x.type, name)
        else:
            copies[x] = target.add_stored(x.weight, x.variable_type, name)
    for node in nodes:
        copy = target.add_node(
            node.op,
            [copies[x] for x in node.inputs],
            node.name if keep_names else None,
            output_names=[y.name for y in node.outputs] if keep_names else (),
            source=node.source,
        )
        for y, y_copy in zip(node.outputs, copy.outputs):
            copies.setdefault(y, y_copy)
    return copies


def inputs_with_ranks(
    target: Graph, ranks: Mapping[SDVariable, int]
) -> dict[SDVariable, SDVariable]:
    """Replacements for placeholders without a shape, which have these ranks."""
    return {
        x: target.add_input(TensorType.with_dynamic_dims(x.dtype, [None] * rank), x.name)
        for x, rank in ranks.items()
    }
