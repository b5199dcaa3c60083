"""The `tokenizers` package, whose interface changed at 1.0. Transformers requires the older one."""

from __future__ import annotations

import copy
from functools import cached_property
from typing import Any


def ready_to_encode(tokenizer: Any) -> Any:
    """A `tokenizers.Tokenizer` of any version, with the interface of a compiled one."""
    return tokenizer.compile() if hasattr(tokenizer, "compile") else _BeforeVersion1(tokenizer)


class _BeforeVersion1:
    """Its settings are state, so it takes a second tokenizer to leave control tokens as text."""

    def __init__(self, tokenizer: Any) -> None:
        tokenizer.no_padding()
        tokenizer.no_truncation()
        self._tokenizer = tokenizer
        self.added_tokens = tokenizer.get_added_tokens_decoder()
        self.token_to_id, self.decode = tokenizer.token_to_id, tokenizer.decode

    @cached_property
    def _without_control(self) -> Any:
        other = copy.deepcopy(self._tokenizer)
        other.encode_special_tokens = True
        return other

    def encode(
        self,
        text: str,
        *,
        add_special_tokens: bool,
        encode_special_tokens: bool,
        padding: None,
        truncation: None,
    ) -> Any:
        tokenizer = self._without_control if encode_special_tokens else self._tokenizer
        return tokenizer.encode(text, add_special_tokens=add_special_tokens)
