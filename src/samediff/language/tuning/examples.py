"""Turns texts and chats into token ids, notes which of them count in the loss, and pads batches."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from samediff.core.dtypes import Array
from samediff.core.errors import ArgumentError
from samediff.language.tokenizer import Messages, Tokenizer


class Encoded(NamedTuple):
    """The ids of an example, and for each whether the model is to learn to predict it."""

    ids: Array
    counts: Array

    @classmethod
    def of(cls, ids: Sequence[int] | Array, answers: Iterable[slice] = (slice(None),)) -> Encoded:
        counts = np.zeros(len(ids), bool)
        for answer in answers:
            counts[answer] = True
        counts[:1] = False  # nothing comes before it
        return cls(np.array(ids, np.int64), counts)


@dataclass(frozen=True)
class Padded:
    """Rows of several lengths. Zeros make a batch as long as its longest, or as `length`."""

    rows: Sequence[Array]
    length: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.rows),)

    def __getitem__(self, chosen: slice | Array) -> Array:
        rows = self.rows[chosen] if isinstance(chosen, slice) else [self.rows[i] for i in chosen]
        shape = len(rows), max(self.length, *map(len, rows))
        batch = np.zeros(shape, rows[0].dtype)
        for padded, row in zip(batch, rows):
            padded[: len(row)] = row
        return batch


class Encoder:
    """`tokenizer` is asked for only when an example has text."""

    def __init__(self, tokenizer: Callable[[], Tokenizer], end_ids: Sequence[int]) -> None:
        self._tokenizer, self._end_ids = tokenizer, end_ids

    def encode(self, example: Any) -> list[Encoded]:
        """One, but for a chat whose template rewrites earlier answers."""
        match example:
            case Encoded():
                return [example]
            case {"messages": [*messages]}:
                return self._chat(messages)
            case {"prompt": str(prompt), "completion": str(completion)}:
                return [self._completion(prompt, completion)]
            case {"prompt": [*prompt], "completion": [*completion]}:
                return self._chat([*prompt, *completion], first=len(prompt))
            case str(text) | {"text": str(text)}:
                return [Encoded.of(self._ended(self._ids(text)))]
            case [Mapping(), *_]:
                return self._chat(example)
            case [*_] | np.ndarray(ndim=1) if all(isinstance(i, Integral) for i in example):
                return [Encoded.of(example)]
        raise ArgumentError(
            f"an example cannot be {example!r:.60}. Use a text, a list of messages, a list of "
            "token ids, or a 'prompt' and a 'completion' that are both texts."
        )

    def windows(self, text: str, length: int) -> list[Encoded]:
        """A long text in parts. Each begins with the last token of the one before."""
        ids = self._ended(self._ids(text))
        return [Encoded.of(ids[i : i + length]) for i in range(0, len(ids) - 1, length - 1)]

    def _ids(self, text: str, framed: bool = True) -> list[int]:
        return self._tokenizer().encode(text, control_tokens=False, framed=framed)

    def _ended(self, ids: list[int]) -> list[int]:
        """With a token at which generation stops."""
        own = self._tokenizer().end_id
        ends = [own] if own is not None and own in (self._end_ids or [own]) else self._end_ids
        return ids if ids and ids[-1] in ends else [*ids, *ends[:1]]

    def _completion(self, prompt: str, completion: str) -> Encoded:
        asked, ids = self._ids(prompt), self._ids(prompt + completion)
        if ids[: len(asked)] != asked:  # a token spans both, which generation would never give
            ids = asked + self._ids(completion, framed=False)
        return Encoded.of(self._ended(ids), [slice(len(asked), None)])

    def _chat(self, messages: Messages, first: int = 0) -> list[Encoded]:
        encode, messages = self._tokenizer().encode_chat, list(map(_in_lower_case, messages))
        whole, turns = encode(messages, add_generation_prompt=False), []
        for i, message in enumerate(messages):
            if message["role"] == "assistant" and i >= max(first, 1):
                answered = encode(messages[: i + 1], add_generation_prompt=False)
                start = _shared_length(encode(messages[:i]), answered)
                turns.append((answered, slice(start, len(answered))))
        if not turns:
            raise ArgumentError(
                "the chat has no answer to learn from. Give one the role 'assistant'."
            )
        if all(whole[: len(ids)] == ids for ids, _ in turns):
            return [Encoded.of(turns[-1][0], [answer for _, answer in turns])]
        return [Encoded.of(ids, [answer]) for ids, answer in turns]


def fitted(examples: Sequence[Encoded], length: int | None) -> list[Encoded]:
    """Cut to `length`, with a warning. Those with nothing left to learn from are left out."""
    cut = [Encoded(x.ids[:length], x.counts[:length]) for x in examples]
    if too_long := [part for part, x in zip(cut, examples) if len(part.ids) < len(x.ids)]:
        lost = sum(not x.counts.any() for x in too_long)
        warnings.warn(
            f"{len(too_long):,} of {len(examples):,} examples are too long, and are cut to "
            f"{length:,} tokens."
            + (f" That leaves out {lost:,}, whose answers begin later." if lost else ""),
            stacklevel=4,
        )
    if not (kept := [x for x in cut if x.counts.any()]):
        raise ArgumentError(
            "no example has a token to learn from. Each needs two or more, and an answer that "
            "begins within the greatest length."
        )
    return kept


def numbered(examples: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    if isinstance(examples, str | Mapping) or not isinstance(examples, Iterable):
        raise ArgumentError(f"examples are a list of texts or of chats, not {examples!r:.60}.")
    return ((f"example {number}", x) for number, x in enumerate(examples, 1))


def _in_lower_case(message: Any) -> Any:
    """A role such as 'Assistant' would be one that the model has never seen."""
    if not isinstance(message, Mapping):
        return message
    message = {str(key).strip().lower(): value for key, value in message.items()}
    role = message.get("role")
    return message | {"role": role.strip().lower()} if isinstance(role, str) else message


def _shared_length(one: Sequence[int], other: Sequence[int]) -> int:
    differing = (i for i, (a, b) in enumerate(zip(one, other)) if a != b)
    return next(differing, min(len(one), len(other)))
