"""From a lowered graph to steps: kernels, host steps, checks and control flow, in order."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Set
from typing import cast

from samediff.compiler.backend import Backend
from samediff.compiler.ir.buffers import THREADS, Buffer
from samediff.compiler.ir.ops import Branch, Commit, Loop, ReadSizes, Region, Result
from samediff.compiler.ir.printing import dump, steps_text
from samediff.compiler.ir.steps import (
    Boxed,
    Check,
    Compute,
    Conditional,
    HostStep,
    Linked,
    ListStep,
    Move,
    Origin,
    Place,
    Read,
    Repeat,
    Step,
)
from samediff.compiler.passes.chain_specs import chain_specs
from samediff.compiler.passes.commits import commit_spec
from samediff.compiler.passes.fusion import Group
from samediff.compiler.passes.group_specs import GroupSpecBuilder
from samediff.compiler.passes.hoisting import Level, Levels
from samediff.compiler.passes.partition import partition
from samediff.compiler.passes.placement import needed_nodes, needs_host, place_for, updates_in_place
from samediff.compiler.passes.primitives import Pattern, pattern_of
from samediff.compiler.passes.tiled_fusion import Chain
from samediff.compiler.schedule.list_aliasing import with_aliased_lists
from samediff.compiler.schedule.liveness import Timeline, jobs_in
from samediff.compiler.schedule.postponing import postponed
from samediff.compiler.schedule.rematerialisation import (
    cheaply_rematerialised,
    rematerialised_in_segments,
)
from samediff.core import progress
from samediff.core.sizes import Symbol, as_symbol, symbols_in
from samediff.graph.variable import Node, SDVariable, Weight
from samediff.ops.primitives.gather_scatter import Scatter
from samediff.ops.primitives.shapes import Identity
from samediff.ops.primitives.sources import Literal


class Scheduler:
    def __init__(
        self, backend: Backend, given: Iterable[Symbol], changing: Iterable[Weight]
    ) -> None:
        self._backend = backend
        self.places: dict[SDVariable, Place] = {}
        self.weights: dict[Place, Weight] = {}
        self.preparation: list[Step] = []
        self._bound, self._changing = set(given), set(changing)
        self._in_place: set[Node] = set()
        # The `Result` nodes that end regions, and the buffers that none of them has taken yet.
        self._returned: set[Node | None] = set()
        self._spare: dict[SDVariable, Buffer] = {}
        self._levels = Levels()
        self._is_nested = False
        # It hears of the steps for a node at once, long before their order is settled.
        self.on_steps: Callable[[Sequence[Step]], None] = lambda steps: None

    def program(self, region: Region, recompute: bool = False) -> tuple[list[Place], list[Step]]:
        """The places of the feeds, and the steps of a run. `recompute` trades time for memory."""
        inputs: list[Place] = []
        steps: list[Step] = []
        for x in region.parameters:
            place = self.places[x] = place_for(x.type, self._backend)
            inputs.append(Boxed() if isinstance(place, Linked) else place)
            if isinstance(place, Linked):
                steps.append(HostStep(Identity(), inputs[-1:], [place], [place.handle], x.name))
        steps += self._block(region)[1]
        dump("layout", lambda: steps_text([*self.preparation, *steps]))
        if recompute or self._changing:
            steps = self._with_lower_peak(steps, region, recompute)
            dump("rematerialisation", lambda: steps_text(steps))
        return inputs, with_aliased_lists(steps, [self.places[y] for y in region.results])

    def _with_lower_peak(self, steps: list[Step], region: Region, recompute: bool) -> list[Step]:
        ends = (self.places[x] for x in (*region.parameters, *region.results))
        prepared = (buffer.owner for step in self.preparation for buffer in step.buffers)
        external: set[Place] = {*ends, *self.weights, *prepared}
        timeline = Timeline(jobs_in(steps, external))
        timeline = (rematerialised_in_segments if recompute else cheaply_rematerialised)(timeline)
        return [step for job in postponed(timeline).jobs for step in job.steps]

    def _block(
        self, region: Region, invariant: Set[Symbol] = frozenset()
    ) -> tuple[list[Step], list[Step]]:
        """The steps that may go before a loop over the region, and the others.

        `invariant` are the symbols that such a loop leaves as they are.
        """
        nodes = needed_nodes(region, self._bound)
        self._returned.update(y.producer for y in region.results)
        self._hold_weights(region, nodes)
        on_host, groups, chains = partition(
            nodes, self._backend, self._levels, invariant, self._is_nested
        )
        steps = {Level.WITH_WEIGHTS: self.preparation, Level.PER_LOOP: [], Level.ALWAYS: []}
        unchecked = list(dict.fromkeys(region.graph.checks or ()))

        def check(level: Level, known: Collection[Symbol]) -> None:
            """A check comes as soon as its sizes are known, and so before all that rely on it."""
            is_ready = {margin: all(s in known for s in symbols_in(margin)) for margin in unchecked}
            steps[level].append(Check([margin for margin in unchecked if is_ready[margin]]))
            unchecked[:] = (margin for margin in unchecked if not is_ready[margin])

        check(Level.PER_LOOP, invariant)
        check(Level.ALWAYS, self._bound)
        commits = [node for node in nodes if isinstance(node.op, Commit)]
        for number, node in enumerate(groups):
            progress.report("choosing kernels", number, len(groups))
            is_literal = isinstance(node.op, Literal) and node not in on_host
            if (chain := chains.get(node)) is not None:
                if node is chain.ends[-1]:
                    steps[Level.ALWAYS] += self._chain(chain, groups)
            elif not is_literal and not isinstance(node.op, Commit):
                known = len(self._bound)
                self.on_steps(new := self._steps_for(node, groups[node], node in on_host))
                steps[self._levels.of(node)] += new
                if len(self._bound) > known:
                    check(Level.ALWAYS, self._bound)
        if commits:
            steps[Level.ALWAYS] += self._commit(commits, region.results[-1])
        return steps[Level.PER_LOOP], steps[Level.ALWAYS]

    def _hold_weights(self, region: Region, nodes: Iterable[Node]) -> None:
        """The region's stored values get places, and so do the literals among `nodes`."""
        weights = {x: x.weight for x in region.graph.variables if x.weight is not None}
        for node in nodes:
            if isinstance(node.op, Literal) and not needs_host(node, self._backend):
                weights[node.outputs[0]] = Weight(node.op.array.copy())
        for x, weight in weights.items():
            self.places[x] = place_for(x.type, self._backend)
            self.weights[self.places[x]] = weight
            self._levels[x] = Level.ALWAYS if weight in self._changing else Level.WITH_WEIGHTS

    @property
    def _buffers(self) -> dict[SDVariable, Buffer]:
        # A spec meets only tensors in memory: any op that reads something else has no kernel.
        return cast(dict[SDVariable, Buffer], self.places)

    def _steps_for(self, node: Node, group: Group, on_host: bool) -> list[Step]:
        builder = GroupSpecBuilder(self._buffers)

        def dense(x: SDVariable) -> Place:
            place = self.places[x]
            return builder.row_major(x) if isinstance(place, Buffer) else place

        steps: list[Step] = []
        first = self.places.get(node.inputs[0]) if node.inputs else None
        returns_list = isinstance(node.op, Result) and isinstance(first, Linked)
        if first and (returns_list or node in self._in_place):
            self.places[node.outputs[0]] = first
            if isinstance(node.op, Scatter):
                builder.scatter_into(cast(Buffer, first), node.op, *node.inputs)
        elif node in self._returned and self._can_hand_on(node.inputs[0]):
            self.places[node.outputs[0]] = self._spare.pop(node.inputs[0])
        elif on_host or pattern_of(node) is Pattern.LIST:
            op = Identity() if isinstance(node.op, Result) else node.op
            inputs, (outputs, binds) = list(map(dense, node.inputs)), self._place_outputs(node)
            kind = HostStep if on_host else ListStep
            steps = [kind(op, inputs, outputs, binds, str(node.source))]
        elif isinstance(node.op, ReadSizes):
            elements = map(as_symbol, node.outputs[0].tensor_type.elements.flat)
            offsets = {s: i for i, s in enumerate(elements) if s and s not in self._bound}
            self._bound.update(offsets)
            steps = [Read(builder.row_major(node.inputs[0]), offsets)]
        elif isinstance(node.op, Branch):
            steps = [self._branch(node, node.op, builder.row_major(node.inputs[0]))]
        elif isinstance(node.op, Loop):
            steps = self._loop(node, node.op)
        else:
            self.places[node.outputs[0]] = buffer = builder.result_of(node, group)
            if buffer.base is None and buffer.is_row_major:
                self._spare[node.outputs[0]] = buffer
        origin = _origin(group.in_order(node), group.anchor or node)
        prepares = self._levels.of(node) is Level.WITH_WEIGHTS
        return [*(Compute(x, origin, i > 0, prepares) for i, x in enumerate(builder.specs)), *steps]

    def _can_hand_on(self, x: SDVariable) -> bool:
        """Whether the memory that a region computed `x` in can be its result, with no copy."""
        return x in self._spare and self._levels[x] is Level.ALWAYS

    def _chain(self, chain: Chain, groups: Mapping[Node, Group]) -> list[Step]:
        """One kernel or, if no way to cut the values holds, the stages' own."""
        stages = [node for node in chain.stages if node.outputs[0] not in self.places]
        if (specs := chain_specs(chain, groups, self._buffers)) is None:
            return [step for node in stages for step in self._steps_for(node, groups[node], False)]
        members = [member for node in stages for member in groups[node].in_order(node)]
        origin = _origin(members, stages[0])
        return [Compute(spec, origin, i > 0) for i, spec in enumerate(specs)]

    def _place_outputs(self, node: Node) -> tuple[list[Place], list[Symbol]]:
        """New places, and the symbols that they bring, which count as known from now on."""
        places = [self.places.setdefault(y, place_for(y.type, self._backend)) for y in node.outputs]
        symbols = [as_symbol(size) for p in places if isinstance(p, Buffer) for size in p.shape]
        symbols += [place.handle for place in places if isinstance(place, Linked)]
        binds = [s for s in dict.fromkeys(symbols) if s and s not in self._bound]
        self._bound.update(binds)
        return places, binds

    def _inner_block(
        self,
        region: Region,
        carried: Sequence[Place],
        shared: Sequence[SDVariable],
        invariant: Set[Symbol] = frozenset(),
    ) -> tuple[list[Step], list[Step]]:
        self.places.update(zip(region.parameters, [*carried, *(self.places[x] for x in shared)]))
        for inner, x in zip(region.parameters[len(carried) :], shared):
            self._levels.share(x, inner, invariant)
        outside = set(self._bound), self._is_nested
        self._is_nested = True
        steps = self._block(region, invariant)
        self._bound, self._is_nested = outside
        return steps

    def _hand_over(
        self, targets: Sequence[Place], sources: Sequence[SDVariable], binds: Sequence[Symbol]
    ) -> list[Step]:
        move = Move()
        boxing: list[Step] = []
        for target, x in zip(targets, sources):
            match target, self.places[x]:
                case Buffer(), Buffer() as source if source is target:
                    pass
                case Buffer(), Buffer() as source:
                    move.pairs.append((target, source))
                    sizes = zip(map(as_symbol, target.shape), source.shape)
                    move.values.update((s, size) for s, size in sizes if s and s in binds)
                case Linked(handle), Linked(items):
                    move.values[handle] = items.size
                case _, other:
                    boxing.append(HostStep(Identity(), [other], [target], (), x.name))
        return [*boxing, move]

    def _branch(self, node: Node, op: Branch, condition: Buffer) -> Step:
        blocks = [self._inner_block(region, [], node.inputs[1:])[1] for region in op.regions]
        results, binds = self._place_outputs(node)
        for y, place in zip(node.outputs, results):
            # With sizes that only the run finds, a result is never the caller's own array.
            if isinstance(place, Buffer) and not symbols_in(*place.shape).isdisjoint(binds):
                self._spare[y] = place
        for block, region in zip(blocks, op.regions):
            block += self._hand_over(results, region.results, binds)
        return Conditional(condition, blocks[0], blocks[1], binds)

    def _loop(self, node: Node, op: Loop) -> list[Step]:
        (region,), count, invariant = op.regions, len(node.outputs) + 1, self._bound | {THREADS}
        condition = cast(Buffer, place_for(node.inputs[0].type, self._backend))
        state, binds = self._place_outputs(node)
        start = self._hand_over([condition, *state], node.inputs[:count], binds)
        self._in_place |= updates_in_place(region, self._bound, self._backend)
        before, body = self._inner_block(region, state, node.inputs[count:], invariant)
        body += self._hand_over([condition, *state], region.results, binds)
        return [
            *start,
            Conditional(condition, [*before, Repeat(condition, body, binds)], (), binds),
        ]

    def _commit(self, nodes: Sequence[Node], condition: SDVariable) -> list[Step]:
        builder = GroupSpecBuilder(self._buffers)
        changing = {
            p for p, w in self.weights.items() if w in self._changing and isinstance(p, Buffer)
        }
        updates = []
        for node in nodes:
            count = len(node.inputs) // 2
            if (stored := node.inputs[:count]) != (new := node.inputs[count:]):
                spec = commit_spec(builder, list(zip(stored, new)), changing)
                updates.append(Compute(spec, Origin(stored[0].name, ["update"])))
        before = [Compute(spec, Origin("", ["update"])) for spec in builder.specs]
        return [*before, Conditional(builder.row_major(condition), updates, commits=True)]


def _origin(nodes: Sequence[Node], main: Node) -> Origin:
    ops, sources = [node.op.op_name for node in nodes], [str(node.source) for node in nodes]
    return Origin(str(main.source), ops, sources)
