"""From a lowered graph to steps: kernels, host steps, checks and control flow, in order."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import cast

from samediff.compiler.buffers import Buffer
from samediff.compiler.fusion import LOOPED, Group, fuse
from samediff.compiler.generation import Generator
from samediff.compiler.kernels.operations import has_machine_code
from samediff.compiler.kernels.storage import is_native
from samediff.compiler.lowered_ops import (
    Branch,
    Commit,
    Loop,
    Lowered,
    ReadSizes,
    Region,
    Regional,
    Result,
)
from samediff.compiler.machine.target import Target
from samediff.compiler.steps import (
    Boxed,
    Check,
    Conditional,
    HostStep,
    Launch,
    Move,
    Place,
    Read,
    Repeat,
    Step,
)
from samediff.core.sizes import Symbol, as_symbol, symbols_in
from samediff.core.types import TensorType, ValueType
from samediff.graph.variable import Node, SDVariable, Weight
from samediff.ops.elementwise import Elementwise
from samediff.ops.shapes import Identity
from samediff.ops.sources import Literal


def place_for(kind: ValueType) -> Place:
    if isinstance(kind, TensorType) and kind.shape is not None and is_native(kind.dtype):
        return Buffer.row_major(kind.dtype, kind.shape)
    return Boxed()


class Scheduler:
    """What depends on weights alone, such as packing them, goes to `preparation`, not a run."""

    def __init__(self, target: Target, given: Iterable[Symbol], changing: Iterable[Weight]) -> None:
        self.target = target
        self.places: dict[SDVariable, Place] = {}
        self.weights: dict[Place, Weight] = {}
        self.preparation: list[Step] = []
        self._bound, self._changing = set(given), set(changing)
        self._static: set[SDVariable] = set()

    def block(self, region: Region, arguments: Sequence[Place]) -> list[Step]:
        self.places.update(zip(region.parameters, arguments))
        nodes = _needed_nodes(region, self._bound)
        on_host = set(filter(_needs_host, nodes))
        self._place_sources(region, nodes, on_host)
        groups = fuse(nodes, on_host, self._static)
        steps: list[Step] = []
        unchecked = dict.fromkeys(region.graph.checks or ())
        commits, known = [], -1
        for node in [*(node for node in nodes if node in groups), None]:
            if known != (known := len(self._bound)):
                ready = [margin for margin in unchecked if symbols_in(margin) <= self._bound]
                steps += [Check([unchecked.pop(margin) or margin for margin in ready])]
            if node is None or (isinstance(node.op, Literal) and node not in on_host):
                continue
            if isinstance(node.op, Commit):
                commits.append(node)
            elif node.outputs[0] in self._static:
                self.preparation += self._steps_for(node, groups[node], on_host=False)
            else:
                steps += self._steps_for(node, groups[node], node in on_host)
        return steps + (self._commit(commits, region.results[-1]) if commits else [])

    def _place_sources(self, region: Region, nodes: Sequence[Node], on_host: set[Node]) -> None:
        """Give places to weights and literals, and find what is computed from those alone."""

        def hold(x: SDVariable, weight: Weight) -> None:
            self.places[x] = place_for(x.type)
            self.weights[self.places[x]] = weight
            if weight not in self._changing:
                self._static.add(x)

        for x in region.graph.variables:
            if x.weight is not None:
                hold(x, x.weight)
        for node in nodes:
            if node in on_host or isinstance(node.op, Result | Commit | Regional | ReadSizes):
                continue
            if isinstance(node.op, Literal):
                hold(node.outputs[0], Weight(node.op.array.copy()))
            elif self._static.issuperset(node.inputs) and not node.outputs[0].type.symbols:
                self._static.add(node.outputs[0])

    def _generator(self) -> Generator:
        # A generator meets only native values: any op that reads another is a host step.
        return Generator(self.target, cast(dict[SDVariable, Buffer], self.places))

    def _steps_for(self, node: Node, group: Group, on_host: bool) -> list[Step]:
        generator = self._generator()

        def dense(x: SDVariable) -> Place:
            place = self.places[x]
            return place if isinstance(place, Boxed) else generator.row_major(x)

        steps: list[Step] = []
        if on_host:
            op = Identity() if isinstance(node.op, Result) else node.op
            outputs = [self.places.setdefault(y, place_for(y.type)) for y in node.outputs]
            inputs = list(map(dense, node.inputs))
            steps = [HostStep(op, inputs, outputs, self._bind(node.outputs), str(node.source))]
        elif isinstance(node.op, ReadSizes):
            elements = map(as_symbol, node.outputs[0].tensor_type.elements.flat)
            offsets = {s: i for i, s in enumerate(elements) if s and s not in self._bound}
            self._bound.update(offsets)
            steps = [Read(generator.row_major(node.inputs[0]), offsets)]
        elif isinstance(node.op, Branch):
            steps = [self._branch(node, node.op, generator.row_major(node.inputs[0]))]
        elif isinstance(node.op, Loop):
            steps = self._loop(node, node.op)
        else:
            self.places[node.outputs[0]] = generator.result_of(node, group)
        ops = [member.op.op_name for member in (*reversed(group.members), node)]
        origin = str((group.anchor or node).source)
        return [*(Launch(kernel, ops, origin) for kernel in generator.kernels), *steps]

    def _bind(self, variables: Iterable[SDVariable]) -> list[Symbol]:
        """The new symbols in the shapes of these, which count as known from now on."""
        symbols = (as_symbol(size) for x in variables for size in x.shape or ())
        new = [symbol for symbol in dict.fromkeys(symbols) if symbol and symbol not in self._bound]
        self._bound.update(new)
        return new

    def _inner_block(
        self, region: Region, carried: Sequence[Place], shared: Sequence[SDVariable]
    ) -> list[Step]:
        parameters = region.parameters[len(carried) :]
        self._static.update(inner for inner, x in zip(parameters, shared) if x in self._static)
        bound = set(self._bound)
        steps = self.block(region, [*carried, *(self.places[x] for x in shared)])
        self._bound = bound
        return steps

    def _hand_over(
        self, targets: Sequence[Place], sources: Sequence[SDVariable], binds: Sequence[Symbol]
    ) -> list[Step]:
        move = Move()
        boxing: list[Step] = []
        for target, x in zip(targets, sources):
            source = self.places[x]
            if isinstance(target, Buffer) and isinstance(source, Buffer):
                move.pairs.append((target, source))
                sizes = zip(map(as_symbol, target.shape), source.shape)
                move.values.update((s, size) for s, size in sizes if s is not None and s in binds)
            else:
                boxing.append(HostStep(Identity(), [source], [target], (), x.name))
        return [*boxing, move]

    def _branch(self, node: Node, op: Branch, condition: Buffer) -> Step:
        blocks = [self._inner_block(region, [], node.inputs[1:]) for region in op.regions]
        results = [self.places.setdefault(y, place_for(y.type)) for y in node.outputs]
        binds = self._bind(
            y for y, place in zip(node.outputs, results) if isinstance(place, Buffer)
        )
        for block, region in zip(blocks, op.regions):
            block += self._hand_over(results, region.results, binds)
        return Conditional(condition, blocks[0], blocks[1], binds)

    def _loop(self, node: Node, op: Loop) -> list[Step]:
        (region,), count = op.regions, len(node.outputs) + 1
        condition = cast(Buffer, place_for(node.inputs[0].type))
        state = [self.places.setdefault(y, place_for(y.type)) for y in node.outputs]
        binds = self._bind(y for y, place in zip(node.outputs, state) if isinstance(place, Buffer))
        start = self._hand_over([condition, *state], node.inputs[:count], binds)
        body = self._inner_block(region, state, node.inputs[count:])
        body += self._hand_over([condition, *state], region.results, binds)
        return [*start, Repeat(condition, body, binds)]

    def _commit(self, nodes: Sequence[Node], condition: SDVariable) -> list[Step]:
        generator = self._generator()
        changing = {
            p for p, w in self.weights.items() if w in self._changing and isinstance(p, Buffer)
        }
        updates = []
        for node in nodes:
            count = len(node.inputs) // 2
            kernel = generator.commit(list(zip(node.inputs[:count], node.inputs[count:])), changing)
            updates.append(Launch(kernel, ["update"], node.inputs[0].name))
        before = [Launch(kernel, ["update"], "") for kernel in generator.kernels]
        return [*before, Conditional(generator.row_major(condition), updates, commits=True)]


def _needs_host(node: Node) -> bool:
    if isinstance(node.op, Regional):
        return False
    if any(isinstance(place_for(x.type), Boxed) for x in (*node.inputs, *node.outputs)):
        return True
    if isinstance(node.op, Elementwise):
        return not has_machine_code(node.op, node.inputs[0].dtype)
    # A subclass of a primitive may mean something else, unless it is the compiler's own.
    is_ours = type(node.op).__module__.startswith("samediff.")
    return not (is_ours and isinstance(node.op, (*LOOPED, Lowered)))


def _needed_nodes(region: Region, bound: set[Symbol]) -> list[Node]:
    """The nodes that the results are computed from, or that some size on the way is read from."""
    nodes = region.graph.nodes
    binders: dict[Symbol, Node] = {}
    for node in nodes:
        for symbol in frozenset[Symbol]().union(*(y.type.symbols for y in node.outputs)) - bound:
            binders.setdefault(symbol, node)
    needed = {y.producer for y in region.results} | {n for n in nodes if isinstance(n.op, Commit)}
    for node in reversed(nodes):
        if node in needed:
            needed.update(x.producer for x in node.inputs)
            for x in (*node.inputs, *node.outputs):
                needed.update(map(binders.get, x.type.symbols))
    return [node for node in nodes if node in needed]
