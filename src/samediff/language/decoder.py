"""Runs a decoder's graph a few tokens at a time, and keeps what it has seen."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from samediff.core.dtypes import Array
from samediff.facade.samediff import SameDiff
from samediff.language.signature import Signature


class Cache:
    """The states after `ids`."""

    def __init__(self, signature: Signature) -> None:
        self.ids: list[int] = []
        self.states = signature.empty_states(1)


class Decoder:
    def __init__(self, graph: SameDiff, signature: Signature) -> None:
        self._graph, self._signature = graph, signature

    def cache_for(self, ids: Sequence[int]) -> Cache:
        return Cache(self._signature)

    def keep(self, cache: Cache) -> None:
        """Take back a cache that is no longer in use."""

    def logits(self, cache: Cache, ids: Sequence[int]) -> Array:
        """Those of the token after `ids`, which begin with the ids of `cache`."""
        signature, past = self._signature, len(cache.ids)
        feeds = signature.feeds(np.array([ids[past:]]), past=past) | cache.states
        wanted = [signature.logits, *(state.present for state in signature.states)]
        results = self._graph.output(feeds, wanted)
        if signature.states:
            cache.states = {state.past: results[state.present] for state in signature.states}
            cache.ids = list(ids)
        return results[signature.logits][0, -1].astype(np.float32)
