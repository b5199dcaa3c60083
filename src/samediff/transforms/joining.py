"""Uses one graph inside another."""

import re
from collections.abc import Mapping, Sequence

from samediff.core.checks import may_be_equal
from samediff.core.errors import DataTypeError, GraphError, ShapeError
from samediff.core.sizes import SizeExpr, Substitution
from samediff.core.types import TensorType, ValueType
from samediff.graph import editing
from samediff.graph.graph import Graph, nodes_needed_for, sources_of
from samediff.graph.reverse import varying_with
from samediff.graph.seeds import holds_drawn_seed, reseeded, seed_or_drawn
from samediff.graph.variable import Node, SDVariable, Weight


def invoke(
    target: Graph,
    outputs: Sequence[SDVariable],
    given: Mapping[SDVariable, SDVariable],
    scope: str,
    share_weights: bool = False,
) -> list[SDVariable]:
    """Copy what `outputs` need into `target`, with `given` in the places of some variables.

    Copies are named `scope/name`. With `share_weights`, stored values that an earlier such call
    copied are used again. Unseeded random ops draw other values than in any other copy.
    """
    for own, stand_in in given.items():
        _require_fit(own, stand_in)
    copies, sources = dict(given), sources_of(outputs, given)
    prefix = _unused_scope(target, scope)
    nodes = nodes_needed_for(outputs, given)
    ops = tuple(node.op for node in nodes)
    if holds_drawn_seed(ops):
        ops = reseeded(ops, seed_or_drawn(None))
    added = []
    try:
        with target.undoing_on_error():
            for x in sources:
                name = f"{scope if share_weights and x.weight else prefix}/{x.name}"
                is_shared = share_weights and x.weight is not None
                copy = _earlier_copy(target, x, name, nodes) if is_shared else None
                if copy is None:
                    added.append(copy := _copy_source(target, x, name, is_shared))
                copies[x] = copy
            with target.name_scope(prefix):
                for node, op in zip(nodes, ops):
                    # The node's `source` stays behind: it may be of another version of its format.
                    names = [f"{target.current_name_scope}/{y.name}" for y in node.outputs]
                    inputs = [copies[x] for x in node.inputs]
                    results = target.add_node(op, inputs, node.name, output_names=names).outputs
                    for y, y_copy in zip(node.outputs, results):
                        copies.setdefault(y, y_copy)
    except BaseException:
        target.remove(variables=added)
        raise
    return [copies[y] for y in outputs]


def _copy_source(target: Graph, x: SDVariable, name: str, is_shared: bool) -> SDVariable:
    if x.weight is None:
        return target.add_input(_with_sizes_of(target, x.type), name)
    weight = Weight(editing.stored_weight(x).array.copy())
    copy = target.add_stored(weight, x.variable_type, name)
    if not is_shared:
        return copy
    target.function_weights[x.graph.lineage, name] = weight
    return copy.rename(name)  # it belongs to no name scope of one use


def _earlier_copy(
    target: Graph, x: SDVariable, name: str, nodes: Sequence[Node]
) -> SDVariable | None:
    """What an earlier use of a function made of its stored value `x`, whatever it is now named."""
    known = target.function_weights
    if (weight := known.get((x.graph.lineage, name)) or known.get((None, name))) is not None:
        for copy in target.variables:
            if copy.weight is weight:
                return copy
    if name not in target:
        return None
    copy = target[name]
    if copy.weight not in target.unclaimed_weights or not _shows_a_use(copy, x, nodes):
        raise GraphError(
            f"the function's {x.name!r} would be named {name!r}, but the target has that from "
            f"elsewhere. Rename one, or pass inputs={{{x.name!r}: {name!r}, ...}} to use it."
        )
    known[x.graph.lineage, name] = editing.stored_weight(copy)
    return copy


def _shows_a_use(copy: SDVariable, x: SDVariable, nodes: Sequence[Node]) -> bool:
    """Whether `copy` is read under the names that a use of the function's `nodes` leaves behind."""
    scope = re.escape(copy.name.removesuffix(f"/{x.name}"))
    own = "|".join(re.escape(y.name) for y in varying_with([x], nodes) if y is not x)
    pattern = re.compile(rf"(.*/)?{scope}(_\d+)?/({own})")
    is_alike = (copy.dtype, copy.shape) == (x.dtype, x.shape)
    return is_alike and any(
        pattern.fullmatch(y.name) for y in varying_with([copy], copy.graph.nodes)
    )


def _with_sizes_of(target: Graph, kind: ValueType) -> ValueType:
    """One name is one size throughout a graph, so "batch" becomes the target's."""
    if not isinstance(kind, TensorType) or kind.shape is None:
        return kind
    symbols = list(kind.symbols)
    sizes = target.declared_shape([None if s.name == "?" else s.name for s in symbols])
    substitute = Substitution(dict(zip(symbols, sizes or ())))
    shape = (substitute(size) if isinstance(size, SizeExpr) else size for size in kind.shape)
    return TensorType(kind.dtype, tuple(shape))


def _unused_scope(target: Graph, scope: str) -> str:
    outer = f"{target.current_name_scope}/" if target.current_name_scope else ""
    names = [x.name for x in target.variables if x.name.startswith(outer + scope)]
    candidate, count = scope, 0
    while any(name.startswith(f"{outer}{candidate}/") for name in names):
        count += 1
        candidate = f"{scope}_{count}"
    return candidate


def _require_fit(own: SDVariable, stand_in: SDVariable) -> None:
    found = f"{stand_in.name!r} is {stand_in.type}, but it stands for {own.name!r}, {own.type}."
    if own.dtype != stand_in.dtype:
        raise DataTypeError(f"{found} Convert it with cast_to.")
    a, b = own.shape, stand_in.shape
    if a is not None and b is not None and (len(a) != len(b) or not all(map(may_be_equal, a, b))):
        raise ShapeError(f"{found} Give it that shape, with reshape or permute.")
