"""Batch norms in training: which use each batch's statistics, and what they store of those."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import NamedTuple

from samediff.core.errors import ArgumentError, NotKnownYetError, UnsupportedError
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.contract.op_values import is_built_in
from samediff.graph.graph import Graph, nodes_needed_for, sources_of
from samediff.graph.reverse import Gradient, backpropagate, or_zeros
from samediff.graph.subgraph import Subgraph, SubgraphStep
from samediff.graph.variable import Node, SDVariable, VariableType, Weight
from samediff.ops.nn.normalization import BatchNorm, TrackingBatchNorm
from samediff.ops.primitives.shapes import Identity
from samediff.training.config import TrainingConfig
from samediff.transforms.copying import copy_into, inputs_with_ranks
from samediff.transforms.walking import bodies_of, steps_within


class _Norm(NamedTuple):
    """A node that is a batch norm, or is a file format's op around one."""

    body: Subgraph
    step: SubgraphStep
    is_tracked: bool

    @property
    def positions(self) -> tuple[int, ...]:
        """Of the mean and the variance, among the node's inputs."""
        return self.step.inputs[1:3]


def store_statistics(losses: Sequence[SDVariable], config: TrainingConfig) -> None:
    """Make each statistic that training will move a variable that serves nothing else.

    A frozen one is parted from any trained weight that it was merged with. Those of a layer that
    is also applied outside the loss stay shared, as do those that its gradients read.
    """
    norms = _norms(losses, config)
    if config.batch_statistics and not norms:
        raise ArgumentError(
            "batch_statistics is set, but the loss depends on no batch norm. Exporters often fold "
            "those into the convolutions, which make_trainable then trains."
        )
    uses = {(node, i) for node, norm in norms.items() if norm.is_tracked for i in norm.positions}
    frozen = {(node, i) for node, norm in norms.items() for i in norm.positions} - uses
    for node, position in sorted(uses | frozen, key=lambda use: (use[0].position, use[1])):
        given = x = node.inputs[position]
        while x.producer is not None and type(x.producer.op) is Identity:
            x = x.producer.inputs[0]
        readers = {
            (reader, i)
            for reader, i in _reads_of(x)
            if reader not in x.graph.gradient_nodes
            and (reader in norms or not _is_same_layer(reader, node))
        }
        if (node, position) in frozen:
            is_weight = any(type(n.op) is not Identity for n, _ in readers - frozen)
            if is_weight and x.variable_type is VariableType.VARIABLE:
                _store_apart(node, position, x, VariableType.CONSTANT)
        elif x.weight is None:
            raise UnsupportedError(
                f"batch norm {node.name!r} cannot track {given.name!r}, which stores no value. "
                "Make its mean and variance with constant() or var()."
            )
        elif not readers <= uses:  # an exporter has merged it with another that was equal
            _store_apart(node, position, x, VariableType.VARIABLE)
        elif x.variable_type is VariableType.CONSTANT:
            node.graph.convert_to_variables(x)


def is_statistic(x: SDVariable) -> bool:
    """Whether it is the mean or the variance of a batch norm."""
    norms = ((_norm(reader, batch_statistics=False), i) for reader, i in _reads_of(x))
    return any(norm is not None and i in norm.positions for norm, i in norms)


def _reads_of(x: SDVariable) -> list[tuple[Node, int]]:
    return [(node, i) for node in x.consumers for i, read in enumerate(node.inputs) if read is x]


def _is_same_layer(other: Node, node: Node) -> bool:
    def stored(inputs: Sequence[SDVariable]) -> list[SDVariable]:
        return [x for x in inputs[1:] if x.weight is not None]

    is_norm = _norm(other, batch_statistics=False) is not None
    return is_norm and stored(other.inputs) == stored(node.inputs)


def _store_apart(node: Node, position: int, x: SDVariable, origin: VariableType) -> None:
    name = node.graph.unused_name(node.inputs[position].name)
    node.graph.replace_input(node, position, node.graph.add_stored(Weight(x.value), origin, name))


class TrainingCopy:
    """A private copy of what `outputs` need, in which tracked batch norms give new statistics."""

    def __init__(
        self,
        outputs: Sequence[SDVariable],
        config: TrainingConfig,
        fed_ranks: Mapping[SDVariable, int],
    ) -> None:
        self.graph, self._momentum = Graph.scratch(), 1 - config.statistics_momentum
        self.copies = copy_into(
            self.graph, sources_of(outputs), inputs_with_ranks(self.graph, fed_ranks)
        )
        self.graph.reserve_names(x.name for x in outputs[0].graph.variables)
        # Every stored mean and variance, and the next value of those that are tracked.
        self.statistics: set[SDVariable] = set()
        self.new_statistics: dict[SDVariable, SDVariable] = {}
        norms = _norms(outputs, config)
        for node in nodes_needed_for(outputs):
            inputs, norm = [self.copies[x] for x in node.inputs], norms.get(node)
            if norm is not None:
                self.statistics.update(inputs[i] for i in norm.positions)
            if norm is not None and norm.is_tracked:
                results = self._tracking(norm, inputs, node.name)
            elif config.batch_statistics and (norm := _norm_differentiated_by(node)):
                results = self._in_training(node.op, norm, inputs)
            else:
                names = [y.name for y in node.outputs]
                results = self.graph.add_node(
                    node.op, inputs, node.name, output_names=names
                ).outputs
            self.copies.update(zip(node.outputs, results))

    def _tracking(self, norm: _Norm, inputs: list[SDVariable], name: str) -> Sequence[SDVariable]:
        def apply(step: SubgraphStep, xs: list[SDVariable]) -> Sequence[SDVariable]:
            if step is not norm.step:
                return self.graph.add_node(step.op, xs).outputs
            op, stored = self._tracker(step.op), xs[1:3]
            # A layer that is applied twice moves its statistics twice.
            xs[1:3] = [self.new_statistics.get(x, x) for x in stored]
            names = [self.graph.unused_name(f"{name}:{i}") for i in range(3)]
            results = self.graph.add_node(op, xs, name, output_names=names).outputs
            self.new_statistics.update(zip(stored, results[1:]))
            return results[: step.output_count]

        return norm.body.replay(inputs, apply)

    def _tracker(self, op: DynamicCustomOp) -> DynamicCustomOp:
        if not isinstance(op, BatchNorm):
            return op
        return TrackingBatchNorm(axes=op.axes, epsilon=op.epsilon, momentum=self._momentum)

    def _in_training(
        self, op: DynamicCustomOp, norm: _Norm, inputs: Sequence[SDVariable]
    ) -> Sequence[SDVariable]:
        """The norm, or a `Gradient` of it of any order, with the batch's own statistics."""

        def apply(step: SubgraphStep, xs: list[SDVariable]) -> Sequence[SDVariable]:
            return self.graph.add_node(self._tracker(step.op), xs).outputs[: step.output_count]

        if not isinstance(op, Gradient):
            return norm.body.replay(inputs, apply)
        xs = [Identity()(x) if is_wanted else x for x, is_wanted in zip(inputs, op.wanted)]
        ys = compress(self._in_training(op.op, norm, xs), op.seeded)
        wrt = list(compress(xs, op.wanted))
        return list(map(or_zeros, backpropagate(zip(ys, inputs[len(xs) :]), wrt, given=xs), wrt))


def _norms(outputs: Sequence[SDVariable], config: TrainingConfig) -> dict[Node, _Norm]:
    found = {}
    for node in nodes_needed_for(outputs):
        if norm := _norm(node, config.batch_statistics):
            found[node] = norm
        elif _holds_layers(node.op):
            within = (x.step for x in steps_within(node.op, [x.type for x in node.inputs]))
            if any(_is_tracked(x.op, x.source, config.batch_statistics) for x in within):
                raise UnsupportedError(
                    f"a batch norm inside the branch, loop or composite {node.name!r} cannot "
                    "track statistics. Move it outside, or leave them frozen."
                )
    return found


def _norm(node: Node, batch_statistics: bool) -> _Norm | None:
    if body := _body(node):
        for step in reversed(body.steps):
            is_norm = isinstance(step.op, BatchNorm | TrackingBatchNorm)
            if is_norm and max(step.inputs[1:3]) < body.input_count:
                return _Norm(body, step, _is_tracked(step.op, node.source, batch_statistics))
    return None


def _norm_differentiated_by(node: Node) -> _Norm | None:
    op, inputs = node.op, node.inputs
    if not isinstance(op, Gradient):
        return None
    while isinstance(op, Gradient):
        inputs = inputs[: len(op.wanted)]
        op = op.op
    forward = (n for n in inputs[0].consumers if n.inputs == inputs and n.op == op)
    return next((_norm(n, batch_statistics=True) for n in forward), None)


def _is_tracked(op: DynamicCustomOp, source: object, batch_statistics: bool) -> bool:
    if isinstance(op, TrackingBatchNorm):
        return batch_statistics or source is None
    while isinstance(op, Gradient):
        op = op.op
    return batch_statistics and isinstance(op, BatchNorm)


def _holds_layers(op: DynamicCustomOp) -> bool:
    """Whether its inside is the user's or the file's: a subgraph, or a composite of their own."""
    properties = op.properties_for_function().values()
    return not is_built_in(type(op)) or any(isinstance(x, Subgraph) for x in properties)


def _body(node: Node) -> Subgraph | None:
    """The node as a subgraph, if it may be or hold a batch norm."""
    if isinstance(node.op, BatchNorm | TrackingBatchNorm):
        count, outputs = len(node.inputs), len(node.outputs)
        step = SubgraphStep(node.op, tuple(range(count)), outputs)
        return Subgraph(count, (step,), tuple(range(count, count + outputs)))
    if node.source is None or len(node.inputs) != 5 or not isinstance(node.op, CompositeOp):
        return None
    try:
        return bodies_of(node.op, [x.type for x in node.inputs])[0].subgraph
    except NotKnownYetError:
        return None
