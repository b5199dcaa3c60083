"""Pairs the inputs and outputs of two models, and feeds both the same values."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from samediff.comparing.integers import is_all_ones, varied_integers
from samediff.comparing.values import is_finite
from samediff.core.dtypes import Array, is_float
from samediff.core.errors import FeedError, SameDiffError, UnknownNameError, quoted
from samediff.graph.graph import Graph
from samediff.graph.inference import located
from samediff.graph.variable import SDVariable

Feeds: TypeAlias = dict[str, Any]
Values: TypeAlias = dict[SDVariable, Any]
Maker: TypeAlias = Callable[[SDVariable, Sequence[int]], Array]

_BATCH, _OTHER_SIZES = 2, 32  # for dynamic dimensions. At 1, many a fault would not show


def bare(name: str) -> str:
    """Converters add and drop TensorFlow's ":0"."""
    return name.removesuffix(":0")


def counterparts(
    ours: Sequence[SDVariable],
    theirs: Sequence[SDVariable],
    fits: Callable[[SDVariable, SDVariable], bool],
) -> dict[SDVariable, SDVariable]:
    """Pairs inputs or outputs: by name, then those that fit, then in order if none is spare."""
    found: dict[SDVariable, SDVariable] = {}

    def is_namesake(x: SDVariable, y: SDVariable) -> bool:
        return bare(x.name) == bare(y.name)

    def is_next(x: SDVariable, y: SDVariable) -> bool:
        return len(set(ours)) == len(set(theirs))

    for rule in (is_namesake, fits, is_next):
        for x in ours:
            free = (y for y in theirs if y not in found.values() and rule(x, y))
            if x not in found and (partner := next(free, None)) is not None:
                found[x] = partner
    return {x: found[x] for x in ours if x in found}


def feeds_for(a: Graph, b: Graph, given: Mapping[str, Any], make: Maker) -> tuple[Feeds, Feeds]:
    """What is `given`, under its name in either model, and what `make` gives for the rest."""
    shared = _shared_inputs(a, b)
    groups = [[x, shared[x]] if x in shared else [x] for x in a.inputs]
    groups += [[y] for y in b.inputs if y not in shared.values()]
    unused = {bare(name): value for name, value in given.items()}
    values: Values = {}
    floats: list[SDVariable] = []
    integers: list[list[SDVariable]] = []
    for group in groups:
        names = sorted({bare(x.name) for x in group} & unused.keys())
        if len(names) > 1:
            raise FeedError(f"{quoted(names)} are one input. Give one --input for it.")
        value = unused.pop(names[0]) if names else _made_for(group, make)
        values |= {x: _laid_out_for(x, value) for x in group}
        floats += group if not names and is_float(value.dtype) else []
        integers += [group] if not names and is_all_ones(value) else []
    for name in unused.keys() - map(bare, a.pruned_inputs | b.pruned_inputs):
        raise UnknownNameError.among("input", name, dict.fromkeys(x.name for x in values))

    # Negative numbers show more faults, unless they are outside the model's domain.
    signed = values | {x: np.asarray(2 * values[x] - 1, values[x].dtype) for x in floats}
    with located("running A"):
        results = a.output(_for(a, signed)) if floats or integers else {}
    if all(map(is_finite, results.values())):
        values = signed
    for group in integers:
        values = _with_varied(a, group, values)
    return _for(a, values), _for(b, values)


def _for(graph: Graph, values: Mapping[SDVariable, Any]) -> Feeds:
    return {x.name: values[x] for x in graph.inputs}


def _with_varied(a: Graph, group: Sequence[SDVariable], values: Values) -> Values:
    """With the most telling integers for one input that A can run on."""
    for value in varied_integers(group, values[group[0]]):
        tried = values | {x: _laid_out_for(x, value) for x in group}
        with contextlib.suppress(SameDiffError):
            a.output(_for(a, tried))
            return tried
    raise FeedError(
        f"no values can be made up for {group[0].name!r} that would show a difference. "
        f"Give some: --input {group[0].name}=FILE."
    )


def _made_for(inputs: Sequence[SDVariable], make: Maker) -> Array:
    """For the one that is more particular about its shape, and in the narrower type."""

    def fixed(x: SDVariable) -> int:
        return -1 if x.shape is None else sum(isinstance(size, int) for size in x.shape)

    x = max(inputs, key=fixed)
    shape = [
        size if isinstance(size, int) else _OTHER_SIZES if axis else _BATCH
        for axis, size in enumerate(x.shape or ())
    ]
    value = make(x, shape)
    if not all(is_float(y.dtype) for y in inputs):
        return value
    return value.astype(min((y.dtype for y in inputs), key=lambda dtype: dtype.itemsize))


def _shared_inputs(a: Graph, b: Graph) -> dict[SDVariable, SDVariable]:
    """Each input of `a` that `b` has too, with that one."""

    def fits(x: SDVariable, y: SDVariable) -> bool:
        return x.dtype == y.dtype and _can_be(x.shape, y.shape)

    found = counterparts(a.inputs, b.inputs, fits)
    if a.inputs and b.inputs and not found:
        raise FeedError(
            f"A takes {quoted(x.name for x in a.inputs)} and B takes "
            f"{quoted(y.name for y in b.inputs)}, and no two of them match in name, or in type and "
            "shape. Declare the shapes with --shape."
        )
    return found


def _laid_out_for(x: SDVariable, value: Any) -> Any:
    """`value`, with its channels moved if only then it fits `x`: from NCHW to NHWC, or back."""
    if isinstance(value, np.ndarray) and value.ndim > 2 and not _can_be(value.shape, x.shape):
        for view in (np.moveaxis(value, 1, -1), np.moveaxis(value, -1, 1)):
            if _can_be(view.shape, x.shape):
                warnings.warn(f"the channels are moved to fit {x.name!r} {x.type}.", stacklevel=1)
                return view
    return value


def _can_be(ours: Sequence[Any] | None, theirs: Sequence[Any] | None) -> bool:
    if ours is None or theirs is None:
        return True
    fixed = ((m, n) for m, n in zip(ours, theirs) if isinstance(m, int) and isinstance(n, int))
    return len(ours) == len(theirs) and all(m == n for m, n in fixed)
