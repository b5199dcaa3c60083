"""Ops on strings."""

from __future__ import annotations

import numpy as np

from samediff.core.errors import ArgumentError, UnsupportedError
from samediff.formats.onnx.table import MICROSOFT, equivalent, translation
from samediff.formats.operands import chosen
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.variable import SDVariable
from samediff.ops.primitives.arithmetic import minimum
from samediff.ops.primitives.gather_scatter import Scatter
from samediff.ops.text.strings import (
    CountNgrams,
    JoinStrings,
    MatchStrings,
    NormalizeStrings,
    SplitStrings,
    Tokenize,
)

equivalent("StringConcat")(lambda: JoinStrings())


@equivalent("StringSplit")
def split(*, delimiter: str = "", maxsplit: int = -1) -> DynamicCustomOp:
    return SplitStrings(maxsplit, delimiter)


@equivalent("RegexFullMatch")
def full_match(*, pattern: str) -> DynamicCustomOp:
    return MatchStrings(pattern)


@equivalent("StringNormalizer")
def normalize(
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "en_US",
    stopwords: tuple[str, ...] = (),
) -> DynamicCustomOp:
    # These are the languages in which Unicode's rules for case differ from the common ones.
    if locale[:2] in ("tr", "az", "lt"):
        raise UnsupportedError(f"the case rules of the locale {locale!r} are not supported.")
    op = NormalizeStrings(stopwords=stopwords, case_sensitive=bool(is_case_sensitive))
    return op.replace(case=case_change_action)


@equivalent("Tokenizer", domain=MICROSOFT)
def tokenizer(
    *,
    mark: int,
    mincharnum: int,
    pad_value: str,
    separators: tuple[str, ...] = (),
    tokenexp: str = "",
) -> DynamicCustomOp:
    if not (separators or tokenexp):
        raise ArgumentError("it needs separators or a tokenexp.")
    if separators == ("",) or (not separators and tokenexp == "."):
        separators, tokenexp = (), "(?s)."
    return Tokenize("" if separators else tokenexp, separators, mincharnum, pad_value, bool(mark))


@translation("TfIdfVectorizer")
def tf_idf(
    x: SDVariable,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: tuple[int, ...],
    ngram_indexes: tuple[int, ...],
    pool_int64s: tuple[int, ...] = (),
    pool_strings: tuple[str, ...] = (),
    weights: tuple[float, ...] = (),
) -> SDVariable:
    """The pool holds the n-grams of each length in turn; `ngram_counts` says where those start."""
    pool, lengths = (
        [str(token) for token in pool_strings or pool_int64s],
        range(1, len(ngram_counts) + 1),
    )
    ngrams = [
        tuple(pool[at : at + n]) if min_gram_length <= n <= max_gram_length else ()
        for n, start, end in zip(lengths, ngram_counts, [*ngram_counts[1:], len(pool)])
        for at in range(start, end, n)
    ]
    if len(ngrams) != len(ngram_indexes):
        raise ArgumentError(
            f"{len(ngrams)} n-grams need as many indexes, not {len(ngram_indexes)}."
        )
    counts = CountNgrams(max_skip_count, tuple(ngrams))(x).cast_to("float32")
    zeros = x.graph.literal(0.0).broadcast_to([*x.sizes[:-1], max(ngram_indexes, default=-1) + 1])
    clipped, weighted = chosen("mode", mode, {"TF": (0, 0), "IDF": (1, 1), "TFIDF": (0, 1)})
    counts = minimum(counts, 1) if clipped else counts
    counts = counts * np.array(weights) if weighted and weights else counts
    return Scatter(-1, mode="add")(zeros, list(ngram_indexes), counts)
