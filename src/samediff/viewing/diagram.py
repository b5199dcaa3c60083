"""A graph as the plain data that the page draws: tensors, nodes, and a tree of boxes.

Entries refer to one another by their positions in `tensors` and `boxes`.
"""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from samediff.core.errors import SameDiffError
from samediff.core.text import printable
from samediff.core.types import ABSENT, TensorType
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.graph import Graph
from samediff.graph.subgraph import Subgraph, SubgraphStep
from samediff.graph.variable import Node, SDVariable
from samediff.ops.control.conditional import ControlFlow
from samediff.ops.control.loop import While
from samediff.viewing.arithmetic import Count, MultiplyAdds
from samediff.viewing.branches import BodyPath
from samediff.viewing.facts import element_count, is_copy, maker_of, op_label, trainable_weights
from samediff.viewing.motifs import Motif, norms, preparations
from samediff.viewing.node_texts import given_name, has_bodies, inner_name, properties, shortened
from samediff.viewing.repeated_blocks import FEW, Item, Vertex, folded, leaves
from samediff.viewing.sizes import PlainSizes, readable

Entry: TypeAlias = dict[str, Any]

# Ops that read only a tensor's sizes, and ops that hand on a weight in another form.
_MEASURING = re.compile(r"shape(_of|n)?|size(_at)?|rank", re.IGNORECASE)
_RESTATING = re.compile(
    r"identity|cast|permute|transpose|reshape|(un)?squeeze|expand_?dims|slice|pad|concat"
    r"|dequantizelinear|readvariableop",
    re.IGNORECASE,
)
_MOST_ELEMENTS_SHOWN = 8


class Diagram:
    """A node that only prepares sizes or weights, or copies data, is listed under its first reader.

    Multiply-adds are counted at the sizes of `feeds`, if there are any. `ran` tells whether
    a branch ran on them.
    """

    def __init__(
        self,
        graph: Graph,
        feeds: Mapping[str, Any] | None = None,
        ran: Mapping[BodyPath, bool] | None = None,
    ) -> None:
        self.tensors: list[Entry] = []
        self.boxes: list[Entry] = []
        # The boxes of the graph's own nodes, by name.
        self.nodes: dict[str, Entry] = {}
        self.weights = set(trainable_weights(graph))
        self._named_sizes, self._fed_sizes = PlainSizes(graph), PlainSizes(graph, feeds)
        self._multiply_adds = MultiplyAdds(graph, feeds)
        self.multiply_adds = Count.sum(map(self._multiply_adds, graph.nodes))
        self._numbers: dict[SDVariable, int] = {}
        self._letters: dict[tuple[Graph, int], str] = {}
        self._paths: dict[Node, BodyPath] = {}
        self._part_numbers = itertools.count(1)
        # The tensors that depend on a feed's elements, and the others that depend on weights.
        self._data: set[int] = set()
        self._learned: set[int] = set()
        self._graph, self._feeds, self._ran = graph, feeds or {}, ran or {}
        # The weights that a tensor is, or is another form of.
        self._weights_in = {self._tensor(w): {self._tensor(w)} for w in self.weights}
        starts = graph.inputs or [x for x in graph.variables if x.weight is not None]
        ends = dict.fromkeys([*graph.outputs, *graph.loss_variables])
        inputs = [self._start("input" if graph.inputs else "stored", x) for x in starts]
        self.top = self._level(graph, inputs, [(y.name, y) for y in ends])

    def _tensor(self, x: SDVariable) -> int:
        if x not in self._numbers:
            self._numbers[x] = len(self.tensors)
            kind, fed = self._named_sizes.type(x.type), self._fed_sizes.type(x.type)
            name = x.name if x.graph is self._graph else inner_name(x)
            entry: Entry = {"name": printable(name), "type": printable(str(kind))}
            if isinstance(kind, TensorType) and kind.shape is not None:
                entry["sizes"] = [printable(str(size)) for size in kind.shape]
            if fed != kind and getattr(fed, "static_shape", None):
                entry["fed"] = getattr(fed, "static_shape", None)
            given = self._feeds.get(x.name) if x.graph is self._graph else None
            if given is not None and np.size(given) <= _MOST_ELEMENTS_SHOWN:
                entry["fedValue"] = self._elements_text(np.asarray(given))
            if x in self.weights:
                entry["parameters"] = element_count(x)
            if x.weight is not None or x in self.weights:
                entry["role"] = "weight" if x in self.weights else "constant"
                if x in self.weights or element_count(x) > _MOST_ELEMENTS_SHOWN:
                    self._learned.add(len(self.tensors))
            known = getattr(x.type, "known", None)
            if known is not None and known.size <= _MOST_ELEMENTS_SHOWN:
                entry["value"] = self._elements_text(known)
            self.tensors.append(entry)
        return self._numbers[x]

    def _elements_text(self, known: Any) -> str:
        texts = [
            "?" if e is None else str(self._named_sizes(e) if known.dtype == object else e)
            for e in known.flat
        ]
        return shortened(f"[{', '.join(texts)}]" if known.ndim else texts[0])

    def _box(self, kind: str, **fields: Any) -> int:
        self.boxes.append({"kind": kind, **fields})
        return len(self.boxes) - 1

    def _start(self, op: str, x: SDVariable, reads: Sequence[int] = ()) -> int:
        self._data.add(number := self._tensor(x))
        box = self._box("end", op=op, name=printable(x.name), reads=[*reads], writes=[number])
        self._note_weights(self.boxes[box], [number, *reads])
        return box

    def _note_weights(self, box: Entry, tensors: Sequence[int]) -> set[int]:
        if weights := {w for number in tensors for w in self._weights_in.get(number, ())}:
            box["weights"] = sorted(weights)
        return weights

    def _level(
        self, graph: Graph, inputs: list[int], outputs: Sequence[tuple[str, SDVariable]]
    ) -> list[int]:
        """The boxes that draw a graph or a subgraph."""
        ends = {y for _, y in outputs}
        ends.update(y for end in [*ends] if (maker := maker_of(end)) for y in maker.outputs)
        numbers = {node: self._node(node) for node in graph.nodes if not _is_absence(node)}
        is_drawn = {node: self._is_drawn(node, ends) for node in numbers}
        drawn = [node for node in numbers if is_drawn[node]]
        owners: dict[Node | None, Node] = {node: node for node in drawn}
        for node in reversed(numbers):
            if not is_drawn[node]:
                readers = (owners[c] for y in node.outputs for c in y.consumers if c in owners)
                source = maker_of(node.inputs[0]) if is_copy(node) else None
                if owner := min(readers, key=lambda x: x.position, default=owners.get(source)):
                    owners[node] = owner
                    self.boxes[numbers[node]]["owner"] = numbers[owner]
                elif inputs:  # nothing needs it, but a search should still find it
                    self.boxes[numbers[node]]["owner"] = inputs[0]
                else:
                    owners[node] = node
                    drawn.append(node)
        drawn.sort(key=lambda node: node.position)
        middle = self._folded(graph, self._steps(graph, drawn, ends), numbers, outputs)
        after = [
            self._box("end", op="output", name=printable(name), reads=[self._tensor(y)], writes=[])
            for name, y in outputs
        ]
        return [*inputs, *middle, *after]

    def _has_weights(self, node: Node) -> bool:
        return any(self._tensor(x) in self._learned for x in node.inputs)

    def _steps(self, graph: Graph, drawn: list[Node], ends: set[SDVariable]) -> list[Motif]:
        """The drawn nodes in order, each by itself or in a motif."""
        # A preparation reads no other step, and only the end of a norm is read by one.
        at: dict[Node, Motif] = {}
        if len(drawn) > FEW and graph is self._graph:
            found = preparations(drawn, lambda node: self._has_weights(node) or has_bodies(node))
            at = {motif.nodes[0]: motif for motif in found}
        inside = {node for motif in at.values() for node in motif.nodes}
        others = {node: None for node in drawn if node not in inside and len(drawn) > FEW}
        for norm in norms(others, lambda x: self._tensor(x) in self._data):
            if all(ends.isdisjoint(node.outputs) for node in norm.nodes[:-1]):
                at[norm.nodes[-1]] = norm
                inside.update(norm.nodes)
        return [at.get(n) or Motif(op_label(n), [n]) for n in drawn if n in at or n not in inside]

    def _folded(
        self,
        graph: Graph,
        steps: Sequence[Motif],
        numbers: Mapping[Node, int],
        outputs: Sequence[tuple[str, SDVariable]] = (),
    ) -> list[int]:
        place = {node: at for at, step in enumerate(steps) for node in step.nodes}

        def vertex(at: int, step: Motif) -> Vertex:
            producers = (maker_of(x) for node in step.nodes for x in node.inputs)
            reads = [place[p] for p in producers if p in place and place[p] != at]
            return Vertex(step.title, reads, self._has_weights(step.nodes[0]))

        def box(step: Motif) -> int:
            if len(step.nodes) == 1:
                return numbers[step.nodes[0]]
            inner = [Motif(op_label(node), [node]) for node in step.nodes]
            members = [self.boxes[numbers[node]] for node in step.nodes]
            return self._fold("motif", step.title, members, self._folded(graph, inner, numbers))

        last = [place[maker] for _, y in outputs if (maker := maker_of(y)) in place]
        items = folded(list(itertools.starmap(vertex, enumerate(steps))), last)
        boxes = list(map(box, steps))
        return [self._item(item, graph, boxes) for item in items]

    def _is_drawn(self, node: Node, ends: set[SDVariable]) -> bool:
        reads = [self._tensor(x) for x in node.inputs]
        writes = self._numbers[node.outputs[0]] if node.outputs else None
        is_computed = not self._learned.isdisjoint(reads) and not (
            _RESTATING.fullmatch(op_label(node)) or _MEASURING.fullmatch(op_label(node))
        )
        if writes in reads:
            return False  # a copy, for which the wire stands
        return writes in self._data or is_computed or not ends.isdisjoint(node.outputs)

    def _node(self, node: Node) -> int:
        op, label = node.op, op_label(node)
        reads = [self._tensor(x) for x in node.inputs if x.type != ABSENT]
        if is_wire := is_copy(node) and not self._data.isdisjoint(reads):
            self._numbers[node.outputs[0]] = reads[0]
        writes = [] if is_wire else [self._tensor(y) for y in node.outputs]
        if not _MEASURING.fullmatch(label):
            if not self._data.isdisjoint(reads) or not op.is_pure or has_bodies(node):
                self._data.update(writes)
            elif not self._learned.isdisjoint(reads):
                self._learned.update(writes)
        is_own = node.graph is self._graph
        number = self._box(
            "node",
            op=printable(label),
            name=printable(given_name(node)),
            reads=reads,
            writes=writes,
            properties=properties(node),
        )
        box = self.boxes[number]
        if is_own:
            self.nodes[node.name] = box
        if (count := self._multiply_adds(node)) != Count():
            box["multiplyAdds"] = count_entry(count)
        if has_bodies(node):
            box["children"] = list(self._bodies(node))
        weights = self._note_weights(box, [*reads, *writes])
        if weights and _RESTATING.fullmatch(label) and self._data.isdisjoint(writes):
            self._weights_in.update((y, weights) for y in writes if y not in self._weights_in)
        return number

    def _bodies(self, node: Node) -> Iterator[int]:
        op, kinds = node.op, [x.type for x in node.inputs]
        path = self._paths.get(node, (node.name,))
        try:
            if isinstance(op, While):
                yield from self._body(op.body, (*path, 0), node.inputs[1:], node.outputs, True)
            elif isinstance(op, CompositeOp):
                yield from self._body(op.definition(kinds), (*path, 0), node.inputs, node.outputs)
            elif isinstance(op, ControlFlow):
                for number, (name, body) in enumerate(op.subgraphs.items()):
                    try:
                        children = self._body(body, (*path, number), node.inputs[1:], node.outputs)
                    except SameDiffError:
                        continue  # the condition may be what keeps these sizes from this branch
                    title, ran = name.removesuffix("_branch"), self._ran.get((*path, number))
                    yield self._box("branch", op=title, children=children, ran=ran)
        except SameDiffError:
            return  # until a rank is known, there is nothing to show

    def _body(
        self,
        body: Subgraph,
        path: BodyPath,
        inputs: Sequence[SDVariable],
        outputs: Sequence[SDVariable],
        is_loop: bool = False,
    ) -> list[int]:
        """The first `inputs` start a loop's state. The others are the outer tensors as such."""
        graph, state = Graph.scratch(), outputs if is_loop else ()
        carried = [graph.add_input(y.type, f"state {i}") for i, y in enumerate(state)]
        shared = {graph.add_input(x.type): x for x in inputs[len(state) :]}
        numbers = itertools.count()

        def add(step: SubgraphStep, xs: list[SDVariable]) -> Sequence[SDVariable]:
            name = graph.unused_name(step.name) if step.name else None
            node = graph.add_node(step.op, xs, name, source=step.source)
            self._paths[node] = (*path, next(numbers))
            return node.outputs

        results = body.replay([*carried, *shared], add)
        self._numbers.update((inner, self._tensor(x)) for inner, x in shared.items())
        starts = [self._start("carried", x, [self._tensor(s)]) for x, s in zip(carried, inputs)]
        names = [self.tensors[self._tensor(y)]["name"] for y in outputs]
        names = ["go on", *(f"next {x.name}" for x in carried)] if is_loop else names
        level = self._level(graph, starts, list(zip(names, results)))
        for end, y in zip(reversed(level), reversed(outputs)):
            self.boxes[end]["becomes"] = self._tensor(y)
        return level

    def _item(self, item: Item, graph: Graph, numbers: Sequence[int]) -> int:
        if isinstance(item, int):
            return numbers[item]
        if item.kind == "part":
            title = f"Part {next(self._part_numbers)}"
        else:
            title = self._letters.setdefault((graph, item.pattern), _block_name(len(self._letters)))
        members = [self.boxes[numbers[i]] for i in leaves(item)]
        children = [self._item(inner, graph, numbers) for inner in item.items]
        return self._fold(item.kind, title, members, children, item.count)

    def _fold(
        self, kind: str, title: str, members: Sequence[Entry], children: list[int], count: int = 1
    ) -> int:
        ops = Counter(member["op"] for member in members)
        heavy = {member["op"] for member in members if "multiplyAdds" in member}
        return self._box(
            kind,
            op=title,
            name=_common_scope([member["name"] for member in members]),
            count=count,
            ops=sorted(ops.most_common(), key=lambda pair: pair[0] not in heavy),
            children=children,
        )


def count_entry(count: Count) -> Entry:
    """A number, or a formula, which the page does not add up."""
    total = readable(count.total)
    return {"total": total or 0, "isPartial": count.is_partial or total is None}


def _is_absence(node: Node) -> bool:
    return not node.inputs and all(y.type == ABSENT for y in node.outputs)


def _block_name(number: int) -> str:
    return f"Block {chr(ord('A') + number % 26)}{number // 26 or ''}"


def _common_scope(names: list[str]) -> str:
    """What the names begin with, up to a slash or a dot; or else their main scopes."""
    pairs = zip(min(names), max(names))
    prefix = "".join(a for a, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
    if (end := max(prefix.rfind("/"), prefix.rfind("."))) > 0:
        return prefix[:end]
    scopes = Counter(found[1] for name in names if (found := re.match(r"(/?[^/]+)/", name)))
    return ", ".join(scope for scope, count in scopes.items() if count > len(names) / 10)
