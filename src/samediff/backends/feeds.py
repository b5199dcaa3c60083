"""Turns what the user feeds into checked values, and results into what the user keeps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from samediff.backends.allocation import empty, no_memory
from samediff.core.checks import shape_text
from samediff.core.dtypes import FLOAT64, Array, as_array, is_float
from samediff.core.errors import (
    DataTypeError,
    FeedError,
    SameDiffError,
    ShapeError,
    UnknownNameError,
    quoted,
)
from samediff.core.lists import TensorList
from samediff.core.maps import Maps
from samediff.core.sizes import Symbol, as_symbol
from samediff.core.types import ListType, MapType, OptionalType, TensorType, ValueType
from samediff.graph.graph import Graph
from samediff.graph.inference import located
from samediff.graph.variable import SDVariable, VariableType

# Values by placeholder, or by its name.
Feeds: TypeAlias = Mapping[Any, Any]

_LISTS = (list, tuple, np.ndarray)


def keys_for(graph: Graph, inputs: Sequence[SDVariable], keys: Sequence[Any]) -> list[Any]:
    """The fed key that holds each of `inputs`, which may belong to a copy of `graph`."""
    by_name: dict[str, Any] = {}
    for key in keys:
        if key not in graph:
            if isinstance(key, SDVariable):
                graph[key]  # raises, and says why
            if {key, f"{key}:0", str(key).removesuffix(":0")} & graph.pruned_inputs:
                continue
            raise UnknownNameError.among("placeholder", key, (x.name for x in graph.inputs))
        variable = graph[key]
        if variable.variable_type is not VariableType.PLACEHOLDER:
            advice = "Assign to its `value` instead."
            if variable.weight is None:
                advice = "It is computed. Use graph.output or calculate_gradients."
            raise FeedError(f"{variable.name!r} is no placeholder, so it cannot be fed. {advice}")
        if by_name.setdefault(variable.name, key) is not key:
            raise FeedError(
                f"{variable.name!r} is fed twice, as {by_name[variable.name]!r} and {key!r}."
            )
    if missing := [x for x in inputs if x.name not in by_name]:
        needed = ", ".join(f"{x.name!r} ({x.type})" for x in missing)
        raise FeedError(
            f"no value is fed for {needed}. The feeds are {quoted(by_name) or 'empty'}."
        )
    return [by_name[x.name] for x in inputs]


def ranks_fed(graph: Graph, inputs: Sequence[SDVariable], feeds: Feeds) -> dict[SDVariable, int]:
    """The rank of each of `inputs` in `feeds`. Nothing, if those are bad: a run will say why."""
    try:
        keys = keys_for(graph, inputs, list(require_mapping(feeds)))
        return {x: as_array(feeds[key]).ndim for x, key in zip(inputs, keys)}
    except SameDiffError:
        return {}


def require_mapping(feeds: object) -> Feeds:
    if not isinstance(feeds, Mapping):
        raise FeedError(
            f"feeds map names to arrays, as in {{'x': array}}, but found {type(feeds).__name__}."
        )
    return feeds


def checked_values(inputs: Sequence[SDVariable], values: Sequence[Any]) -> list[Any]:
    """The values in their placeholders' types, dense and aligned, with their shapes checked."""
    sizes: dict[Symbol, tuple[int, str]] = {}
    checked = []
    for x, value in zip(inputs, values):
        with located(f"feed {x.name!r}"):
            checked.append(_converted(x.type, value))
            if isinstance(x.type, TensorType) and x.shape is not None:
                _check_shape(x, checked[-1].shape, sizes)
    return checked


def _converted(kind: ValueType, value: Any) -> Any:
    if isinstance(kind, OptionalType):
        return None if value is None or kind.element is None else _converted(kind.element, value)
    if isinstance(kind, ListType):
        elements = (_converted(kind.element, element) for element in value)
        return TensorList.of(kind.dtype, elements, kind.depth)
    if isinstance(kind, MapType):
        return _as_maps(kind, value)
    try:
        array = as_array(value, kind.dtype)
        if array is not value:
            _require_nothing_lost(value, array)
        return np.require(array, requirements=["C", "A", "E"])
    except MemoryError:
        raise no_memory("a dense copy of it") from None


def _as_maps(kind: MapType, value: Any) -> Maps:
    """As in ONNX Runtime, one map may come in a list."""
    if isinstance(value, Maps):
        return value
    maps = np.array(value, object).ravel().tolist() if isinstance(value, _LISTS) else [value]
    if not all(isinstance(one, Mapping) for one in maps) or not (kind.is_list or len(maps) == 1):
        raise FeedError(f"it must be one {kind}, not {value!r:.60}.")
    keys = list(maps[0]) if maps else []
    if any(one.keys() != maps[0].keys() for one in maps):
        raise FeedError("the maps of a list must have the same keys.")
    rows = _converted(TensorType(kind.dtype, None), [one[key] for one in maps for key in keys])
    shape = [len(maps)] * kind.is_list + [len(keys)]
    return Maps(as_array(keys, kind.key_dtype), rows.reshape(shape))


def _require_nothing_lost(value: Any, array: Array) -> None:
    """Beyond what every cast is held to. Unlike an operand, a feed may not overflow."""
    if array.dtype.kind == "c":
        whole = as_array(value, np.dtype(np.complex128))
        _require_nothing_lost(whole.real, array.real)
        _require_nothing_lost(whole.imag, array.imag)
    if not is_float(array.dtype):
        return
    # Floats of a byte or less may have no infinity or NaN to overflow to.
    in_doubt = ~np.isfinite(array) | (array.itemsize == 1)
    if not in_doubt.any():
        return
    given, kept = as_array(value, FLOAT64)[in_doubt], array[in_doubt].astype(FLOAT64)
    limits = ml_dtypes.finfo(array.dtype)  # type: ignore[no-untyped-call]
    most = float(limits.max) * (1 + float(limits.eps) / 2)
    is_rounded = np.isfinite(kept) & (np.abs(given) <= most)
    is_same = (kept == given) | (np.isnan(kept) & np.isnan(given))
    if (lost := given[~(is_rounded | is_same)]).size:
        advice = " If that stands for infinity, feed infinity." if np.isinf(kept).any() else ""
        raise DataTypeError(
            f"{array.dtype.name} is needed, and cannot hold the value {lost[0]}.{advice}"
        )


def _check_shape(
    x: SDVariable, shape: tuple[int, ...], sizes: dict[Symbol, tuple[int, str]]
) -> None:
    declared = x.dims
    if len(shape) != len(declared) or any(
        isinstance(size, int) and size != found for size, found in zip(declared, shape)
    ):
        advice = " Add a batch axis with array[None]." if len(shape) + 1 == len(declared) else ""
        raise ShapeError(
            f"found {shape_text(shape)}, but it must be {shape_text(declared)}.{advice}"
        )
    for size, found in zip(declared, shape):
        if (symbol := as_symbol(size)) is not None:
            earlier, name = sizes.setdefault(symbol, (found, x.name))
            if earlier != found:
                raise ShapeError(
                    f"{shape_text(shape)} makes {size} {found}, but {name!r} makes it {earlier}. "
                    "Feed the same size to both."
                )


def handed_over(value: Any) -> Any:
    """A result as the caller's own: it shares no memory with a feed, a weight or another result."""
    if isinstance(value, TensorList):
        return [handed_over(element) for element in value]
    if isinstance(value, Maps):
        return value.as_dicts()
    if value is None:
        return None
    copy = empty(value.shape, value.dtype)
    copy[...] = value
    return copy
