"""Finds the runs of nodes that a reader takes for one step: norms, and preparing an input.

Only the drawing depends on this, so ops are told by their names, in whichever format.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from samediff.graph.variable import Node, SDVariable
from samediff.viewing.facts import maker_of, op_label

_MEAN = re.compile(r"(reduce_?)?mean", re.IGNORECASE)
_ROOT = re.compile(r"r?sqrt", re.IGNORECASE)
_SUBTRACTION = re.compile(r"sub(tract)?", re.IGNORECASE)
_AFFINE = re.compile(r"add(v2)?|biasadd|mul(tiply)?|cast", re.IGNORECASE)
_OTHER = re.compile(r"pow(er)?|square|(real|true_?)?div(ide)?|reciprocal", re.IGNORECASE)
_LONGEST_NORM, _SHORTEST_PREPARATION = 10, 3


class Motif(NamedTuple):
    title: str
    nodes: Sequence[Node]


def norms(drawn: Collection[Node], is_data: Callable[[SDVariable], bool]) -> Iterator[Motif]:
    """Layer and RMS norms that an exporter spelled out, with their scales and biases."""

    def data_of(node: Node) -> set[SDVariable]:
        return set(filter(is_data, node.inputs))

    def only_reader(node: Node) -> Node | None:
        readers = {reader for y in node.outputs for reader in y.consumers if reader in drawn}
        return readers.pop() if len(readers) == 1 else None

    def from_one_tensor(last: Node | None) -> list[Node]:
        """The arithmetic by which `last` follows from a single tensor, latest first."""
        members: list[Node] = []
        while last in drawn and last is not None and len(members) < _LONGEST_NORM:
            if not _is(last, _MEAN, _ROOT, _SUBTRACTION, _AFFINE, _OTHER):
                break
            members.append(last)
            sources = {x for node in members for x in data_of(node) if x.producer not in members}
            if len(sources) == 1:
                return members if any(_is(node, _MEAN) for node in members) else []
            producers = (x.producer for x in sources if x.producer is not None)
            last = max(producers, key=lambda node: node.position, default=None)
        return []

    taken: set[Node] = set()
    for root in (node for node in drawn if _is(node, _ROOT)):
        division: Node | None = root
        while division is not None and len(data_of(division)) == 1:
            division = only_reader(division)
        if root not in (members := from_one_tensor(division)):
            continue
        source = min(data_of(members[-1]), key=lambda x: x.name).producer
        centring = from_one_tensor(source) if source and _is(source, _SUBTRACTION) else []
        members = [*members, *centring][::-1]
        while (after := only_reader(members[-1])) and _is(after, _AFFINE):
            if len(data_of(after)) > 1:
                break
            members.append(after)
        readers = {r for node in members[:-1] for y in node.outputs for r in y.consumers}
        if all(r in members or r not in drawn for r in readers) and taken.isdisjoint(members):
            taken.update(members)
            is_centred = any(_is(node, _SUBTRACTION) for node in members)
            yield Motif("LayerNorm" if is_centred else "RMSNorm", members)


def preparations(drawn: Sequence[Node], has_weights: Callable[[Node], bool]) -> Iterator[Motif]:
    """What is done to inputs before any weight meets them, as to an attention mask."""
    groups: dict[Node, list[Node]] = {}
    is_drawn = set(drawn)
    for node in drawn:
        before = [maker for maker in map(maker_of, node.inputs) if maker in is_drawn]
        if not has_weights(node) and all(other in groups for other in before):
            joined = {id(groups[other]): groups[other] for other in before if other}.values()
            group, *smaller = sorted([*joined, [node]], key=len, reverse=True)
            group += (member for other in smaller for member in other)
            groups.update((member, group) for other in (*smaller, [node]) for member in other)
    for group in {id(group): group for group in groups.values()}.values():
        if _SHORTEST_PREPARATION <= len(group) < len(drawn) / 2:
            yield Motif("Preparation", sorted(group, key=lambda node: node.position))


def _is(node: Node, *kinds: re.Pattern[str]) -> bool:
    return any(kind.fullmatch(op_label(node)) for kind in kinds)
