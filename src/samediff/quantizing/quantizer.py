"""The steps from a float graph to a quantised one, and the check of the result."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Iterable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from samediff.backends.options import Options
from samediff.core.errors import ArgumentError, UnsupportedError
from samediff.formats.onnx.protos import nested_nodes
from samediff.formats.onnx.source import all_tensors
from samediff.graph.graph import Graph, sources_of
from samediff.graph.variable import SDVariable
from samediff.quantizing.draft import Draft
from samediff.quantizing.fitting import Fitter, siblings_in
from samediff.quantizing.judging import Objective, Verdict
from samediff.quantizing.layers import Constants, Layer, find_layers
from samediff.quantizing.leftovers import fold_reductions, large_weights, narrow_leftovers
from samediff.quantizing.planning import Sizes, make_plan, multiply_adds
from samediff.quantizing.programs import Programs, program_of
from samediff.quantizing.report import Report, layer_reports, uselessness
from samediff.quantizing.samples import Batch, Sampler, not_finite
from samediff.quantizing.survey import survey
from samediff.quantizing.writing import write_layers
from samediff.training.data import Data, leading_size
from samediff.transforms.copying import copy_into

T = TypeVar("T")

# The examples that are used may take so many multiply-adds, and so many numbers at a layer's input.
_MOST_WORK, _MOST_NUMBERS = 1.25e12, 2**26
_QUANTIZED = ("Quantize", "Dequantize", "QLinear", "Integer", "NBits", "QGemm", "QAttention")
_NO_WEIGHTS = (
    "the model has no weights to quantise: no matrix products, convolutions or embeddings."
)


class Progress(Protocol):
    def __call__(self, task: str, steps: Sequence[T]) -> Iterable[T]:
        """Gives the steps back one by one."""


def _silently(task: str, steps: Sequence[T]) -> Iterable[T]:
    return steps


def quantize(
    original: Graph,
    target: Graph,
    data: Data,
    bits: int,
    options: Options,
    progress: Progress | None,
) -> Report:
    """Fill the empty `target`. `SameDiff.quantize` explains the rest."""
    if bits not in (4, 8):
        raise ArgumentError(f"bits cannot be {bits!r}. Use 8 or 4.")
    progress = progress or _silently
    draft = Draft(original)
    _require_floats(draft)
    graph = draft.into(Graph.scratch())
    weights = large_weights(draft, graph)
    layers = find_layers(graph, constants := Constants(graph))
    if not (layers or weights):
        raise UnsupportedError(_NO_WEIGHTS)
    objective = Objective.of(graph, layers)
    if not objective.outputs:
        raise UnsupportedError(
            "the model gives no floats by which to judge the result. Export it with its scores."
        )
    wanted = [*objective.outputs, *(layer.y for layer in layers)]
    sampler = Sampler(graph, [x for x in sources_of(wanted) if x.weight is None], data)
    teacher = _Runner(graph, objective, layers, options)
    sizes = teacher.sizes(sampler.first)
    work = sum(multiply_adds(layer, sizes[layer]) for layer in layers)
    widest = max((each.x for each in sizes.values()), default=0)
    affordable = min(_MOST_WORK / (work or 1), _MOST_NUMBERS / (widest or 1))
    calibration, held_out = sampler.split(int(affordable))
    objective = dataclasses.replace(objective, norms=teacher.norms(calibration))

    steps = progress("Measuring sensitivities", range(len(calibration)))
    findings = survey(layers, objective, calibration, steps, bits == 8, options)
    plan = make_plan(findings, sizes, bits)
    fitter = Fitter(findings, plan, calibration, Programs(options))
    fitted = fitter.fit(progress("Fitting layers", siblings_in(layers, plan)))
    write_layers(draft, graph, layers, plan, fitted)
    fold_reductions(draft, graph, constants)
    if not (narrow_leftovers(draft, weights, bits) or layers):
        raise UnsupportedError(_NO_WEIGHTS)
    pupil = _Runner(draft.into(target, shares_arrays=False), objective, (), options)

    def judged(batches: Iterable[Batch]) -> Verdict:
        return objective.verdict((pupil.outputs(each), teacher.outputs(each)) for each in batches)

    integers = [x for x in layers if plan.multiplies_integers(x)]
    report = Report(
        sum(map(leading_size, calibration)),
        sum(map(leading_size, held_out)),
        "divergence" if objective.are_tokens else "relative error",
        judged(progress("Checking on held-out data", held_out)),
        (teacher.seconds(held_out[0]), pupil.seconds(held_out[0])),
        layer_reports(plan),
        sum(multiply_adds(layer, sizes[layer]) for layer in integers) / (work or 1),
    )
    if report.verdict.is_useless:
        for batch in held_out:  # which the survey has not seen
            for y, value in zip(objective.outputs, teacher.outputs(batch)):
                if not (value < np.inf).all():  # -inf is a mask
                    raise not_finite(y.name)
        raise uselessness(report, judged(calibration[: len(held_out)]), bits)
    return report


class _Runner:
    """Computes the outputs that are judged, in either graph."""

    def __init__(
        self, graph: Graph, objective: Objective, layers: Sequence[Layer], options: Options
    ) -> None:
        self._layers, self._count = layers, len(objective.outputs)
        outputs = [graph[y.name] for y in objective.outputs]
        ends = [v for layer in layers for v in (layer.x, layer.y)]
        inputs = [x for x in sources_of([*outputs, *ends]) if x.weight is None]

        def function(private: Graph, fed: list[SDVariable]) -> list[SDVariable]:
            copies = copy_into(private, [*outputs, *ends], dict(zip(inputs, fed)), keep_names=False)
            return [*map(copies.__getitem__, outputs), *(copies[v].shape_of() for v in ends)]

        self._names = [x.name for x in inputs]
        self._program = program_of(function, [x.type for x in inputs], options)

    def _run(self, batch: Batch) -> list[Any]:
        values = {x.name: value for x, value in batch.items()}
        return self._program([values[name] for name in self._names], 0)

    def outputs(self, batch: Batch) -> list[Any]:
        return self._run(batch)[: self._count]

    def sizes(self, batch: Batch) -> dict[Layer, Sizes]:
        counts = [int(shape.prod()) for shape in self._run(batch)[self._count :]]
        return dict(zip(self._layers, map(Sizes, counts[::2], counts[1::2])))

    def norms(self, batches: Sequence[Batch]) -> list[float]:
        if self._count == 1:
            return [1.0]
        norms = [
            [np.linalg.norm(y[np.isfinite(y)].astype(np.float64)) for y in self.outputs(b)]
            for b in batches[:8]
        ]
        return list(map(float, np.mean(norms, 0)))

    def seconds(self, batch: Batch) -> float:
        times = []
        for _ in range(3):
            start = time.perf_counter()
            self._run(batch)
            times.append(time.perf_counter() - start)
        return min(times)


def _require_floats(draft: Draft) -> None:
    body = draft.model.graph
    kinds = (node.op_type for node in nested_nodes(body.node))
    signs = [f"a {kind} node" for kind in kinds if any(part in kind for part in _QUANTIZED)]
    signs += [
        f"the 8-bit weights {name!r}"
        for name, tensor in all_tensors(body)
        if tensor.data_type == tensor.INT8 and name.endswith("_quantized")
    ]
    if signs:
        raise UnsupportedError(
            f"the model is already quantised: it has {signs[0]}. Start from the float model that "
            "it was made from."
        )
