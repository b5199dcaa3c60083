"""Choosing the next token from its logits, and where a text stops."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np

from samediff.core.dtypes import Array
from samediff.core.errors import ArgumentError, SameDiffError

# Most of the probability lies with few tokens, so these are sorted before all are.
_LIKELIEST = 512


@dataclass(frozen=True)
class Settings:
    """How to generate, under Hugging Face's names."""

    max_new_tokens: int | None = 256
    min_new_tokens: int = 0
    do_sample: bool | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float = 1.0
    seed: int | None = None
    stop_strings: str | Sequence[str] | None = None
    eos_token_id: int | Sequence[int] | None = None

    def __post_init__(self) -> None:
        for name in ("max_new_tokens", "min_new_tokens", "top_k", "seed"):
            self._require(name, Integral, 0, math.inf, "a whole number, 0 or more")
        self._require("temperature", Real, 0, 1e30, "0 or more")
        self._require("top_p", Real, 0, 1, "a number from 0 to 1")
        self._require("repetition_penalty", Real, 1e-30, 1e30, "a number above 0")
        if not all(isinstance(stop, str) and stop for stop in self.stops):
            raise ArgumentError(
                f"stop_strings cannot be {self.stop_strings!r:.60}. Use texts that are not empty."
            )

    def _require(self, name: str, kind: type, least: float, most: float, wanted: str) -> None:
        value = getattr(self, name)
        if value is not None and not (isinstance(value, kind) and least <= float(value) <= most):  # type: ignore[arg-type]
            raise ArgumentError(f"{name} cannot be {value!r:.60}. Use {wanted}.")

    @property
    def stops(self) -> Sequence[str]:
        stops = () if self.stop_strings is None else self.stop_strings
        return stops if isinstance(stops, list | tuple) else [stops]  # type: ignore[list-item]

    @property
    def is_greedy(self) -> bool:
        if self.temperature == 0:
            return True
        if self.do_sample is not None:
            return not self.do_sample
        return all(x is None for x in (self.temperature, self.top_k, self.top_p, self.seed))


class Sampler:
    """Chooses the tokens of one text."""

    def __init__(self, settings: Settings, end_ids: Sequence[int]) -> None:
        self._settings, self._end_ids = settings, end_ids
        self._random = None if settings.is_greedy else np.random.default_rng(settings.seed)

    def choose(self, logits: Array, ids: Sequence[int], new_count: int) -> int:
        """The token after `ids`, of which `new_count` were generated. It changes `logits`."""
        if (penalty := self._settings.repetition_penalty or 1) != 1:
            seen = logits[ids]
            logits[ids] = np.where(seen > 0, seen / penalty, seen * penalty)
        if new_count < (self._settings.min_new_tokens or 0):
            for end in self._end_ids:
                logits[end : end + 1] = -np.inf
        best = int(logits.argmax())
        if not math.isfinite(logits[best]):
            raise SameDiffError(
                f"the model gives a logit of {logits[best]} after {len(ids)} tokens. Its weights "
                "may be damaged, or its training may have diverged."
            )
        return best if self._random is None else self._drawn(logits - logits[best], self._random)

    def _drawn(self, logits: Array, random: np.random.Generator) -> int:
        settings = self._settings
        tokens = _largest(logits, settings.top_k) if settings.top_k else np.arange(len(logits))
        with np.errstate(over="ignore"):
            weights = np.exp(logits[tokens].astype(np.float64) / (settings.temperature or 1))
        if settings.top_p is not None and settings.top_p < 1:
            wanted = settings.top_p * weights.sum()
            order = _largest(weights, _LIKELIEST)
            if weights[order].sum() < wanted:
                order = _largest(weights, len(weights))
            order = order[: np.searchsorted(weights[order].cumsum(), wanted) + 1]
            tokens, weights = tokens[order], weights[order]
        totals = weights.cumsum()
        return int(tokens[np.searchsorted(totals, random.random() * totals[-1], side="right")])


def _largest(values: Array, count: int) -> Array:
    """The positions of the `count` largest, from the largest down."""
    some = np.argpartition(-values, min(count, len(values)) - 1)[:count]
    return some[np.argsort(-values[some], kind="stable")]


def until_stop(pieces: Iterable[str], stops: Sequence[str]) -> Iterator[str]:
    """The text before the first of `stops`. What may be the start of one is held back."""
    held = ""
    for piece in pieces:
        held += piece
        if found := [at for stop in stops if (at := held.find(stop)) >= 0]:
            held = held[: min(found)]
            break
        starts = (at for at in range(len(held)) if any(s.startswith(held[at:]) for s in stops))
        if safe := next(starts, len(held)):
            yield held[:safe]
            held = held[safe:]
    if held:
        yield held
