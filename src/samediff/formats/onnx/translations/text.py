"""Ops on strings."""

from __future__ import annotations

from samediff.core.errors import UnsupportedError
from samediff.formats.onnx.table import equivalent
from samediff.graph.op import DynamicCustomOp
from samediff.ops.text import JoinStrings, MatchStrings, NormalizeStrings, SplitStrings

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
