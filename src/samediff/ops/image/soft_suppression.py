"""Non-maximum suppression on a table of overlaps, which may lower scores rather than drop boxes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from samediff.core.checks import may_be_equal, shape_text
from samediff.core.dtypes import INT32, Array, DataType
from samediff.core.errors import ShapeError
from samediff.core.sizes import Shape, fresh_size, product
from samediff.graph.contract.op import DynamicCustomOp, Gradients
from samediff.graph.variable import Node


class SoftSuppression(DynamicCustomOp):
    """The int32 indices of up to `limit` boxes, the best first, and the factor on each one's score.

    Taking a box scales every other's score by exp(-overlap ** 2 / (2 * sigma)) or, if `sigma` is 0,
    drops those that overlap it by more than `most_overlap`. Only scores above `least_score` count.
    Neither result has a gradient.
    """

    op_name = "soft_suppression"
    same_type_inputs = (0, 1, 3, 4, 5)

    def calculate_output_data_types(self, *inputs: DataType) -> list[DataType]:
        self.require_integer(inputs[2])
        return [INT32, self.require_float(*inputs[:2], *inputs[3:])]

    def calculate_output_shape(self, overlaps: Shape, scores: Shape, *others: Shape) -> list[Shape]:
        self.require_rank(overlaps, "boxes, boxes")
        self.require_rank(scores, "boxes")
        if not all(may_be_equal(size, scores[0]) for size in overlaps):
            raise ShapeError(f"{scores[0]} scores do not fit overlaps {shape_text(overlaps)}.")
        if not all(may_be_equal(product(shape), 1) for shape in others):
            raise ShapeError("the limit, the two thresholds and sigma must be one number each.")
        return [(fresh_size(),)] * 2

    def reference(
        self,
        overlaps: Array,
        scores: Array,
        limit: Array,
        most_overlap: Array,
        least_score: Array,
        sigma: Array,
    ) -> Sequence[Array]:
        factors, is_open = np.ones_like(scores), scores > least_score.item()
        taken: list[int] = []
        while len(taken) < limit.item() and is_open.any():
            best = int(np.flatnonzero(is_open)[np.argmax((scores * factors)[is_open])])
            taken.append(best)
            is_open[best], shared = False, overlaps[:, best]
            if sigma.item() > 0:
                factors[is_open] *= np.exp(-0.5 / sigma.item() * shared[is_open] ** 2)
                is_open &= scores * factors > least_score.item()
            else:
                is_open &= ~(shared > most_overlap.item())
        return [np.array(taken, INT32), factors[taken]]

    def do_diff(self, node: Node, *grads: Any) -> Gradients:
        return []
