"""A forward and a backward pass as two programs, of which the first keeps what is dear to repeat.

It keeps products, convolutions, branches and loops. The elementwise ops between those fuse into
the kernels of the backward pass, where they cost less than reading their results would.
"""

from __future__ import annotations

from collections.abc import Sequence

from samediff.core.dtypes import BOOL, STRING
from samediff.core.types import ABSENT, ListType, TensorType, ValueType
from samediff.facade.bridges.function import Flags, Function, Variables, flat_inputs
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.graph import Graph, nodes_needed_for, sources_of
from samediff.graph.reverse import Gradient
from samediff.graph.variable import Node, SDVariable, Weight
from samediff.ops.control.conditional import ControlFlow, If
from samediff.ops.control.lists import Pop, StackList, UnstackList
from samediff.ops.control.loop import TapedWhile, While
from samediff.ops.dims import dim_product
from samediff.ops.nn.attention import Attention
from samediff.ops.nn.convolution import Convolution, OnWindows
from samediff.ops.primitives.contraction import Contract, MatMul
from samediff.ops.primitives.shapes import Identity, ShapeOf, ZerosLike
from samediff.ops.primitives.slicing import Concat
from samediff.transforms.copying import copy_into
from samediff.transforms.idioms import with_idioms_replaced
from samediff.transforms.rewriting import Replacement, RewritingGraph, Rule
from samediff.transforms.walking import steps_within
from samediff.transforms.widening import widened_between

_DEAR = (Attention, Contract, ControlFlow, Convolution, MatMul, OnWindows, TapedWhile)


class Passes:
    """For the `wanted` gradients of `function`, from cotangents for its `seeded` outputs.

    `forward` gives the outputs and then the residuals. `backward` takes what the function's
    `pullback` does, and then the residuals.
    """

    def __init__(self, function: Function, wanted: Flags, seeded: Flags) -> None:
        pullback, graph = function.pullback(wanted, seeded), _Opened()
        inputs = [graph.add_input(x.type, x.name) for x in pullback.inputs]
        count = len(function.inputs)
        outputs = graph.inlined(function, inputs[:count])
        grads = graph.inlined(pullback, inputs)
        kept = _worth_keeping(outputs, grads)
        self.forward = function.between(*_forward(inputs[:count], outputs, kept))
        self.backward = function.between(*_backward(inputs, grads, kept))


class _Opened(RewritingGraph):
    """Takes apart the composites around dear ops, so that the two passes meet in the same nodes.

    The others stay whole, as the compiler's rules want to find them.
    """

    def __init__(self) -> None:
        super().__init__([Rule((Identity,), self._itself), Rule((CompositeOp,), self._whole)])
        self._stored: dict[Weight, SDVariable] = {}

    def inlined(self, function: Function, inputs: Variables) -> list[SDVariable]:
        stored = [x for x in sources_of(function.outputs) if x.weight]
        body = widened_between(*with_idioms_replaced([*function.inputs, *stored], function.outputs))
        return body.inline(self, [*inputs, *map(self._shared, stored)])

    def _shared(self, x: SDVariable) -> SDVariable:
        assert x.weight is not None
        if x.weight not in self._stored:
            name = self.unused_name(x.name)
            self._stored[x.weight] = self.add_stored(x.weight, x.variable_type, name)
        return self._stored[x.weight]

    def _itself(self, op: Identity, x: SDVariable, *_: SDVariable) -> Replacement:
        return x if type(op) is Identity else None

    def _whole(self, op: CompositeOp, *inputs: SDVariable) -> Replacement:
        kinds = [x.type for x in inputs]
        inner: DynamicCustomOp = op
        while isinstance(inner, Gradient):
            kinds = kinds[: len(inner.wanted)]
            inner = inner.op
        has_codes = any(kind.dtype.itemsize == 1 and kind.dtype != BOOL for kind in kinds)
        is_around = not isinstance(inner, _DEAR) and not has_codes and _is_dear(inner, kinds)
        return None if is_around or isinstance(inner, While) else self.add_as_is(op, inputs)


def _is_dear(op: DynamicCustomOp, kinds: Sequence[ValueType]) -> bool:
    """Dropout and batch norm ask a conditional whether they are in training, which is cheap."""
    if isinstance(op, _DEAR):
        return True
    inside = (typed.step.op for typed in steps_within(op, kinds))
    return any(isinstance(step, _DEAR) and not isinstance(step, If) for step in inside)


def _worth_keeping(outputs: Variables, grads: Variables) -> list[SDVariable]:
    """The results of dear ops that the gradients read, and that the forward pass has at hand."""
    forward, nodes = set(nodes_needed_for(outputs)), nodes_needed_for(grads)
    loops = {(node.op, node.inputs) for node in forward if isinstance(node.op, While)}

    def is_at_hand(node: Node) -> bool:
        if isinstance(node.op, TapedWhile):
            return (node.op.loop, node.inputs) in loops
        return node in forward and _is_dear(node.op, [x.type for x in node.inputs])

    read, kept = set(grads), []
    for node in reversed(nodes):
        needed = [y for y in node.outputs if y in read]
        if not needed or isinstance(node.op, ShapeOf | ZerosLike):
            continue
        if is_at_hand(node) and all(_fits_an_array(y.type) for y in needed):
            kept += needed
        else:
            read.update(node.inputs)
    return kept


def _fits_an_array(kind: ValueType) -> bool:
    if isinstance(kind, ListType):
        return kind.depth == 1 and kind.element_shape is not None and None not in kind.element_shape
    return isinstance(kind, TensorType) and kind != ABSENT and kind.dtype != STRING


def _element_shape(items: SDVariable) -> SDVariable:
    """Inference knows it, so the compiled program pops nothing."""
    return Pop().outputs(items)[1].shape_of()


def _forward(inputs: Variables, outputs: Variables, kept: Variables) -> tuple[Variables, Variables]:
    graph = Graph.scratch()
    copies = {x: graph.add_input(x.type, x.name) for x in inputs}
    copies = copy_into(graph, [*outputs, *kept], copies, keep_names=False)
    residuals = (_as_fed(copies[x]) for x in kept)
    return [copies[x] for x in inputs], [*(copies[y] for y in outputs), *residuals]


def _as_fed(x: SDVariable) -> SDVariable:
    """A tensor as a vector, or a list as a matrix with a row for each element."""
    if not isinstance(x.type, ListType):
        return x.reshape(-1)
    stack = StackList()(x, _element_shape(x))
    return stack.reshape([stack.dim(0), dim_product(stack.sizes[1:])])


def _backward(inputs: Variables, grads: Variables, kept: Variables) -> tuple[Variables, Variables]:
    """The op that made a residual stays, but only its shape is read, so it is never run."""
    graph = Graph.scratch()
    copies = {x: graph.add_input(x.type, x.name) for x in inputs}
    copies = copy_into(graph, sources_of(grads), copies, keep_names=False)
    fed = dict.fromkeys(kept, inputs[0])
    for node in nodes_needed_for(grads):
        results = graph.add_node(node.op, [copies[x] for x in node.inputs]).outputs
        for y, result in zip(node.outputs, results):
            if y in fed:
                fed[y], result = _fed_in_place_of(result)
            copies[y] = result
    return [*(copies[x] for x in inputs), *fed.values()], [copies[y] for y in grads]


def _fed_in_place_of(x: SDVariable) -> tuple[SDVariable, SDVariable]:
    """A new input, and its contents with the type of `x`."""
    if not isinstance(x.type, ListType):
        (vector,), (shaped,) = flat_inputs([x])
        return vector, shaped
    rows = x.graph.add_input(TensorType.with_dynamic_dims(x.dtype, [None, None]))
    return rows, UnstackList()(rows.reshape(Concat(0)(rows.shape_of()[:1], _element_shape(x))))
