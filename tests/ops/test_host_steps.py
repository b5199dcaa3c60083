"""Ops on strings, optionals and assertions, and soft suppression, on examples worked by hand."""

import numpy as np
from ops.harness import case, checks, normal

from samediff.ops.control.assertions import After, Assert
from samediff.ops.control.optionals import GetElement, HasElement, MakeOptional
from samediff.ops.image.soft_suppression import SoftSuppression
from samediff.ops.text import strings

OVERLAPS = np.array([[1, 0.8, 0], [0.8, 1, 0.2], [0, 0.2, 1]])
SCORES = np.array([0.9, 0.8, 0.5])


def texts(*items):
    return np.array(items, object)


def through_an_optional(graph, x):
    optional = MakeOptional()(x)
    return HasElement()(optional), GetElement()(optional)


CASES = [
    case(
        strings.FormatNumbers(),
        [np.float32([1, 0.1, np.nan, -np.inf])],
        lambda x: texts("1", "0.1", "NaN", "-INF"),
        derivatives=0,
    ),
    case(strings.ParseNumbers("int32"), [texts("-7", "1e2")], lambda x: np.int32([-7, 100])),
    case(
        lambda g, x: strings.JoinStrings()(x, "!"),
        [texts("a", "")],
        lambda x: texts("a!", "!"),
        id="join_strings",
    ),
    case(
        strings.SplitStrings(1, ","),
        [texts("a,b,c", "d")],
        lambda x: (texts(["a", "b,c"], ["d", ""]), np.array([2, 1])),
    ),
    case(strings.MatchStrings(r"a\d+"), [texts("a12", "a1b")], lambda x: np.array([True, False])),
    case(
        strings.NormalizeStrings("upper", ("the",)),
        [texts("The", "cat")],
        lambda x: texts("CAT"),
    ),
    case(
        strings.CountNgrams(1, (("a",), ("a", "b"), ("b", "c"))),
        [texts("a", "a", "b")],
        lambda x: np.array([2, 2, 0]),
    ),
    case(
        strings.Tokenize("[a-z]+", pad="#"),
        [texts("a, bc", "")],
        lambda x: texts(["a", "bc"], ["#", "#"]),
    ),
    case(through_an_optional, [normal(3)], lambda x: (True, x), derivatives=0, id="optional"),
    case(
        lambda g, x: After()(x, Assert("it is finite")(g.math.is_finite(x))),
        [normal(3)],
        np.copy,
        id="assert",
    ),
    case(
        SoftSuppression(),
        [OVERLAPS, SCORES, 3, 0.5, 0, 0],
        lambda *_: (np.int32([0, 2]), np.ones(2)),
        id="soft_suppression-hard",
    ),
    case(
        SoftSuppression(),
        [OVERLAPS, SCORES, 3, 1, 0, 0.5],
        lambda *_: (np.int32([0, 2, 1]), np.exp([0, 0, -(0.8**2) - 0.2**2])),
        derivatives=0,
    ),
]
TestCases = checks(CASES)
