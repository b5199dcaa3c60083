"""Lowering: from the user's graph to primitives whose every size is an expression."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, cast

from samediff.compiler.backend import Backend
from samediff.compiler.ir.buffers import RUN_NUMBER
from samediff.compiler.ir.ops import Branch, Commit, Loop, ReadSizes, Region, Result, Sizes
from samediff.compiler.passes.caches import CACHE_RULES
from samediff.compiler.passes.group_norms import GROUP_NORM_RULES
from samediff.compiler.passes.long_products import multiply_within_range
from samediff.compiler.passes.quantization import QUANTIZATION_RULES
from samediff.compiler.passes.ranks import has_ranks_from_sizes, rules_for_usual_ranks
from samediff.compiler.passes.seeds import SeedWeight
from samediff.core import progress
from samediff.core.checks import collecting_checks, may_be_nonnegative
from samediff.core.dtypes import INT64
from samediff.core.errors import IndexRangeError, SameDiffError, ShapeError
from samediff.core.limits import MOST_ELEMENTS
from samediff.core.sizes import Shape, next_serial, product
from samediff.core.types import TensorType, ValueType, either, forget_symbols_after
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.subgraph import Subgraph
from samediff.graph.task import Task
from samediff.graph.variable import Node, SDVariable, VariableType
from samediff.ops.control.conditional import If
from samediff.ops.control.loop import TapedWhile, While, settled_types
from samediff.ops.ml.labels import Labelling
from samediff.ops.primitives.padding import PadConstant
from samediff.ops.primitives.shapes import Reshape, SizeAt, SizeVector
from samediff.ops.primitives.sources import DrawnSeed, IsTraining, RunNumber
from samediff.transforms.copying import copy_into
from samediff.transforms.rewriting import Replacement, RewritingGraph, Rule
from samediff.transforms.simplify import SIMPLIFICATIONS
from samediff.transforms.widening import copy_widened

Tapes: TypeAlias = dict[DynamicCustomOp, TapedWhile]  # by their loops


class LoweredGraph(RewritingGraph):
    """In this graph, `node.source` is the name of the user's node that a node came from."""

    def __init__(
        self,
        backend: Backend,
        training: bool,
        taped: Tapes,
        assuming: Sequence[Rule],
        origin: str = "",
    ) -> None:
        """`taped` gains the loops that are differentiated. Those in it get their tapes at once."""
        super().__init__(
            [
                Rule((DynamicCustomOp,), self._read_sizes),
                Rule((SizeAt, SizeVector), self._known_sizes),
                *SIMPLIFICATIONS,
                *assuming,
                multiply_within_range,
                *GROUP_NORM_RULES,
                *CACHE_RULES,
                Rule((DrawnSeed,), self._stored_seed),
                Rule((IsTraining,), lambda op: self.literal(training)),
                Rule(
                    (RunNumber,),
                    lambda op: self.add_node(Sizes(INT64, (), (RUN_NUMBER.size,)), []).outputs,
                ),
                *QUANTIZATION_RULES,
                *backend.rules(training),
                Rule((If,), self._branch),
                Rule((TapedWhile,), lambda op, *inputs: taped.update({op.loop: op})),
                Rule((While,), self._loop),
            ]
        )
        self.checks = []
        self._counted: set[Shape] = set()
        self._settings, self._origin = (backend, training, taped, assuming), origin
        self._taped = taped

    def add_node(
        self, op: DynamicCustomOp, inputs: Sequence[SDVariable], name: str | None = None, **_: Any
    ) -> Node:
        if name:
            self._origin = name
            progress.report("simplifying")
        return super().add_node(op, inputs)

    def add_as_is(self, op: DynamicCustomOp, inputs: Sequence[SDVariable]) -> Sequence[SDVariable]:
        outputs = super().add_as_is(op, inputs)
        for y in outputs:
            assert y.producer is not None
            y.producer.source = self._origin
            if isinstance(y.type, TensorType) and y.shape and y.dims not in self._counted:
                self._check_count(y.dims)
        return outputs

    def _check_count(self, shape: Shape) -> None:
        """A view has no memory to run out of, but the count of its elements must not wrap."""
        self._counted.add(shape)
        with collecting_checks(self.checks):
            may_be_nonnegative(MOST_ELEMENTS - product(shape))

    def result(self, variable: SDVariable) -> SDVariable:
        """A copy of its own, which is never shared with an equal one."""
        return self.add_as_is(Result(), [variable])[0]

    def settled(self, variable: SDVariable) -> SDVariable:
        kind = variable.type
        if not isinstance(kind, TensorType) or kind.known is None or kind.constant is not None:
            return super().settled(variable)
        is_settled = variable.producer is not None and isinstance(variable.producer.op, Sizes)
        if is_settled or None in kind.known.flat:
            return variable
        return self._holding(kind)

    def _holding(self, kind: TensorType) -> SDVariable:
        if kind.constant is not None:
            return self.literal(kind.constant)
        op = Sizes(kind.dtype, kind.elements.shape, tuple(kind.elements.flat))
        return self.add_node(op, []).outputs[0]

    def _known_sizes(self, op: DynamicCustomOp, *inputs: SDVariable) -> Replacement:
        """These are a large share of all ops, and their parts would come to the same."""
        kinds = [x.type for x in inputs]
        if isinstance(op, SizeAt):
            is_known = op.size_of(*kinds) is not None
        else:
            is_known = all(_is_known_size(kind) for kind in kinds)
        return self._holding(cast(TensorType, op.infer(*kinds)[0])) if is_known else None

    def _stored_seed(self, op: DrawnSeed) -> Replacement:
        return self.add_stored(SeedWeight(op), VariableType.VARIABLE, None)

    def _read_sizes(self, op: DynamicCustomOp, *inputs: SDVariable) -> Replacement:
        """Sizes that depend on data get symbols before an op uses them."""
        if not op.size_inputs:
            return None
        read = list(inputs)
        for position in (position for position in op.size_inputs if position < len(inputs)):
            kind = inputs[position].type
            if isinstance(kind, TensorType) and kind.is_small and None in kind.elements.flat:
                # Only the last such input counts elements. Any before it hold offsets.
                signed = isinstance(op, Reshape | PadConstant) or position != op.size_inputs[-1]
                read[position] = ReadSizes(signed)(inputs[position])
        return None if read == list(inputs) else self.add_node(op, read).outputs

    def _region(
        self, body: Subgraph, kinds: Sequence[ValueType], has_condition: bool = False
    ) -> Region:
        graph = LoweredGraph(*self._settings, self._origin)
        parameters = [graph.add_input(kind) for kind in kinds]
        results = body.inline(graph, [graph.settled(x) for x in parameters])
        if has_condition:
            results[0] = results[0].reshape(())
        return Region(graph, parameters, [graph.result(y) for y in results])

    def _branch(self, op: If, condition: SDVariable, *inputs: SDVariable) -> Replacement:
        serial, kinds = next_serial(), [x.type for x in inputs]
        try:
            regions = tuple(self._region(op.branch(taken), kinds) for taken in (True, False))
        except (ShapeError, IndexRangeError):
            return None  # a branch that fails if it is taken, which a host step will find out
        outputs = ([forget_symbols_after(serial, y.type) for y in r.results] for r in regions)
        lowered = Branch(regions, tuple(map(either, *outputs)))
        return self.add_as_is(lowered, [condition.reshape(()), *inputs])

    def _loop(self, op: While, condition: SDVariable, *inputs: SDVariable) -> Replacement:
        if op in self._taped:
            return self._taped[op].outputs(condition, *inputs)[: op.state_count]
        state, invariants = inputs[: op.state_count], inputs[op.state_count :]
        regions = []

        def step(kinds: Sequence[ValueType]) -> list[ValueType]:
            regions.append(self._region(op.body, [*kinds, *(x.type for x in invariants)], True))
            return [y.type for y in regions[-1].results[1:]]

        try:
            kinds = settled_types([x.type for x in state], step)
        except (ShapeError, IndexRangeError):
            return None  # likewise, for a loop that may make no step
        carried = [self.result(x) for x in (condition.reshape(()), *state)]
        return self.add_as_is(Loop((regions[-1],), tuple(kinds)), [*carried, *invariants])


def _is_known_size(kind: ValueType) -> bool:
    is_size = isinstance(kind, TensorType) and (kind.dtype, kind.shape) == (INT64, ())
    return is_size and cast(TensorType, kind).known is not None


def lower(task: Task, kinds: Mapping[SDVariable, ValueType], backend: Backend) -> Region:
    """The task for inputs of these types. It gives the outputs, then any commit's condition."""
    if has_ranks_from_sizes(task):
        # If the rest of the graph does not fit the usual ranks, the feeds must have others.
        with contextlib.suppress(SameDiffError):
            return _with_tapes(task, kinds, backend, rules_for_usual_ranks(kinds.values()))
    return _with_tapes(task, kinds, backend, ())


def _with_tapes(
    task: Task, kinds: Mapping[SDVariable, ValueType], backend: Backend, assuming: Sequence[Rule]
) -> Region:
    taped: Tapes = {}
    settings = backend, task.training, taped, assuming
    region = _lowered(task, kinds, LoweredGraph(*settings))
    # Knowing which loops need tapes, the forward pass can fill them, and run only once.
    return _lowered(task, kinds, LoweredGraph(*settings)) if taped else region


def _lowered(task: Task, kinds: Mapping[SDVariable, ValueType], graph: LoweredGraph) -> Region:
    parameters = [graph.add_input(kinds[x], x.name) for x in task.inputs]
    sources = copy_into(graph, task.stored)  # before any node, which might take one's name
    sources.update(zip(task.inputs, map(graph.settled, parameters)))
    copies = copy_widened(graph, task.results, sources)
    wanted = [copies[y] for y in task.outputs]
    labellings = []
    for position, y in enumerate(wanted):
        match y.producer:
            case Node(op=Labelling() as op, inputs=[x]) if x.shape is not None:
                wanted[position] = x
                labellings.append((position, op))
    if task.updates:
        condition = graph.literal(True) if task.commit_if is None else copies[task.commit_if]
        wanted.append(condition.min())
    results = [graph.result(y) for y in wanted]
    for group in task.updates:
        stored = [copies[x] for x in group]
        new = [copies[y].cast_to(x.dtype).reshape(x.sizes) for x, y in zip(stored, group.values())]
        graph.add_as_is(Commit(), stored + new)
    return Region(graph, parameters, results, labellings)
