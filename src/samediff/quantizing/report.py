"""What quantising has done to a model."""

from __future__ import annotations

import math
from typing import NamedTuple

from samediff.core.errors import UnsupportedError
from samediff.quantizing.judging import Verdict
from samediff.quantizing.layers import Layer
from samediff.quantizing.planning import Plan


class LayerReport(NamedTuple):
    name: str
    form: str
    # Of the whole error, as the survey predicts it.
    share: float


class Report(NamedTuple):
    calibration_examples: int
    held_out_examples: int
    measure: str
    verdict: Verdict
    # For a held-out batch, before and after.
    seconds: tuple[float, float]
    # The costliest first.
    layers: list[LayerReport]
    integer_share: float


def layer_reports(plan: Plan) -> list[LayerReport]:
    def form(layer: Layer) -> str:
        activations = ", with 8-bit activations" if layer in plan.inputs else ""
        return f"{plan.formats[layer.matrix]}{activations}"

    total = sum(plan.errors.values()) or 1
    ranked = sorted(plan.errors.items(), key=lambda item: -item[1])
    return [LayerReport(layer.name, form(layer), error / total) for layer, error in ranked]


def uselessness(report: Report, seen: Verdict, bits: int) -> UnsupportedError:
    """The error for a model that has lost its way. `seen` is for data that it was fitted to."""
    verdict = report.verdict
    finding = f"its {report.measure} on held-out data is {verdict.error:.3g}"
    if verdict.agreement is not None:
        finding += f", and {verdict.agreement:.0%} of its predictions are the same"
    if math.isnan(verdict.error):
        finding = "its outputs have other shapes, or are not finite"
    if not seen.is_useless:
        cause = (
            f"On the data that it was fitted to it is {seen.error:.3g}, so the examples are too "
            "few or too unlike each other. Give more of them."
        )
    elif report.layers and report.layers[0].share:
        worst = report.layers[0]
        advice = "Try 8 bits." if bits == 4 else "Check the data's scale, or keep the float model."
        cause = (
            f"The model is too sensitive to rounding, most of all in {worst.name!r} "
            f"({worst.form}), with about {worst.share:.0%} of the error. {advice}"
        )
    else:
        cause = "The model is too sensitive to the rounding of its weights. Keep the float model."
    return UnsupportedError(f"the quantised model does not follow the original: {finding}. {cause}")
