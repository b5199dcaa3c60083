"""Reading, writing, grouping and ordering by index."""

from __future__ import annotations

from collections.abc import Sequence

from samediff.graph.contract.calling import Operand
from samediff.ops.math import segments, sorting
from samediff.ops.namespaces.arguments import require_pairs
from samediff.ops.namespaces.namespace import Namespace, T
from samediff.ops.primitives import gather_scatter
from samediff.ops.tensors import selection


class Indices(Namespace[T]):
    """Reading, writing, grouping and ordering by index."""

    def gather(self, x: Operand, indices: Operand, axis: int = 0, *, name: str | None = None) -> T:
        """The slices at `indices`, whose axes take the place of `axis`."""
        return self._apply(gather_scatter.Gather(axis), x, indices, name=name)

    def gather_nd(self, x: Operand, indices: Operand, *, name: str | None = None) -> T:
        """The slices at points whose coordinates lie along the last axis of `indices`."""
        return self._apply(selection.GatherNd(), x, indices, name=name)

    def take_along_axis(
        self, x: Operand, indices: Operand, axis: int = -1, *, name: str | None = None
    ) -> T:
        """One element along `axis` for each index, as in NumPy. The other axes broadcast."""
        return self._apply(selection.BroadcastTakeAlongAxis(axis), x, indices, name=name)

    def scatter_update(
        self,
        x: Operand,
        indices: Operand,
        updates: Operand,
        axis: int = 0,
        *,
        name: str | None = None,
    ) -> T:
        """A copy of x with the slices at `indices` replaced. Of a repeated index the last stays."""
        return self._apply(
            gather_scatter.Scatter(axis, mode="update"), x, indices, updates, name=name
        )

    def scatter_add(
        self,
        x: Operand,
        indices: Operand,
        updates: Operand,
        axis: int = 0,
        *,
        name: str | None = None,
    ) -> T:
        """A copy of x with each of `updates` added to the slice at its index."""
        return self._apply(gather_scatter.Scatter(axis, mode="add"), x, indices, updates, name=name)

    def scatter_sub(
        self,
        x: Operand,
        indices: Operand,
        updates: Operand,
        axis: int = 0,
        *,
        name: str | None = None,
    ) -> T:
        """A copy of x with each of `updates` subtracted from the slice at its index."""
        return self._apply(selection.ScatterSubtract(axis), x, indices, updates, name=name)

    def scatter_mul(
        self,
        x: Operand,
        indices: Operand,
        updates: Operand,
        axis: int = 0,
        *,
        name: str | None = None,
    ) -> T:
        """A copy of x with each of `updates` multiplied into the slice at its index."""
        return self._apply(
            gather_scatter.Scatter(axis, mode="multiply"), x, indices, updates, name=name
        )

    def scatter_div(
        self,
        x: Operand,
        indices: Operand,
        updates: Operand,
        axis: int = 0,
        *,
        name: str | None = None,
    ) -> T:
        """A copy of x with the slice at each index divided by its update."""
        return self._apply(selection.ScatterDivide(axis), x, indices, updates, name=name)

    def scatter_max(
        self,
        x: Operand,
        indices: Operand,
        updates: Operand,
        axis: int = 0,
        *,
        name: str | None = None,
    ) -> T:
        """A copy of x with the slice at each index raised to at least its update."""
        return self._apply(
            gather_scatter.Scatter(axis, mode="maximum"), x, indices, updates, name=name
        )

    def scatter_min(
        self,
        x: Operand,
        indices: Operand,
        updates: Operand,
        axis: int = 0,
        *,
        name: str | None = None,
    ) -> T:
        """A copy of x with the slice at each index lowered to at most its update."""
        return self._apply(
            gather_scatter.Scatter(axis, mode="minimum"), x, indices, updates, name=name
        )

    def segment_sum(self, data: Operand, segment_ids: Operand, *, name: str | None = None) -> T:
        """Row i is the sum of the slices whose id is i, or 0 if there are none."""
        return self._apply(segments.SegmentReduce("sum"), data, segment_ids, name=name)

    def segment_mean(self, data: Operand, segment_ids: Operand, *, name: str | None = None) -> T:
        """Row i is the mean of the slices whose id is i, or 0 if there are none."""
        return self._apply(segments.SegmentReduce("mean"), data, segment_ids, name=name)

    def segment_prod(self, data: Operand, segment_ids: Operand, *, name: str | None = None) -> T:
        """Row i is the product of the slices whose id is i, or 1 if there are none."""
        return self._apply(segments.SegmentReduce("prod"), data, segment_ids, name=name)

    def segment_max(self, data: Operand, segment_ids: Operand, *, name: str | None = None) -> T:
        """Row i is the maximum of the slices whose id is i, or 0 if there are none."""
        return self._apply(segments.SegmentReduce("max"), data, segment_ids, name=name)

    def segment_min(self, data: Operand, segment_ids: Operand, *, name: str | None = None) -> T:
        """Row i is the minimum of the slices whose id is i, or 0 if there are none."""
        return self._apply(segments.SegmentReduce("min"), data, segment_ids, name=name)

    def unsorted_segment_sum(
        self, data: Operand, segment_ids: Operand, num_segments: Operand, *, name: str | None = None
    ) -> T:
        """`segment_sum` into `num_segments` rows."""
        op = segments.SegmentReduce("sum")
        return self._apply(op, data, segment_ids, num_segments, name=name)

    def unsorted_segment_mean(
        self, data: Operand, segment_ids: Operand, num_segments: Operand, *, name: str | None = None
    ) -> T:
        """`segment_mean` into `num_segments` rows."""
        op = segments.SegmentReduce("mean")
        return self._apply(op, data, segment_ids, num_segments, name=name)

    def unsorted_segment_prod(
        self, data: Operand, segment_ids: Operand, num_segments: Operand, *, name: str | None = None
    ) -> T:
        """`segment_prod` into `num_segments` rows."""
        op = segments.SegmentReduce("prod")
        return self._apply(op, data, segment_ids, num_segments, name=name)

    def unsorted_segment_max(
        self, data: Operand, segment_ids: Operand, num_segments: Operand, *, name: str | None = None
    ) -> T:
        """`segment_max` into `num_segments` rows. An empty one gets the lowest finite value."""
        op = segments.SegmentReduce("max")
        return self._apply(op, data, segment_ids, num_segments, name=name)

    def unsorted_segment_min(
        self, data: Operand, segment_ids: Operand, num_segments: Operand, *, name: str | None = None
    ) -> T:
        """`segment_min` into `num_segments` rows. An empty one gets the highest finite value."""
        op = segments.SegmentReduce("min")
        return self._apply(op, data, segment_ids, num_segments, name=name)

    def unsorted_segment_sqrt_n(
        self, data: Operand, segment_ids: Operand, num_segments: Operand, *, name: str | None = None
    ) -> T:
        """Each segment's sum, over the square root of how many slices it has."""
        op = segments.SegmentReduce("sqrt_n")
        return self._apply(op, data, segment_ids, num_segments, name=name)

    def dynamic_partition(
        self, x: Operand, partitions: Operand, num_partitions: int, *, name: str | None = None
    ) -> tuple[T, ...]:
        """Sends each slice to the output that its entry in `partitions` names, in order."""
        return self._apply_all(selection.DynamicPartition(num_partitions), x, partitions, name=name)

    def dynamic_stitch(
        self, indices: Sequence[Operand], inputs: Sequence[Operand], *, name: str | None = None
    ) -> T:
        """One tensor that has slice j of `inputs[i]` at `indices[i][j]`, and zeros in any gaps."""
        op = selection.DynamicStitch()
        require_pairs(op, indices, inputs)
        return self._apply(op, *indices, *inputs, name=name)

    def invert_permutation(self, x: Operand, *, name: str | None = None) -> T:
        """The permutation y for which y[x[i]] is i."""
        return self._apply(sorting.InvertPermutation(), x, name=name)

    def sort(
        self, x: Operand, axis: int = -1, descending: bool = False, *, name: str | None = None
    ) -> T:
        """The elements in order along an axis. NaN counts as the largest."""
        return self._apply(sorting.Sort(axis, descending), x, name=name)

    def argsort(
        self, x: Operand, axis: int = -1, descending: bool = False, *, name: str | None = None
    ) -> T:
        """The int64 indices that put an axis in order. Equal elements keep theirs."""
        return self._apply(sorting.ArgSort(axis, descending), x, name=name)

    def top_k(
        self,
        x: Operand,
        k: Operand,
        axis: int = -1,
        largest: bool = True,
        *,
        name: str | None = None,
    ) -> tuple[T, T]:
        """The k largest (or smallest) elements along an axis, in order, and their indices."""
        values, indices = self._apply_all(sorting.TopK(axis, largest), x, k, name=name)
        return values, indices
