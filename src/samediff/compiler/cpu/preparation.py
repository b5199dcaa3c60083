"""The preparation: it packs weights, and computes whatever else depends on them alone.

Each result has a recipe, by which programs tell that they need the same thing, and its kernels can
be switched off, so that a program makes only what no other has made.
"""

from __future__ import annotations

import hashlib
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple, cast

from samediff.compiler.cpu.driver import Driver
from samediff.compiler.cpu.kernel import Launch
from samediff.compiler.ir.buffers import Buffer
from samediff.compiler.ir.steps import Conditional, Step
from samediff.compiler.llvm.builder import Function
from samediff.compiler.llvm.target import Target
from samediff.compiler.passes.seeds import SeedWeight
from samediff.core.dtypes import BOOL
from samediff.core.frozen import frozen
from samediff.graph.variable import Weight


class Recipe(NamedTuple):
    """Equal recipes give equal bytes. The digest is of the kernels, and of how they are wired."""

    digest: bytes
    weights: tuple[Weight, ...]


class Packed(NamedTuple):
    """A result of the preparation. `jobs` make it from the weights and the other results."""

    buffer: Buffer
    recipe: Recipe
    jobs: frozenset[int]


@frozen
class Preparation:
    """`driver` takes the arrays of `results`, of `sources`, and a boolean for each job to do."""

    driver: Driver
    results: Sequence[Packed]
    sources: Mapping[Buffer, Weight]
    job_count: int


def build_preparation(
    target: Target,
    steps: Sequence[Step],
    sources: Mapping[Buffer, Weight],
    results: Sequence[Buffer],
    stored: Container[Weight],
) -> Preparation:
    """Those `sources` that are not `stored` in the graph are literals, and known by their bytes."""
    jobs = _jobs(cast(Sequence[Launch], steps))
    recipes = {buffer: _source_recipe(w, w in stored) for buffer, w in sources.items()}
    makers: dict[Buffer, frozenset[int]] = dict.fromkeys(sources, frozenset())
    at_hand = set(results)
    for number, job in enumerate(jobs):
        touched = list(dict.fromkeys(b.owner for launch in job for b in launch.buffers))
        read = [buffer for buffer in touched if buffer in recipes]
        weights = tuple(dict.fromkeys(w for buffer in read for w in recipes[buffer].weights))
        places = {weight: place for place, weight in enumerate(weights)}
        digest = _digest(
            [_outline(launch, touched) for launch in job],
            [
                (touched.index(b), recipes[b].digest, [places[w] for w in recipes[b].weights])
                for b in read
            ],
        )
        needed = frozenset({number}).union(*(makers[b] for b in read if b not in at_hand))
        for position, buffer in enumerate(touched):
            if buffer not in recipes:
                recipes[buffer], makers[buffer] = Recipe(_digest(digest, position), weights), needed
    switches = [Buffer.row_major(BOOL, ()) for _ in jobs]
    switched = list(map(Conditional, switches, jobs))
    driver = Driver(target, switched, [], [*results, *sources, *switches], results)
    packed = [Packed(buffer, recipes[buffer], makers[buffer]) for buffer in results]
    return Preparation(driver, packed, sources, len(jobs))


def _jobs(launches: Sequence[Launch]) -> list[list[Launch]]:
    """A job is the launches that compute one value. It writes only buffers that it brings in."""
    jobs: list[list[Launch]] = []
    for launch in launches:
        if not launch.continues:
            jobs.append([])
        jobs[-1].append(launch)
    return jobs


def _source_recipe(weight: Weight, is_stored: bool) -> Recipe:
    return (
        Recipe(b"", (weight,))
        if is_stored or isinstance(weight, SeedWeight)
        else Recipe(hashlib.sha256(weight.array.tobytes()).digest(), ())
    )


def _outline(launch: Launch, buffers: Sequence[Buffer]) -> object:
    """A launch, with positions among `buffers` for its memory."""
    arguments = [
        (buffers.index(x.owner), str(x.owner.bytes)) if isinstance(x, Buffer) else str(x)
        for x in launch.kernel.arguments
    ]
    return _code_digest(launch.kernel.function), str(launch.kernel.items), arguments


def _code_digest(function: Function) -> bytes:
    callees = [(name, _code_digest(callee)) for name, callee in function.callees]
    return _digest(function.text, function.target, function.optimise, callees)


def _digest(*parts: object) -> bytes:
    return hashlib.sha256(repr(parts).encode()).digest()
