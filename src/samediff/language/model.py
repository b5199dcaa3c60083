"""`LanguageModel`: text in, text out."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from functools import cached_property
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np

from samediff.backends.options import BackendName
from samediff.core.errors import ArgumentError, UnknownNameError
from samediff.graph.inference import located
from samediff.language.decoder import Decoder
from samediff.language.folder import ModelFolder
from samediff.language.sampling import Sampler, Settings, until_stop
from samediff.language.signature import Signature
from samediff.language.tokenizer import Messages, Tokenizer
from samediff.loading import load

Prompt: TypeAlias = str | Messages | Sequence[int]


class LanguageModel:
    """A decoder-only model with its tokenizer, from a folder, a file or "hf://owner/name".

    `graph` is an ordinary `SameDiff`, and generation follows any change to it.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        threads: int | None = None,
        backend: BackendName = "compiled",
    ) -> None:
        self._folder = folder = ModelFolder.at(path)
        self.graph = load(folder.graph_file, threads=threads, backend=backend)
        with located(str(folder.graph_file)):
            self._signature = Signature.of(self.graph, folder.config)
        self._decoder = Decoder(self.graph, self._signature)

    @property
    def context_length(self) -> int | None:
        """The most tokens in a prompt and its answer together, if the model's files say."""
        return self._folder.context_length

    def encode(self, prompt: Prompt) -> list[int]:
        """The token ids that `generate` gives the model for this text or these messages."""
        if isinstance(prompt, str):
            return self._tokenizer.encode(prompt)
        if _are_ids(prompt):
            return np.asarray(prompt).tolist()  # type: ignore[no-any-return]
        if isinstance(prompt, list | tuple) and isinstance(prompt[0], Mapping):
            return self._tokenizer.encode_chat(prompt)
        raise ArgumentError(
            f"a prompt cannot be {prompt!r:.60}. Pass a text, a list of messages such as "
            "{'role': 'user', 'content': 'Hello'}, or a list of token ids."
        )

    def decode(self, ids: Sequence[int]) -> str:
        """The text of these token ids, without control tokens."""
        return self._tokenizer.decode(ids)

    def generate(self, prompt: Prompt | Sequence[Prompt], **settings: Any) -> Any:
        """What follows a prompt: text for a text or for messages, and ids for ids.

        A list of prompts gives a list of these. The settings are `max_new_tokens` (256),
        `min_new_tokens`, `stop_strings`, `eos_token_id` and `repetition_penalty`. The likeliest
        token is taken, unless `temperature`, `top_k`, `top_p`, `seed` or `do_sample` asks to draw.
        """
        if _is_batch(prompt):
            streams = [self.stream(each, **settings) for each in prompt]  # type: ignore[arg-type]
            return [_joined(*pair) for pair in zip(prompt, streams)]
        return _joined(prompt, self.stream(prompt, **settings))  # type: ignore[arg-type]

    def stream(self, prompt: Prompt, **settings: Any) -> Iterator[Any]:
        """As `generate` for one prompt, but piece by piece: whole characters, or single ids."""
        known = [field.name for field in fields(Settings)]
        for name in settings.keys() - known:
            raise UnknownNameError.among("setting", name, known)
        chosen, ids = Settings(**settings), self._checked(self.encode(prompt))
        ends = self._end_ids(chosen, is_chat=not (isinstance(prompt, str) or _are_ids(prompt)))
        tokens = self._tokens(ids, chosen, ends)
        if _are_ids(prompt):
            if chosen.stops:
                raise ArgumentError("stop_strings needs a text. With ids, use eos_token_id.")
            return tokens
        spoken = (token for token in tokens if token not in ends)
        pieces = self._tokenizer.pieces(spoken, after=ids if isinstance(prompt, str) else ())
        return until_stop(pieces, chosen.stops)

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self._folder)

    def _checked(self, ids: list[int]) -> list[int]:
        if not ids:
            raise ArgumentError("the prompt is empty. Give the model something to go on from.")
        if self.context_length and len(ids) >= self.context_length:
            raise ArgumentError(
                f"the prompt has {len(ids):,} tokens, but the model's context holds "
                f"{self.context_length:,}, with the answer. Shorten the prompt."
            )
        count = (self.graph[self._signature.logits].shape or [None])[-1]
        for token in (min(ids), max(ids)):
            if token < 0 or (isinstance(count, int) and token >= count):
                raise ArgumentError(f"the model has no token {token}. Use its own tokenizer.")
        return ids

    def _end_ids(self, settings: Settings, is_chat: bool) -> list[int]:
        if (given := settings.eos_token_id) is not None:
            if not _are_ids(ends := np.atleast_1d(given)):
                raise ArgumentError(f"eos_token_id cannot be {given!r:.60}. Use token ids.")
            return ends.tolist()  # type: ignore[no-any-return]
        ids = self._folder.end_ids
        # A model that was tuned to chat may end its turns with a token that only this names.
        if is_chat or (not ids and (self._folder.root / "tokenizer.json").exists()):
            ids = [i for i in (*ids, self._tokenizer.end_id) if i is not None]
        return ids

    def _tokens(self, prompt: list[int], settings: Settings, ends: list[int]) -> Iterator[int]:
        """The new tokens, with the one that ends them."""
        limits = [
            self.context_length and self.context_length - len(prompt),
            settings.max_new_tokens,
        ]
        most = min((limit for limit in limits if limit is not None), default=2**62)
        sampler, ids, cache = Sampler(settings, ends), prompt[:], self._decoder.cache_for(prompt)
        try:
            for count in range(most):
                ids.append(token := sampler.choose(self._decoder.logits(cache, ids), ids, count))
                yield token
                if token in ends:
                    return
        finally:
            self._decoder.keep(cache)


def _are_ids(prompt: object) -> bool:
    if isinstance(prompt, np.ndarray):
        return prompt.ndim == 1 and (prompt.dtype.kind in "iu" or not prompt.size)
    is_listed = isinstance(prompt, list | tuple | range)
    return is_listed and all(issubclass(kind, Integral) for kind in set(map(type, prompt)))  # type: ignore[call-overload]


def _is_batch(prompt: object) -> bool:
    if isinstance(prompt, np.ndarray):
        return prompt.ndim == 2
    kinds = str | list | tuple | np.ndarray
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], kinds)


def _joined(prompt: object, pieces: Iterator[Any]) -> str | list[int]:
    return list(pieces) if _are_ids(prompt) else "".join(pieces)
