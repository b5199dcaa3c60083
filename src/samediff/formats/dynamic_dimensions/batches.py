"""Checks, on numbers, that a model whose batch size changes keeps its examples apart.

Two random batches go through the model, each alone and then joined. The joined run must give what
the other two do.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from samediff.core.dtypes import Array, is_float
from samediff.core.errors import SameDiffError, ShapeError
from samediff.core.sizes import Symbol, symbols_in
from samediff.core.types import TensorType
from samediff.formats.dynamic_dimensions.change import ShapeChange
from samediff.formats.dynamic_dimensions.roles import describe, is_among
from samediff.graph.evaluation import Run, running
from samediff.graph.graph import Graph, nodes_needed_for, sources_of
from samediff.graph.variable import Node, SDVariable
from samediff.transforms.widening import wide_form, wide_value


class _Runs(NamedTuple):
    """One value in each run."""

    first: Any
    second: Any
    joined: Any


class _Verdict(NamedTuple):
    agrees: bool
    # Whether the examples differ enough here for a mix of them to show.
    is_telling: bool


class _Sampling(NamedTuple):
    """One guess at inputs that the model takes."""

    # For dimensions that are dynamic in the file. 32 survives the five halvings of an image model.
    size: int = 32
    # Whether those in front of other inputs are the batch too.
    shares_batch: bool = False
    # An integer that is alone in an example is 1 in the first batch, and this in the second.
    integer: int = 2


_SAMPLINGS = (
    _Sampling(),
    _Sampling(shares_batch=True),
    _Sampling(integer=1),
    *(_Sampling(size, shares, 1) for size in (128, 3, 1) for shares in (False, True)),
)


def require_examples_apart(
    model: Graph, change: ShapeChange, axes: Mapping[str, int], guesses: Collection[str]
) -> frozenset[Symbol]:
    """The symbols of the batch on these `axes`, or none if it turns out to be a sequence.

    `guesses` name the results of reshapes whose constants were read in the likeliest way.
    """
    outputs = [y for y in model.outputs if y.producer not in model.gradient_nodes]
    sizes = [model[name].dims[axis] for name, axis in axes.items() if name in model]
    if not sizes:
        return frozenset()
    verdicts = _judged(outputs, change, axes, change.as_in_file(sizes[0]))
    if (mixed := _mixed_value(outputs, verdicts)) is None:
        return symbols_in(*sizes)
    nodes = nodes_needed_for([mixed])
    mixers = (n for n in nodes if not all(verdicts[y].agrees for y in n.outputs))
    mixer = next(mixers, nodes[-1])
    if is_among(mixer, "lstm", "gru", "rnn") and change.as_in_file(sizes[0]) != 1:
        return frozenset()
    suspects = [n for n in nodes[: nodes.index(mixer) + 1] if n.outputs[0].name in guesses]
    raise _mixing_error(mixer, suspects, *next(iter(axes.items())))


def _mixing_error(mixer: Node, suspects: Sequence[Node], name: str, axis: int) -> ShapeError:
    if is_among(mixer, "dynamicquantize"):
        reason = "it finds one scale for a whole batch, so an example's result depends on the rest."
    elif is_among(mixer, "random", "bernoulli", "multinomial", "dropout"):
        reason = "it is random, so a batch cannot be compared with its examples one by one."
    elif suspects:
        return ShapeError(
            "it is not clear where its constant has the batch size: with the likeliest choice, the "
            f"examples of a batch are mixed up in {describe(mixer)}.",
            describe(suspects[-1]),
        )
    else:
        reason = (
            f"the examples of a batch are mixed up in it. If axis {axis} of {name!r} is no batch, "
            "give it a name such as 'length'."
        )
    return ShapeError(reason, describe(mixer))


def _mixed_value(
    outputs: Sequence[SDVariable], verdicts: Mapping[SDVariable, _Verdict]
) -> SDVariable | None:
    """An output that disagrees. For one that could not show a mix, what it is made of speaks."""
    for y in outputs:
        if not (verdicts[y].agrees or _is_loss(y)):
            return y
    pending = [y for y in outputs if _is_loss(y) or not verdicts[y].is_telling]
    seen = set(pending)
    while pending:
        producer = pending.pop().producer
        for x in (x for x in (producer.inputs if producer else ()) if x not in seen):
            seen.add(x)
            if not verdicts[x].is_telling or x.shape == ():
                pending.append(x)
            elif not verdicts[x].agrees:
                return x
    return None


def _is_loss(y: SDVariable) -> bool:
    """One number for a whole batch is meant, if it is declared a loss or is made with labels."""
    inputs = [x for x in sources_of([y]) if x.weight is None]
    return y.shape == () and (y in y.graph.loss_variables or len(inputs) > 1)


def _judged(
    outputs: Sequence[SDVariable], change: ShapeChange, axes: Mapping[str, int], batch: Any
) -> dict[SDVariable, _Verdict]:
    errors = []
    for sampling in _SAMPLINGS:
        try:
            return _run(outputs, _samples(sources_of(outputs), change, axes, batch, sampling))
        except (SameDiffError, MemoryError) as error:
            errors.append(str(error))
    raise ShapeError(
        "a batch could not be compared with its examples one by one, since the model does not run "
        f"on random inputs ({errors[0].rstrip('.')}).",
        f"input {next(iter(axes))!r}",
    )


def _samples(
    sources: Sequence[SDVariable],
    change: ShapeChange,
    axes: Mapping[str, int],
    batch: int,
    sampling: _Sampling,
) -> dict[SDVariable, _Runs]:
    random = np.random.default_rng(0)
    symbols = [x.dims[axes[x.name]] for x in sources if x.name in axes]

    def runs(x: SDVariable) -> _Runs:
        if x.weight is not None or not isinstance(x.type, TensorType):
            return _Runs(*[x.weight and x.weight.array] * 3)
        sizes = [*map(change.as_in_file, x.shape or ())]
        axis = axes.get(
            x.name, next((i for i, n in enumerate(x.shape or ()) if n in symbols), None)
        )
        if axis is None and sampling.shares_batch and sizes and not isinstance(sizes[0], int):
            axis, sizes[0] = 0, batch
        shape = [size if isinstance(size, int) else sampling.size for size in sizes]
        first, second = random.uniform(size=[2, *shape])
        if is_float(x.dtype):  # the ranges differ, so that a peak over the whole batch shows
            first = 0.2 + 0.3 * first
        elif first.size <= len(shape) or not shape:
            first, second = np.ones(shape), np.full(shape, sampling.integer)
        else:  # 0 and 1 suit tokens and masks alike
            first, second = first < 0.7, second < 0.7
        first, second = (np.asarray(values).astype(x.dtype) for values in (first, second))
        if axis is None:
            return _Runs(first, first, first)
        return _Runs(first, second, np.concatenate([first, second], axis))

    return {x: runs(x) for x in sources}


def _run(
    outputs: Sequence[SDVariable], values: dict[SDVariable, _Runs]
) -> dict[SDVariable, _Verdict]:
    """Makes the three runs in step, and judges each value.

    A value that agrees is replaced by what it should be. Otherwise a rounding difference could tip
    a quantiser, and grow from layer to layer until it looked like a mix.
    """
    nodes = nodes_needed_for(outputs)
    readers = Counter(x for node in nodes for x in node.inputs)
    verdicts = dict.fromkeys(values, _Verdict(True, True))
    with running(Run(0, False)):
        for node in nodes:
            for y, runs in zip(node.outputs, _evaluated(node, [values[x] for x in node.inputs])):
                verdicts[y], values[y] = _compared(runs, is_output=y in outputs)
            readers.subtract(node.inputs)
            for x in {x for x in (*node.inputs, *node.outputs) if not readers[x]}:
                del values[x]
    return verdicts


def _evaluated(node: Node, inputs: Sequence[_Runs]) -> list[_Runs]:
    def results(run: Sequence[Any]) -> list[Any]:
        return wide_form(node).evaluate(list(map(wide_value, run)))

    if all(x.first is x.second is x.joined for x in inputs):
        return [_Runs(y, y, y) for y in results([x.first for x in inputs])]
    return list(map(_Runs, *map(results, zip(*inputs))))


def _compared(runs: _Runs, is_output: bool) -> tuple[_Verdict, _Runs]:
    """An output must have the examples in order. Any other value may hold them as it likes."""
    first, second, joined = runs
    if first is joined or not all(
        isinstance(x, np.ndarray) and (is_float(x.dtype) or x.dtype.kind in "iub") for x in runs
    ):
        return _Verdict(True, False), runs
    if first.shape != second.shape:  # sizes that depend on the data, as a detector's do
        return _Verdict(joined.size >= first.size + second.size, False), runs
    if not is_float(first.dtype) and np.array_equal(first, second):
        return _Verdict(True, False), runs  # sizes and positions, which grow with the batch
    apart = _norm(_finite(first) - _finite(second))
    is_telling = is_float(first.dtype) and apart > 1e-3 * _norm(_finite(first))
    if joined.size == first.size:
        agrees = all(_is_close(joined.ravel(), x.ravel(), apart) for x in (first, second))
        return _Verdict(agrees, is_telling), runs
    if joined.size != 2 * first.size:
        return _Verdict(False, is_telling), runs
    axis = next(
        (i for i, (a, b) in enumerate(zip(first.shape, joined.shape)) if a != b), first.ndim
    )
    if is_output and first.shape[:1] == (1,) and first.shape[axis : axis + 1] > (1,):
        return _Verdict(False, is_telling), runs  # the 1 in front should have grown instead
    # The batch may be the major or the minor part of the axis that grew.
    for place in [axis] if is_output or axis == first.ndim else [axis, axis + 1]:
        expected = np.stack([first, second], place).reshape(joined.shape)
        if _is_close(joined, expected, apart):
            return _Verdict(True, is_telling), _Runs(first, second, expected)
    found, expected = (np.sort(_finite(np.asarray(x)), None) for x in (joined, [first, second]))
    return _Verdict(not is_output and _is_close(found, expected, apart), is_telling), runs


def _is_close(found: Array, expected: Array, apart: float) -> bool:
    """Nearly all elements agree but for rounding, and the rest are off by little beside `apart`."""
    rounding = 1e-5
    if np.array_equal(found, expected):
        return True
    error, size = abs(_finite(found) - _finite(expected)), abs(_finite(expected))
    is_off = error > 10 * rounding * (size + size.mean())
    return bool(is_off.mean() <= 0.01 and _norm(error) <= 0.01 * apart + rounding * _norm(size))


def _finite(x: Array) -> Array:
    return np.nan_to_num(x.astype(np.float64), copy=False, posinf=0, neginf=0)


def _norm(x: Array) -> float:
    return float(np.linalg.norm(x.ravel()))
