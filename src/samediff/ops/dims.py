"""Arithmetic on sizes while a graph is built, in plain Python wherever they are fixed."""

from collections.abc import Iterable

from samediff.core.dtypes import INT64, dtype_name, is_integer
from samediff.core.errors import DataTypeError, ShapeError
from samediff.core.limits import MOST_KNOWN_ELEMENTS
from samediff.graph.variable import Dim, SDVariable
from samediff.ops.primitives.arithmetic import maximum, minimum
from samediff.ops.primitives.logic import where


def as_dim(value: Dim) -> Dim:
    """An integer or a one-element integer variable, as an integer or else a scalar int64."""
    if not isinstance(value, SDVariable):
        return int(value)
    if (constant := value.tensor_type.constant) is not None and constant.size == 1:
        return int(constant.item())
    return (value if value.shape == () else value.reshape(())).cast_to(INT64)


def as_dims(vector: SDVariable, most: int = MOST_KNOWN_ELEMENTS) -> list[Dim]:
    """The elements of an integer vector of fixed length, which is `most` or less."""
    if not is_integer(vector.dtype):
        raise DataTypeError(f"sizes must be integers, not {dtype_name(vector.dtype)}.")
    flat = vector if vector.ndim == 1 else vector.reshape(-1)
    if (count := flat.fixed_dim(0)) > most:
        raise ShapeError(f"it would take {count:,} sizes, and the limit is {most:,}.")
    known = flat.tensor_type.elements.tolist() if flat.tensor_type.is_small else [None] * count
    return [size if isinstance(size, int) else as_dim(flat[i]) for i, size in enumerate(known)]


def larger(a: Dim, b: Dim) -> Dim:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else maximum(a, b)


def smaller(a: Dim, b: Dim) -> Dim:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else minimum(a, b)


def choose(condition: bool | SDVariable, a: Dim, b: Dim) -> Dim:
    if isinstance(condition, SDVariable):
        return where(condition, a, b)
    return a if condition else b


def dim_product(dims: Iterable[Dim]) -> Dim:
    fixed = 1
    varying: SDVariable | None = None
    for dim in dims:
        if isinstance(dim, int):
            fixed *= dim
        else:
            varying = dim if varying is None else varying * dim
    return fixed if varying is None else varying if fixed == 1 else varying * fixed


def as_scalar(dim: Dim, beside: SDVariable) -> SDVariable:
    """A size as a variable in the graph of `beside`."""
    return dim if isinstance(dim, SDVariable) else beside.graph.literal(dim)


def as_number(dim: Dim, like: SDVariable) -> SDVariable:
    """A size as a scalar of the type of `like`, to divide by or compare with."""
    return as_scalar(dim, like).cast_to(like.dtype)
