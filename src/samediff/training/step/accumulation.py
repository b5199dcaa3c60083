"""Steps whose gradients are added up first: over several batches, or over the ranks of a job."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from samediff.backends.executable import Executable
from samediff.backends.feeds import Feeds, require_mapping
from samediff.core.dtypes import Array, as_array
from samediff.graph.variable import SDVariable, Weight
from samediff.training.data import example_count, rows_of
from samediff.training.state import SUM
from samediff.training.step.data_parallel import Ranks
from samediff.training.step.stepper import Preview, Stepper


class SummingStepper(Stepper):
    """Adds up the gradients of several batches, or of every rank's shard, for each update."""

    ranks: Ranks | None = None

    def join(self, ranks: Ranks) -> None:
        """Share batches with other ranks, which start from the weights of the first."""
        self.ranks = ranks
        ranks.adopt_first(
            self._weights([*self._programs.gradients, *self._programs.new_statistics])
        )

    def take(self, feeds: Feeds, preview: Preview = None) -> list[Array]:
        state, task = self.state, self._accumulation.task
        keys = [key for key in self._keys_of(task, require_mapping(feeds)) if key is not None]
        count = example_count([feeds[key] for key in keys])
        if self.ranks is None:
            results = self._accumulate(feeds, count, state.run_number)
            if isinstance(results, str):
                self._fail(results)
        else:
            results = self._accumulate_shards(self.ranks, {key: feeds[key] for key in keys}, count)
        state.batches += 1
        state.pending += 1
        state.pending_share += self.formulas.share(results[-1], count)
        if state.pending >= self.config.accumulation:
            self.flush(preview)
        return results

    def flush(self, preview: Preview = None) -> None:
        state = self.state
        if not state.pending:
            return
        if self.ranks is not None:
            self.ranks.add_up(self._sums)
            self._average_statistics(self.ranks)
        share = 1 if self.formulas.is_sum else 1 / (state.pending_share or 1)
        if preview is not None:
            self._show(preview, self._run(self._preview, {}, share, state.run_number))
        self._run(self._updating, {}, share, state.run_number)
        state.pending, state.pending_share = 0, 0
        state.iteration += 1

    @cached_property
    def _accumulation(self) -> Executable:
        return self._prepare(self._programs.accumulation())

    @cached_property
    def _updating(self) -> Executable:
        return self._prepare(self._programs.application())

    @property
    def _sums(self) -> list[Weight]:
        return [slots.arrays[SUM] for slots in self._programs.slots.values()]

    def _accumulate(self, feeds: Feeds, count: int, number: int) -> list[Array] | str:
        """The results, or else what kept them from being finite."""
        share = 1 if self.formulas.is_sum else count
        results = self._run(self._accumulation, feeds, share, number)
        return results if math.isfinite(results[0]) else self._fault(feeds, number)

    def _accumulate_shards(self, ranks: Ranks, feeds: Feeds, count: int) -> list[Array]:
        arrays = {str(getattr(key, "name", key)): as_array(value) for key, value in feeds.items()}
        ranks.require_same_batch(arrays)
        rows = ranks.shard(count)
        size, number = rows.stop - rows.start, self.state.run_number * ranks.size + ranks.rank
        mine = self._accumulate(rows_of(feeds, rows, count), size, number) if size else None
        shards = [(n, results) for n, results in ranks.exchange((size, mine)) if n]
        for fault in (results for _, results in shards if isinstance(results, str)):
            self.state.discard_pending()  # other ranks have added this batch to their sums
            self._fail(fault)
        sizes = [n for n, _ in shards]
        *columns, terms = zip(*(results for _, results in shards))
        tally = np.sum(list(map(self.formulas.tally, terms, sizes)), axis=0)
        losses = self.formulas.values(tally)
        scores = [sum(losses), *losses] if len(losses) > 1 else losses
        others = (_joined(parts, sizes) for parts in columns[len(scores) :])
        return [*map(np.asarray, scores), *others, self.formulas.joined(tally)]

    def _average_statistics(self, ranks: Ranks) -> None:
        stored = self._weights(list(self._programs.new_statistics))
        for weight, arrays in zip(stored, zip(*ranks.exchange([w.array for w in stored]))):
            weight.array = np.mean(arrays, axis=0, dtype=np.float64).astype(weight.array.dtype)
            weight.version += 1

    @staticmethod
    def _weights(variables: Sequence[SDVariable]) -> list[Weight]:
        return [x.weight for x in variables if x.weight is not None]


def _joined(parts: Sequence[Array], sizes: Sequence[int]) -> Array:
    """A value for the whole batch, from those for its shards."""
    if parts[0].ndim == 0:
        return np.asarray(np.average(parts, weights=sizes))
    is_per_example = all(len(part) == size for part, size in zip(parts, sizes))
    return np.concatenate(parts) if is_per_example else parts[0]
