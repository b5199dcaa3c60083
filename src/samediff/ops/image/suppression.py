"""Non-maximum suppression: of boxes that overlap, only the best-scoring one stays."""

from __future__ import annotations

import numpy as np

from samediff.core.checks import may_be_equal, shape_text
from samediff.core.dtypes import INT32, INT64, Array, DataType, working_type
from samediff.core.errors import ShapeError
from samediff.core.sizes import Shape, fresh_size, product
from samediff.graph.contract.arguments import b_arg
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.variable import SDVariable
from samediff.ops.shape_checks import require_shape


@op_dataclass
class BatchedNonMaxSuppression(DynamicCustomOp):
    """The (example, class, box) of each box that stays, for boxes [N, n, 4] and scores [N, C, n].

    For each class it takes up to `limit` boxes that score above `least_score`, the best first, and
    passes over any whose intersection over union with one already taken is above `overlap`. A box
    is two opposite corners or, with `center_boxes`, a centre and a size.
    """

    op_name = "batched_non_max_suppression"
    same_type_inputs = (0, 1, 3, 4)

    center_boxes: bool = b_arg(0, default=False)

    def calculate_output_data_types(
        self, boxes: DataType, scores: DataType, limit: DataType, *thresholds: DataType
    ) -> list[DataType]:
        self.require_float(*map(working_type, (boxes, scores, *thresholds)))
        self.require_integer(limit)
        return [INT64]

    def calculate_output_shape(self, boxes: Shape, scores: Shape, *scalars: Shape) -> list[Shape]:
        self.require_rank(boxes, "N, boxes, 4")
        self.require_rank(scores, "N, classes, boxes")
        if not all(map(may_be_equal, boxes, (scores[0], scores[2], 4))):
            raise ShapeError(
                f"scores {shape_text(scores)} need boxes {shape_text((scores[0], scores[2], 4))}, "
                f"not {shape_text(boxes)}."
            )
        for shape in scalars:
            if not may_be_equal(product(shape), 1):
                raise ShapeError(f"a limit or threshold is one value, not {shape_text(shape)}.")
        return [(fresh_size(), 3)]

    def reference(
        self,
        boxes: Array,
        scores: Array,
        limit: Array,
        overlap: Array,
        least_score: Array | None = None,
    ) -> list[Array]:
        if not 0 <= overlap.item() <= 1:
            self.refuse(f"the overlap threshold must lie between 0 and 1, not {overlap.item()}.")
        boxes, scores = (x.astype(working_type(x.dtype)) for x in (boxes, scores))
        a, b = boxes[..., :2], boxes[..., 2:]
        a, b = (a - b / 2, a + b / 2) if self.center_boxes else (a, b)
        low, high = np.minimum(a, b), np.maximum(a, b)
        floor = -np.inf if least_score is None else least_score.item()
        taken = []
        for example, kind in np.ndindex(scores.shape[:2]):
            order = np.argsort(-scores[example, kind], kind="stable")
            order = order[scores[example, kind, order] > floor]
            best = _greedy(low[example], high[example], order, limit.item(), overlap.item())
            taken += [(example, kind, box) for box in best]
        return [np.array(taken, INT64).reshape(-1, 3)]


def _greedy(low: Array, high: Array, order: Array, limit: int, overlap: float) -> list[int]:
    areas = (high - low).prod(-1)
    taken: list[int] = []
    while order.size and len(taken) < limit:
        best, order = order[0], order[1:]
        taken.append(int(best))
        sides = np.minimum(high[order], high[best]) - np.maximum(low[order], low[best])
        shared = np.maximum(sides, 0).prod(-1)
        union = areas[order] + areas[best] - shared
        order = order[~(shared / np.where(union > 0, union, 1) > overlap)]
    return taken


class NonMaxSuppression(CompositeOp):
    """The int32 indices of the boxes [n, 4] that stay, for one image and one class."""

    op_name = "non_max_suppression"
    same_type_inputs = (0, 1, 3, 4)

    def calculate_output_data_types(self, *inputs: DataType) -> list[DataType]:
        return [INT32]

    def decompose(
        self,
        boxes: SDVariable,
        scores: SDVariable,
        limit: SDVariable,
        overlap: SDVariable,
        least_score: SDVariable | None = None,
    ) -> SDVariable:
        self.require_rank(scores.dims, "boxes")
        require_shape("the boxes", boxes, scores.dims[0], 4, layout="boxes, 4")
        batch = boxes.expand_dims(0), scores.expand_dims((0, 1))
        return BatchedNonMaxSuppression()(*batch, limit, overlap, least_score)[:, 2].cast_to(INT32)
