"""The check that a loss makes of its labels while it runs."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from samediff.core.dtypes import Array
from samediff.core.errors import FeedError, IndexRangeError
from samediff.graph.contract.arguments import t_arg
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.contract.op import Gradients
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.variable import Node, SDVariable
from samediff.ops.math.checked import unless_any

# How far rounding may have moved a label that was mixed or resampled, even in bfloat16.
LABEL_SLACK = 0.01


@op_dataclass
class CheckedLabels(CompositeOp):
    """The labels, or an error if one lies outside 0 to `highest` and has a weight other than 0.

    The weights have the labels' shape, or that without the last axis.
    """

    op_name = "checked_labels"

    highest: float = t_arg(0, default=1.0)

    def decompose(self, labels: SDVariable, weights: SDVariable | None = None) -> SDVariable:
        wrong = (labels < -LABEL_SLACK) | (labels > self.highest + LABEL_SLACK)
        if weights is not None:
            wrong &= (weights if weights.ndim == labels.ndim else weights[..., None]).neq(0)
        return unless_any(wrong, labels)

    def do_diff(self, node: Node, grad: SDVariable) -> Gradients:
        return [grad]

    def reference(self, labels: Array, *weights: Array) -> Sequence[Array]:
        try:
            return super().reference(labels, *weights)
        except IndexRangeError:
            low, high = np.nanmin(labels), np.nanmax(labels)
            allowed = "0 or more" if np.isinf(self.highest) else f"from 0 to {self.highest:g}"
            raise FeedError(
                f"the labels run from {low:.4g} to {high:.4g}, but must be {allowed}. Pass the "
                "labels first, and then the predictions. To leave an element out, give it a "
                "weight of 0."
            ) from None
