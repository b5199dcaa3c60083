"""Text to token ids and back, and chats to text by the model's template."""

from __future__ import annotations

import datetime
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NoReturn, TypeAlias

from samediff.core.errors import ArgumentError, FileError, SameDiffError
from samediff.language.folder import ModelFolder, text_library
from samediff.language.tokenizer_library import ready_to_encode

Messages: TypeAlias = Sequence[Mapping[str, Any]]

# What a decoder gives for the bytes of a character that is not yet whole.
_INCOMPLETE = "\ufffd"
# Half of a surrogate pair, which no valid text holds, and so can mark a place in any.
_MARK = "\ud800"
# How a token is spelled may depend on those before it, as its leading space does.
_CONTEXT_TOKENS = range(4, 33)
# Some tokenizers, such as DeepSeek's, do not flag the tokens that begin a turn, which look so.
_BARRED = re.compile("<[|\uff5c].+[|\uff5c]>")


class Tokenizer:
    """The tokenizer.json of a folder, with its control tokens and its chat template."""

    def __init__(self, folder: ModelFolder) -> None:
        self._folder = folder
        if (text := folder.text("tokenizer.json")) is None:
            raise FileError(
                "it has no tokenizer.json, which text needs. Copy that file there from the "
                "original model, or pass a list of token ids.",
                str(folder.root),
            )
        library = text_library("tokenizers")
        try:
            self._inner = ready_to_encode(library.Tokenizer.from_str(text))
        except Exception as error:  # it raises nothing narrower
            where = str(folder.root / "tokenizer.json")
            raise FileError(f"it is no tokenizer, or is damaged: {error}.", where) from None
        self._settings = folder.settings("special_tokens_map.json")
        self._settings |= folder.settings("tokenizer_config.json")
        added, template = self._inner.added_tokens, self._template_text or ""
        self._unflagged = [
            token.content
            for token in added.values()
            if not token.special and _BARRED.fullmatch(token.content) and token.content in template
        ]
        self._control_ids = {
            token.content: i
            for i, token in added.items()
            if token.special or token.content in self._unflagged
        }

    @cached_property
    def named_tokens(self) -> dict[str, str]:
        """The spellings of `bos_token`, `eos_token`, `pad_token` and so on."""
        spellings = {
            name: token.get("content") if isinstance(token, dict) else token
            for name, token in self._settings.items()
            if name.endswith("_token")
        }
        return {name: token for name, token in spellings.items() if isinstance(token, str)}

    @cached_property
    def end_id(self) -> int | None:
        token = self.named_tokens.get("eos_token")
        return None if token is None else self._inner.token_to_id(token)

    def control_ids(self, texts: Iterable[str]) -> list[int]:
        """The ids of those `texts` that spell a control token."""
        return [self._control_ids[text] for text in texts if text in self._control_ids]

    def encode(self, text: str, *, control_tokens: bool = True, framed: bool = True) -> list[int]:
        """The ids of `text`. Without `control_tokens`, the spelling of one is ordinary text.

        A `framed` text has the tokens that the tokenizer puts around each, such as a first one.
        """
        _require_whole(text)
        options = {"add_special_tokens": framed, "encode_special_tokens": not control_tokens}
        needs_flags = not control_tokens and any(x in text for x in self._unflagged)
        inner = self._flagged if needs_flags else self._inner
        return list(inner.encode(text, padding=None, truncation=None, **options).ids)

    @cached_property
    def _flagged(self) -> Any:
        """The same tokenizer, but one that knows all its control tokens."""
        other = text_library("tokenizers").Tokenizer.from_str(self._folder.text("tokenizer.json"))
        other.add_special_tokens(self._unflagged)
        return ready_to_encode(other)

    def decode(self, ids: Sequence[int]) -> str:
        """The text of `ids`, without control tokens."""
        return str(self._inner.decode(list(ids)))

    def pieces(self, ids: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """The text of `ids` as they come, in whole characters. They follow the ids `after`."""
        for count in _CONTEXT_TOKENS:
            text = self.decode(window := list(after[-count:]))
            if text and not text.startswith(_INCOMPLETE):
                break
        told, known = len(window), len(text)
        for token in ids:
            window.append(token)
            text = self.decode(window)
            if len(text) > known and not text.endswith(_INCOMPLETE):
                yield text[known:]
                window = window[told:]
                told, text = len(window), self.decode(window)
                known = len(text)
        if rest := text[known:].rstrip(_INCOMPLETE):
            yield rest

    @property
    def has_chat_template(self) -> bool:
        return self._template_text is not None

    def encode_chat(self, messages: Messages, *, add_generation_prompt: bool = True) -> list[int]:
        """The ids of a chat. A control token that is spelled in a message stays text."""
        text = self._rendered([self._marked(m) for m in _checked(messages)], add_generation_prompt)
        if _MARK not in text:
            return self.encode(text, framed=False)
        parts, added = self._control.split(text), self._inner.added_tokens
        texts, controls = parts[::2], self.control_ids(parts[1::2])
        for i, token in enumerate(map(added.get, controls)):  # some swallow the spaces beside them
            texts[i] = texts[i].rstrip() if token.lstrip else texts[i]
            texts[i + 1] = texts[i + 1].lstrip() if token.rstrip else texts[i + 1]
        ids: list[int] = []
        for i, part in enumerate(texts):
            ids += self.encode(part.replace(_MARK, ""), control_tokens=False, framed=False)
            ids += controls[i : i + 1]
        return ids

    @cached_property
    def _control(self) -> re.Pattern[str]:
        spellings = sorted(self._control_ids, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, spellings)) or '(?!)'})")

    def _marked(self, value: Any) -> Any:
        """`value` with a mark inside each control token, which keeps it from being seen as one."""
        if isinstance(value, str):
            _require_whole(value)
            return self._control.sub(lambda found: _MARK.join(found[0]), value)
        if isinstance(value, Mapping):
            return {key: self._marked(item) for key, item in value.items()}
        return list(map(self._marked, value)) if isinstance(value, list | tuple) else value

    @cached_property
    def _template_text(self) -> str | None:
        found = (
            self._folder.text("chat_template.jinja")
            or self._settings.get("chat_template")
            or self._folder.settings("chat_template.json").get("chat_template")
        )
        if isinstance(found, list):
            found = {each.get("name"): each.get("template") for each in found}.get("default")
        return found if isinstance(found, str) else None

    @cached_property
    def _template(self) -> Any:
        if self._template_text is None:
            raise ArgumentError(
                "the model has no chat template, so it takes no messages. Pass plain text, or put "
                f"a chat_template.jinja in {self._folder.root}."
            )
        # The settings and the helpers are those that templates are written for.
        environment = text_library("jinja2.sandbox").ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _as_json
        environment.globals["raise_exception"] = _refuse
        environment.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
        # These tags mark the answers for other trainers, and print nothing.
        text = re.sub(r"({%-?\s*)generation(\s*-?%})", r"\1if true\2", self._template_text)
        return environment.from_string(re.sub(r"({%-?\s*end)generation\b", r"\1if", text))

    def _rendered(self, messages: Messages, add_generation_prompt: bool) -> str:
        try:
            return str(
                self._template.render(
                    self.named_tokens,
                    messages=messages,
                    add_generation_prompt=add_generation_prompt,
                )
            )
        except SameDiffError:
            raise
        except Exception as error:  # a template is a program, and may fail in any way
            where = str(self._folder.root)
            raise FileError(f"its chat template fails on these messages: {error}.", where) from None


def _checked(messages: Messages) -> Messages:
    for number, message in enumerate(messages, 1):
        if not (
            isinstance(message, Mapping)
            and isinstance(message.get("role"), str)
            and (isinstance(message.get("content"), str | list) or "tool_calls" in message)
        ):
            raise ArgumentError(
                f"message {number} is {message!r:.60}. Each needs a role and a content, as in "
                "{'role': 'user', 'content': 'Hello'}."
            )
    return messages


def _require_whole(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ArgumentError(
            f"character {error.start + 1} of the text is not valid Unicode. Read it as UTF-8."
        ) from None


def _as_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(reason: str) -> NoReturn:
    raise ArgumentError(f"the model's chat template refuses these messages: {reason}")
