"""Ops on tensors of strings. They run on the host."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import numpy as np

from samediff.core.checks import broadcast_shapes, may_be_equal, shape_text
from samediff.core.dtypes import BOOL, FLOAT64, INT64, STRING, Array, DataType, is_float, is_integer
from samediff.core.errors import ArgumentError, DataTypeError, ShapeError
from samediff.core.sizes import Shape, fresh_size
from samediff.graph.contract.arguments import b_arg, d_arg, i_arg
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.contract.op_values import op_dataclass
from samediff.ops.primitives.logic import Cast


def _require_strings(*dtypes: DataType) -> DataType:
    for dtype in dtypes:
        if dtype != STRING:
            raise DataTypeError(f"it needs strings, not {dtype}.")
    return STRING


def _mapped(function: Callable[[Any], Any], x: Array, dtype: DataType) -> Array:
    return np.array([function(element) for element in x.flat], dtype).reshape(x.shape)


@functools.lru_cache(maxsize=128)
def _compiled(pattern: str, longest: bool = False) -> Any:
    import re2

    options = re2.Options()
    options.log_errors, options.longest_match = False, longest
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        reason = error.args[0].decode(errors="replace")
        raise ArgumentError(
            f"{pattern!r:.80} is no regular expression of RE2's: {reason:.80}."
        ) from None


class FormatNumbers(DynamicCustomOp):
    """Each number as the shortest text that reads back as it, or as NaN, INF or -INF."""

    op_name = "format_numbers"

    def calculate_output_data_types(self, x: DataType) -> list[DataType]:
        return [STRING]

    def reference(self, x: Array) -> list[Array]:
        def text(number: Any) -> str:
            plain = str(number).removesuffix(".0") if is_float(x.dtype) else str(int(number))
            return {"nan": "NaN", "inf": "INF", "-inf": "-INF"}.get(plain, plain)

        return [_mapped(text, x, STRING)]


@op_dataclass
class ParseNumbers(DynamicCustomOp):
    """The number that each string spells."""

    op_name = "parse_numbers"

    dtype: DataType = d_arg(0)

    def calculate_output_data_types(self, x: DataType) -> list[DataType]:
        _require_strings(x)
        return [self.dtype]

    def reference(self, x: Array) -> Sequence[Array]:
        def integer(text: str) -> int:
            return (int(text) if text.strip(" +-").isdigit() else int(float(text))) % 2**64

        try:
            whole = is_integer(self.dtype)
            wide = _mapped(integer, x, np.dtype(np.uint64)) if whole else _mapped(float, x, FLOAT64)
        except (ValueError, OverflowError) as error:
            raise ArgumentError(f"each string must spell a number: {error}.") from None
        return Cast(self.dtype).reference(wide)


class JoinStrings(DynamicCustomOp):
    """a + b, element by element."""

    op_name = "join_strings"

    def calculate_output_data_types(self, a: DataType, b: DataType) -> list[DataType]:
        return [_require_strings(a, b)]

    def calculate_output_shape(self, a: Shape, b: Shape) -> list[Shape]:
        return [broadcast_shapes(a, b)]

    def reference(self, a: Array, b: Array) -> list[Array]:
        return [np.asarray(a + b, STRING)]


@op_dataclass
class SplitStrings(DynamicCustomOp):
    """The pieces of each string along a new last axis, padded with "", and how many each has.

    An empty `delimiter` stands for any run of white space. `most` limits the cuts.
    """

    op_name = "split_strings"

    most: int = i_arg(0, default=-1)
    delimiter: str = i_arg(1, default="")

    def calculate_output_data_types(self, x: DataType) -> list[DataType]:
        return [_require_strings(x), INT64]

    def calculate_output_shape(self, x: Shape) -> list[Shape]:
        return [(*x, fresh_size()), x]

    def reference(self, x: Array) -> list[Array]:
        texts = x.flat if self.delimiter else map(str.strip, x.flat)
        rows = [text.split(self.delimiter or None, self.most) for text in texts]
        counts = np.array([len(row) for row in rows], INT64).reshape(x.shape)
        width = int(counts.max(initial=0))
        padded = np.array([row + [""] * (width - len(row)) for row in rows], STRING)
        return [padded.reshape((*x.shape, width)), counts]


@op_dataclass
class MatchStrings(DynamicCustomOp):
    """Whether the whole of each string matches a regular expression of RE2's."""

    op_name = "match_strings"

    pattern: str = i_arg(0)

    def calculate_output_data_types(self, x: DataType) -> list[DataType]:
        _require_strings(x)
        return [BOOL]

    def reference(self, x: Array) -> list[Array]:
        matches = _compiled(self.pattern).fullmatch
        return [_mapped(lambda text: matches(text.encode(errors="surrogatepass")), x, BOOL)]


@op_dataclass
class Tokenize(DynamicCustomOp):
    """The tokens of each string along a new last axis, filled up with `pad`.

    They are the longest matches of `pattern`, or else what is left between the matches of each of
    `separators` in turn. All are regular expressions of RE2's. A token has at least `shortest`
    characters. With `marks`, the characters STX and ETX stand before and after a string's tokens.
    """

    op_name = "tokenize"

    pattern: str = i_arg(0)
    separators: tuple[str, ...] = i_arg(1, default=())
    shortest: int = i_arg(2, default=1)
    pad: str = i_arg(3, default="")
    marks: bool = b_arg(0, default=False)

    def validate(self) -> None:
        self.require_at_least(1, "shortest")

    def calculate_output_data_types(self, x: DataType) -> list[DataType]:
        return [_require_strings(x)]

    def calculate_output_shape(self, x: Shape) -> list[Shape]:
        return [(*x, fresh_size())]

    def reference(self, x: Array) -> list[Array]:
        rows = [*map(self._matches if self.pattern else self._pieces, x.flat)]
        if self.marks and any(rows):
            rows = [["\x02", *row, "\x03"] for row in rows]
        width = max(map(len, rows), default=0)
        padded = np.array([row + [self.pad] * (width - len(row)) for row in rows], STRING)
        return [padded.reshape((*x.shape, width))]

    def _matches(self, text: str) -> list[str]:
        found = (match[0] for match in _compiled(self.pattern, longest=True).finditer(text))
        return [token for token in found if len(token) >= self.shortest]

    def _pieces(self, text: str) -> list[str]:
        def between(matches: Callable[[str], Any], piece: str) -> Iterator[str]:
            edges = [0, *(edge for match in matches(piece) for edge in match.span()), len(piece)]
            return (piece[start:end] for start, end in zip(edges[::2], edges[1::2]))

        pieces = [text]
        for separator in self.separators:
            matches = _compiled(separator, longest=True).finditer
            pieces = [part for piece in pieces for part in between(matches, piece)]
            pieces = [piece for piece in pieces if len(piece) >= self.shortest]
        return pieces


@op_dataclass
class NormalizeStrings(DynamicCustomOp):
    """A row of strings without its `stopwords`, in another `case`. If none is left, one ""."""

    op_name = "normalize_strings"

    case: Literal["none", "lower", "upper"] = i_arg(0, default="none")
    stopwords: tuple[str, ...] = i_arg(1, default=())
    case_sensitive: bool = b_arg(0, default=False)

    def calculate_output_data_types(self, x: DataType) -> list[DataType]:
        return [_require_strings(x)]

    def calculate_output_shape(self, x: Shape) -> list[Shape]:
        if len(x) not in (1, 2) or not all(may_be_equal(size, 1) for size in x[:-1]):
            raise ShapeError(f"it needs [C] or [1, C], but found {shape_text(x)}.")
        return [(*x[:-1], fresh_size())]

    def reference(self, x: Array) -> list[Array]:
        key = str if self.case_sensitive else str.lower
        stops = set(map(key, self.stopwords))
        change = str if self.case == "none" else getattr(str, self.case)
        kept = [change(text) for text in x.flat if key(text) not in stops]
        return [np.array(kept or [""], STRING).reshape((*x.shape[:-1], -1))]


@op_dataclass
class CountNgrams(DynamicCustomOp):
    """How often each of `ngrams` occurs along the last axis of strings, or of integers as text.

    The tokens of an n-gram may lie evenly apart, with up to `most_skipped` others between them.
    """

    op_name = "count_ngrams"

    most_skipped: int = i_arg(0)
    ngrams: tuple[tuple[str, ...], ...] = i_arg(1)

    def calculate_output_data_types(self, x: DataType) -> list[DataType]:
        if x != STRING:
            self.require_integer(x)
        return [INT64]

    def calculate_output_shape(self, x: Shape) -> list[Shape]:
        self.require_axis(-1, x)
        return [(*x[:-1], len(self.ngrams))]

    def reference(self, x: Array) -> list[Array]:
        counts = np.zeros((*x.shape[:-1], len(self.ngrams)), INT64)
        places, lengths = self._index
        for row in np.ndindex(x.shape[:-1]):
            tokens = [str(token) for token in x[row]]
            found = Counter(
                tuple(tokens[start : start + n * step : step])
                for n in lengths
                for step in range(1, 2 + self.most_skipped * (n > 1))
                for start in range(len(tokens) - (n - 1) * step)
            )
            for ngram in found.keys() & places.keys():
                counts[(*row, places[ngram])] = found[ngram]
        return [counts]

    @functools.cached_property
    def _index(self) -> tuple[dict[tuple[str, ...], list[int]], set[int]]:
        """Where each n-gram is listed, and their lengths. A text has few of a large vocabulary."""
        places: dict[tuple[str, ...], list[int]] = {}
        for place, ngram in enumerate(self.ngrams):
            places.setdefault(ngram, []).append(place)
        return places, set(map(len, places)) - {0}
