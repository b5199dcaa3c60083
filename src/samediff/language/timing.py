"""How fast a model reads a prompt and writes its answer."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass

from samediff.language.model import LanguageModel
from samediff.language.sampling import Settings


@dataclass
class Pace:
    """Of one answer. The first new token comes with the prompt, and counts in its time."""

    prompt_tokens: int = 0
    prompt_seconds: float = 0.0
    new_tokens: int = 0
    later_seconds: float = 0.0
    has_ended: bool = False


class TimedModel(LanguageModel):
    """`pace` is that of its latest answer."""

    pace = Pace()

    def _tokens(self, prompt: list[int], settings: Settings, ends: list[int]) -> Iterator[int]:
        self.pace = pace = Pace(len(prompt))
        start = time.perf_counter()
        for token in super()._tokens(prompt, settings, ends):
            if pace.new_tokens:
                pace.later_seconds += time.perf_counter() - start
            else:
                pace.prompt_seconds = time.perf_counter() - start
            pace.new_tokens, pace.has_ended = pace.new_tokens + 1, token in ends
            yield token
            start = time.perf_counter()
