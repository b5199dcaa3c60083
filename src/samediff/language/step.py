"""A decoder's graph as one step of generation: new ids in, the last logits and new rows out."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, cast

from samediff.core.dtypes import INT64, DataType, is_half
from samediff.core.sizes import Shape, Size, Substitution, Symbol, symbols_in
from samediff.core.types import TensorType
from samediff.graph.graph import Graph, sources_of
from samediff.graph.subgraph import Subgraph, SubgraphStep
from samediff.graph.variable import Dim, Node, SDVariable
from samediff.language.signature import KEPT_LOGITS, Signature, State
from samediff.ops.control.conditional import If
from samediff.ops.primitives.contraction import MatMul
from samediff.ops.primitives.elementwise import Elementwise
from samediff.ops.primitives.slicing import narrow
from samediff.ops.tensors.creation import iota
from samediff.transforms.copying import copy_into

# The ops of a head that treat each position by itself, besides the elementwise primitives.
_PRODUCTS = ("MatMul", "MatMulNBits", "MatMulInteger")
_ELEMENTWISE = ("Cast", "Div")
_COMPARISONS = ("Greater", "GreaterOrEqual")


class DecoderStep(NamedTuple):
    """`ids` are [1, length], and `past` counts the tokens before them.

    An input for a state that is `appended` to has room to spare along its axis, and its output has
    only the new rows. Any other state goes in and comes out whole.
    """

    ids: SDVariable
    past: SDVariable
    states: Sequence[SDVariable]
    logits: SDVariable
    new_states: Sequence[SDVariable]
    appended: Sequence[bool]


def step_of(graph: Graph, signature: Signature, has_past: bool) -> DecoderStep:
    """It is in a graph of its own, which shares the weights. `has_past` chooses a merged branch."""
    appended = [state.axis is not None for state in signature.states]
    step = _step(graph, signature, has_past, appended)
    # A cache that drops old rows, as some sliding windows do, shows only in what comes out.
    return step if step.appended == appended else _step(graph, signature, has_past, step.appended)


def stored_type(graph: Graph, state: State) -> DataType:
    """A model that rounds its past to 16 bits before all else needs no more kept."""
    readers = graph[state.past].consumers
    kinds = {node.outputs[0].dtype if _name(node) == "Cast" else state.dtype for node in readers}
    return kind if len(kinds) == 1 and is_half(kind := kinds.pop()) else state.dtype


def length_limits(graph: Graph, signature: Signature) -> list[int]:
    """The lengths beyond which the graph treats every token otherwise, as LongRoPE does.

    It compares the whole text's length, or its last position, with each of them.
    """
    counters = {graph[name] for name in (signature.mask, signature.positions) if name}
    limits = set()
    for node in graph.nodes:
        if _name(node) in _COMPARISONS and node.outputs[0].shape in ((), (1,)):
            length, limit = node.inputs[0], node.inputs[1].tensor_type.constant
            if limit is not None and counters.intersection(sources_of([length])):
                limits.add(int(limit.item()))
    return sorted(limit for limit in limits if limit > 1)


def _step(
    graph: Graph, signature: Signature, has_past: bool, appended: Sequence[bool]
) -> DecoderStep:
    target, capacity = Graph.scratch(), Symbol("capacity").size
    declared = graph[signature.ids].shape
    length = declared[1] if declared and isinstance(declared[1], int) else Symbol("length").size
    ids = target.add_input(TensorType(graph[signature.ids].dtype, (1, length)), "ids")
    past_input = target.add_input(TensorType(INT64, ()), "past")
    # Read as a size once, it is the same symbol everywhere.
    past = iota(past_input, ids).dim(0) if has_past and signature.states else 0
    given = _given(signature, ids, past, has_past)
    old_rows, new_rows = _narrowing(0, past), _narrowing(past, ids.dim(1))
    states = []
    axes = [state.axis if grows else None for state, grows in zip(signature.states, appended)]
    for state, axis in zip(signature.states, axes):
        shape = list[Size](state.empty(1).shape)
        if state.axis is not None:
            shape[state.axis] = Symbol("kept").size if axis is None else capacity
        x = target.add_input(TensorType(stored_type(graph, state), tuple(shape)), state.past)
        given[state.past] = (x if axis is None else old_rows(x, axis)).cast_to(state.dtype)
        states.append(x)
    wanted = [graph[signature.logits], *(graph[state.present] for state in signature.states)]
    logits, *presents = _copied(target, wanted, {graph[name]: x for name, x in given.items()})
    new_states, grew = [], []
    for state, x, present, axis in zip(signature.states, states, presents, axes):
        rows = None
        if axis is not None and present.shape is not None:
            expected = given[state.past].dims[axis] + length
            rows = new_rows(present, axis) if _agree(present.dims[axis], expected) else None
        grew.append(rows is not None)
        new_states.append((present if rows is None else rows).cast_to(x.dtype))
    return DecoderStep(ids, past_input, states, _at_last(logits), new_states, grew)


def _narrowing(start: Dim, count: Dim) -> Callable[[SDVariable, int], SDVariable]:
    """`narrow`, in which all the states of one shape share the nodes that give the bounds."""
    firsts: dict[tuple[Shape, int], Node] = {}

    def narrowed(x: SDVariable, axis: int) -> SDVariable:
        if (node := firsts.get((x.dims, axis))) is None:
            node = firsts[x.dims, axis] = cast(Node, narrow(x, axis, start, count).producer)
            return node.outputs[0]
        return x.graph.add_node(node.op, [x, *node.inputs[1:]]).outputs[0]

    return narrowed


@functools.lru_cache(maxsize=8)
def _agree(a: Size, b: Size) -> bool:
    """Whether two sizes are equal for short and long texts, however they are written."""
    symbols = list(symbols_in(b))
    trials = itertools.product((1, 2**24), repeat=len(symbols))
    return all(Substitution(dict(zip(symbols, trial)))(a - b) == 0 for trial in trials)


def _given(
    signature: Signature, ids: SDVariable, past: Dim, has_past: bool
) -> dict[str, SDVariable]:
    """What stands for each input but the states."""
    graph, length = ids.graph, ids.dim(1)

    def filled(name: str, number: int, shape: Sequence[Dim] | None = None) -> SDVariable:
        dtype, rank = signature.inputs[name]
        return graph.literal(number, dtype).broadcast_to([1] * rank if shape is None else shape)

    given = {signature.ids: ids}
    if name := signature.mask:
        given[name] = filled(name, 1, [1, past + length])
    if name := signature.positions:
        given[name] = (iota(length, ids) + past).expand_dims(0).cast_to(signature.inputs[name][0])
    if name := signature.cache_switch:
        given[name] = filled(name, has_past)
    for name in signature.zeros:
        given[name] = filled(name, 1) if name in KEPT_LOGITS else filled(name, 0, ids.sizes)
    return given


def _copied(
    target: Graph, wanted: Sequence[SDVariable], given: Mapping[SDVariable, SDVariable]
) -> list[SDVariable]:
    """Of a merged decoder, only the branch that is taken, so that its head can be seen."""

    def add(step: SubgraphStep, inputs: list[SDVariable]) -> Sequence[SDVariable]:
        op = step.op
        if isinstance(op, If) and (fixed := inputs[0].tensor_type.constant) is not None:
            return op.branch(fixed.item()).replay(inputs[1:], add)
        if "sliding_window_cache" in (attributes := dict(getattr(op, "attributes", ()))):
            # A cache that keeps all its rows grows in place, and can be cut back.
            op = op.replace(attributes=tuple((attributes | {"sliding_window_cache": 0}).items()))
        return target.add_node(op, inputs, default_name=step.name).outputs

    sources = sources_of(wanted)
    copies = copy_into(target, sources, given, keep_names=False)
    return Subgraph.between(sources, wanted).replay([copies[x] for x in sources], add)


def _at_last(y: SDVariable) -> SDVariable:
    """The last position of [1, length, tokens], cut out before the head's product if it can be."""
    node = y.producer
    if node is None or y.shape is None or not y.type.symbols or not _is_positionwise(node):
        return _last(y)

    def taken(x: SDVariable) -> SDVariable:
        return _at_last(x) if x.dims[2] == y.dims[2] else _last(x)

    inputs = [taken(x) if x.type.symbols else x for x in node.inputs]
    return y.graph.add_node(node.op, inputs).outputs[0]


def _last(x: SDVariable) -> SDVariable:
    return x[:, -1:] if x.shape is None else narrow(x, 1, x.dim(1) - 1, 1)


def _name(node: Node) -> str:
    """Its op's, as ONNX has it."""
    return getattr(node.op, "name", type(node.op).__name__)


def _is_positionwise(node: Node) -> bool:
    (y, *others), is_product = node.outputs, _name(node) in _PRODUCTS
    if isinstance(node.op, MatMul) and (node.op.transpose_a or node.op.transpose_result):
        return False
    if not (is_product or isinstance(node.op, Elementwise) or _name(node) in _ELEMENTWISE):
        return False
    # What has the positions has them on its second axis, and no product sums over them.
    along = [x for x in node.inputs if x.type.symbols]
    is_plain = all(x.shape is not None and x.dims[:-1] == y.dims[:-1] for x in along)
    return not others and is_plain and (not is_product or along == [node.inputs[0]])
