"""Elementwise functions, comparisons and bit operations."""

import numpy as np
import pytest
from ops.harness import booleans, case, checks, integers, normal, positive, uniform
from scipy import special

import samediff
from samediff.ops.primitives import arithmetic, logic

SPECIAL = np.array([np.nan, np.inf, -np.inf, 0.0, -1.5], np.float32)


def rational_tanh(x):
    y = 2 * x / 3
    return 1.7159 * np.sign(y) * (1 - 1 / (1 + abs(y) + y**2 + 1.41645 * y**4))


def rotated(x, count):
    def one(value, count):
        bits = np.binary_repr(value, 8 * x.itemsize)
        return int(bits[count % len(bits) :] + bits[: count % len(bits)], 2)

    return np.array(list(map(one, x.tolist(), count.tolist())), np.uint64).astype(x.dtype)


def pair():
    return [normal(3, 1, 7), normal(5, 7)]


def whole_pair(dtype="int32"):
    return [integers(-9, 10, 3, 1, 7, dtype=dtype), integers(-3, 4, 5, 7, dtype=dtype)]


def shifts(dtype, low=0):
    limits = np.iinfo(dtype)
    x = integers(limits.min, limits.max, 37, dtype=dtype)
    return [x, integers(low, limits.bits + 3, 37, dtype=dtype)]


ANYWHERE = {
    "abs": np.abs,
    "neg": np.negative,
    "sign": np.sign,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.round,
    "square": np.square,
    "cube": lambda x: x**3,
    "exp": np.exp,
    "expm1": np.expm1,
    "erf": special.erf,
    "erfc": special.erfc,
    "sin": np.sin,
    "cos": np.cos,
    "atan": np.arctan,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "tanh": np.tanh,
    "asinh": np.arcsinh,
    "rational_tanh": rational_tanh,
    "rectified_tanh": lambda x: np.maximum(np.tanh(x), 0),
}
ABOVE_ONE = {
    "reciprocal": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: x**-0.5,
    "log": np.log,
    "log1p": np.log1p,
    "acosh": np.arccosh,
}
WITHIN_ONE = {"tan": np.tan, "asin": np.arcsin, "acos": np.arccos, "atanh": np.arctanh}
BINARY = {
    "math.add": np.add,
    "math.sub": np.subtract,
    "math.rsub": lambda x, y: y - x,
    "math.mul": np.multiply,
    "math.max": np.maximum,
    "math.min": np.minimum,
    "math.atan2": np.arctan2,
    "math.squared_difference": lambda x, y: (x - y) ** 2,
}
DIVIDING = {
    "math.div": np.divide,
    "math.rdiv": lambda x, y: y / x,
    "math.floor_div": np.floor_divide,
    "math.floor_mod": np.mod,
    "math.pow": np.power,
}
ON_INTEGERS = {
    "eq": np.equal,
    "neq": np.not_equal,
    "lt": np.less,
    "lte": np.less_equal,
    "gt": np.greater,
    "gte": np.greater_equal,
    "math.div": np.divide,
    "math.floor_div": np.floor_divide,
    "math.mod": np.mod,
    "math.and_": np.logical_and,
    "math.or_": np.logical_or,
    "math.xor": np.logical_xor,
    "bitwise.and_": np.bitwise_and,
    "bitwise.or_": np.bitwise_or,
    "bitwise.xor": np.bitwise_xor,
}

CASES = [
    *(case(f"math.{name}", [2 * normal(3, 7)], f) for name, f in ANYWHERE.items()),
    *(case(f"math.{name}", [uniform(1.1, 9, 3, 7)], f) for name, f in ABOVE_ONE.items()),
    *(case(f"math.{name}", [uniform(-0.9, 0.9, 3, 7)], f) for name, f in WITHIN_ONE.items()),
    *(case(name, pair(), f) for name, f in BINARY.items()),
    *(case(name, [positive(3, 1, 7), positive(5, 7)], f) for name, f in DIVIDING.items()),
    *(case(name, whole_pair(), f, id=f"{name}-int32") for name, f in ON_INTEGERS.items()),
    case("math.log", [positive(5)], np.log2, base=2, id="math.log-base"),
    case("math.step", [normal(9)], lambda x: (x > 0.3) * 1.0, cutoff=0.3),
    case("math.is_nan", [SPECIAL], np.isnan, derivatives=0),
    case("math.is_infinite", [SPECIAL], np.isinf, derivatives=0),
    case("math.is_finite", [SPECIAL], np.isfinite, derivatives=0),
    case("math.clip_by_value", [normal(4, 5), -positive(5) / 2, positive(4, 1) / 2], np.clip),
    case("math.clip_by_value", [normal(9), None, 0.25], np.clip, id="clip-only-high"),
    case("scalar_max", [normal(9), 0.25], np.maximum),
    case("scalar_min", [normal(9), 0.25], np.minimum),
    case("scalar_floor_mod", [normal(9), -0.75], np.mod),
    case("where", [booleans(3, 5, 1), *pair()], np.where),
    case("cast_to", [3 * normal(9), "int16"], lambda x, t: x.astype(t)),
    case("cast_to", [normal(9)], lambda x: x, dtype="float64", id="cast_to-float"),
    case("match_condition", [normal(9), lambda x: x > 0], lambda x, f: f(x)),
    case(
        "replace_where",
        [normal(2, 9), normal(9), lambda x: x < 0],
        lambda x, y, f: np.where(f(x), y, x),
    ),
    case("math.merge_add", [[*pair(), normal(7)]], sum),
    case("math.merge_avg", [[*pair(), normal(7)]], lambda xs: sum(xs) / 3),
    case("math.merge_max", [[normal(7), normal(7), normal(7)]], lambda xs: np.max(xs, 0)),
    case("math.merge_max_index", [[normal(7), normal(7), normal(7)]], lambda xs: np.argmax(xs, 0)),
    case("math.bit_shift", shifts("int32", -2), np.left_shift),
    case("math.bit_shift_right", shifts("int8", -2), np.right_shift),
    case("math.bit_shift_rotl", shifts("int16", -20), rotated),
    case("math.bit_shift_rotr", shifts("int64", -70), lambda x, n: rotated(x, -n)),
    case("bitwise.left_shift", shifts("uint8"), np.left_shift),
    case("bitwise.right_shift", shifts("uint64"), np.right_shift),
    case("bitwise.left_shift_cyclic", shifts("uint32"), rotated),
    case("bitwise.right_shift_cyclic", shifts("uint8"), lambda x, n: rotated(x, -n.astype(int))),
    case(
        "bitwise.bits_hamming_distance",
        whole_pair("int16"),
        lambda x, y: np.unpackbits((x ^ y).view(np.uint8)).sum(dtype=np.int64),
    ),
    case(logic.Not(), [integers(-9, 9, 7)], np.invert),
    case(logic.Bitcast("int32"), [SPECIAL], lambda x: x.view(np.int32), derivatives=0),
    case(logic.WrapIndex(), [integers(-5, 5, 9), 5], np.mod),
    case(arithmetic.Divide(), [normal(5), positive(3, 1)], np.divide),
    case(arithmetic.TruncateMod(), whole_pair(), np.fmod),
    case(arithmetic.TruncateMod(), [normal(9), -positive(9)], np.fmod, id="truncatemod-float"),
    case(
        arithmetic.TruncateDivide(),
        [integers(-9, 9, 19), np.array([[-4], [3]])],
        lambda a, b: np.trunc(a / b).astype(np.int64),
    ),
]
TestCases = checks(CASES)

EDGES = [0, 1e-30, 1e-8, 1e-3, 0.999, 1, 1.001, 19, 21, 89.2, 1e9, 1e30, np.inf, np.nan]


@pytest.mark.parametrize(
    "name", ["sinh", "cosh", "asinh", "acosh", "atanh", "asin", "acos", "atan", "tan"]
)
def test_composed_functions_keep_their_relative_accuracy_at_the_edges(name, backend):
    values = np.float32([*EDGES, *np.negative(EDGES)])
    graph = samediff.SameDiff(backend=backend)
    y = getattr(graph.math, name)(graph.placeholder("x", values.shape))
    with np.errstate(all="ignore"):
        expected = (ANYWHERE | ABOVE_ONE | WITHIN_ONE)[name](np.float64(values)).astype(np.float32)

    np.testing.assert_allclose(y.eval({"x": values}), expected, rtol=1e-6)
