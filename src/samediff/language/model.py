"""`LanguageModel`: text in, text out."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields
from functools import cached_property, partial
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np

from samediff.backends.options import BackendName
from samediff.core.dtypes import Array
from samediff.core.errors import ArgumentError, UnknownNameError
from samediff.graph.inference import located
from samediff.language.decoder import Decoder
from samediff.language.folder import ModelFolder
from samediff.language.sampling import Sampler, Settings, until_stop
from samediff.language.signature import Signature
from samediff.language.tokenizer import Messages, Tokenizer
from samediff.language.tuning.examples import Encoded, Encoder, fitted, numbered
from samediff.language.tuning.modules import pytorch_modules
from samediff.language.tuning.saving import save_folder
from samediff.language.tuning.tuner import DEFAULT_RATE, Tuner
from samediff.loading import load
from samediff.training.adapters.peft import load_adapters, save_adapters
from samediff.training.config import TrainingConfig
from samediff.training.history import History
from samediff.training.listeners.base import Listener
from samediff.training.settings import checked_count
from samediff.training.updaters.optimizers import AdamW, Updater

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
        if _are_ids(prompt):
            if chosen.stops:
                raise ArgumentError("stop_strings needs a text. With ids, use eos_token_id.")
            return self._tokens(ids, chosen, ends)
        # A control token is not spelled in the text, where the other stops are looked for.
        ends = [*ends, *self._tokenizer.control_ids(chosen.stops)]
        spoken = (token for token in self._tokens(ids, chosen, ends) if token not in ends)
        pieces = self._tokenizer.pieces(spoken, after=ids if isinstance(prompt, str) else ())
        return until_stop(pieces, chosen.stops)

    def fit(
        self,
        examples: Iterable[Any],
        epochs: int = 1,
        batch_size: int = 4,
        *,
        updater: Updater | None = None,
        validation: Iterable[Any] | None = None,
        max_length: int | None = None,
        clip_norm: float | None = None,
        accumulation: int = 1,
        recompute: bool = False,
        seed: int = 0,
        checkpoint: str | os.PathLike[str] | None = None,
        resume: bool = False,
        listeners: Listener | Iterable[Listener] = (),
        progress: bool | None = None,
    ) -> History:
        """Train the graph's variables or, if it has none, new adapters on all linear layers.

        An example is a text, a list of messages, a list of ids, or a dict with a "prompt" and a
        "completion". Of a chat and a prompt, only the answers count. One of more than `max_length`
        tokens, by default the context's, is cut with a warning.

        `checkpoint` is a .samediff file for what is trained, from which `resume` goes on. The
        other arguments are those of `TrainingConfig` and `SameDiff.fit`.
        """
        length = self.context_length
        if max_length is not None:
            length = min(checked_count("max_length", max_length, least=2), length or max_length)
        config = TrainingConfig(
            updater=AdamW(DEFAULT_RATE) if updater is None else updater,
            clip_norm=clip_norm,
            accumulation=accumulation,
            recompute=recompute,
        )
        return self._tuner.fit(
            fitted(self._encoded(numbered(examples)), length),
            None if validation is None else fitted(self._encoded(numbered(validation)), length),
            config,
            checkpoint,
            listeners if isinstance(listeners, Iterable) else [listeners],
            epochs=epochs,
            batch_size=batch_size,
            seed=seed,
            resume=resume,
            progress=progress,
        )

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the graph, the tokenizer and the settings, laid out as they were."""
        save_folder(self.graph, self._folder, folder)

    def save_lora(self, folder: str | os.PathLike[str]) -> None:
        """Write the adapters alone, as PEFT loads them onto the original PyTorch model."""
        modules = partial(pytorch_modules, self._folder.config)
        save_adapters(self.graph, folder, modules, task_type="CAUSAL_LM")

    def load_lora(self, folder: str | os.PathLike[str]) -> None:
        """Add the adapters that `save_lora` or PEFT wrote."""
        load_adapters(self.graph, folder, partial(pytorch_modules, self._folder.config))

    @cached_property
    def _tuner(self) -> Tuner:
        return Tuner(self.graph, self._signature)

    @property
    def _encoder(self) -> Encoder:
        return Encoder(lambda: self._tokenizer, self._folder.end_ids)

    def _encoded(self, examples: Iterable[tuple[str, Any]]) -> list[Encoded]:
        """Each example comes after the words that say where it is."""
        found, encoder = [], self._encoder
        for place, example in examples:
            with located(place):
                for each in encoder.encode(example):
                    self._require_tokens(each.ids)
                    found.append(each)
        return found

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
        self._require_tokens(ids)
        return ids

    def _require_tokens(self, ids: Sequence[int] | Array) -> None:
        count = (self.graph[self._signature.logits].shape or [None])[-1]
        for token in (np.min(ids, initial=0), np.max(ids, initial=0)):
            if token < 0 or (isinstance(count, int) and token >= count):
                raise ArgumentError(f"the model has no token {token}. Use its own tokenizer.")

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
    if not isinstance(prompt, list | tuple) or not prompt:
        return False
    return isinstance(prompt[0], str | list | tuple | np.ndarray)


def _joined(prompt: object, pieces: Iterator[Any]) -> str | list[int]:
    return list(pieces) if _are_ids(prompt) else "".join(pieces)
