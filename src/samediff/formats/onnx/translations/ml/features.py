"""The ops of ai.onnx.ml that prepare features: scalers, encoders and maps."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from samediff.core.checks import may_be_equal, shape_text
from samediff.core.dtypes import FLOAT32, FLOAT64, INT64, STRING, Array, DataType, is_float
from samediff.core.errors import ArgumentError, ShapeError
from samediff.formats.onnx.table import ML, translation
from samediff.formats.onnx.translations.casts import converted
from samediff.formats.onnx.translations.sources import literal_op
from samediff.formats.operands import Floats, Ints, Strings, chosen, require_among
from samediff.graph.variable import SDVariable
from samediff.ops.control.assertions import After, Assert
from samediff.ops.dims import dim_product
from samediff.ops.ml.labels import UnzipMap, ZipMap
from samediff.ops.ml.lookups import looked_up, positions_in
from samediff.ops.ml.scores import as_rows
from samediff.ops.primitives.gather_scatter import Gather, Scatter
from samediff.ops.primitives.logic import where
from samediff.ops.primitives.padding import fill_value, pad_axis
from samediff.ops.primitives.slicing import concat, narrow
from samediff.ops.primitives.sources import Literal, StringLiteral
from samediff.ops.tensors.creation import iota

Tensor = Literal | StringLiteral | None


def one_of(what: str, *spellings: tuple[Sequence[Any], DataType], tensor: Tensor = None) -> Array:
    """The vector that one of several attributes gives, each in a data type of its own."""
    given = [np.array(values, dtype) for values, dtype in spellings if values]
    given += [] if tensor is None else [tensor.reference()[0].ravel()]
    if len(given) != 1:
        raise ArgumentError(f"it needs one list of {what}, but has {len(given)}.")
    return given[0]


def _per_feature(name: str, values: Sequence[float], x: SDVariable) -> Array:
    if len(values) != 1 and not (x.ndim and may_be_equal(x.dims[-1], len(values))):
        raise ShapeError(
            f"{name} needs one value, or one for each feature of {shape_text(x.dims)}, "
            f"but has {len(values)}."
        )
    return np.array(values, x.dtype).reshape(() if len(values) == 1 else -1)


@translation("Scaler", domain=ML)
def scaler(x: SDVariable, *, offset: Floats = (0.0,), scale: Floats = (1.0,)) -> SDVariable:
    x = x.cast_to(FLOAT64 if x.dtype == FLOAT64 else FLOAT32)
    scaled = (x - _per_feature("offset", offset, x)) * _per_feature("scale", scale, x)
    return scaled.cast_to(FLOAT32)


@translation("Normalizer", domain=ML)
def normalizer(x: SDVariable, *, norm: str = "MAX") -> SDVariable:
    rows = as_rows(x, FLOAT32)
    size = chosen("norm", norm, {"MAX": rows.max, "L1": rows.norm1, "L2": rows.norm2})(1, True)
    return (rows / where(size.eq(0), 1, size)).reshape(x.sizes)


@translation("Binarizer", domain=ML)
def binarizer(x: SDVariable, *, threshold: float = 0.0) -> SDVariable:
    return ((x if is_float(x.dtype) else x.cast_to(FLOAT64)) > threshold).cast_to(x.dtype)


@translation("Imputer", domain=ML)
def imputer(
    x: SDVariable,
    *,
    imputed_value_floats: Floats = (),
    imputed_value_int64s: Ints = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> SDVariable:
    if not is_float(x.dtype):
        values = _per_feature("imputed_value_int64s", imputed_value_int64s, x)
        return where(x.eq(replaced_value_int64), values, x)
    is_missing = x.neq(x) if math.isnan(replaced_value_float) else x.eq(replaced_value_float)
    return where(is_missing, _per_feature("imputed_value_floats", imputed_value_floats, x), x)


@translation("ArrayFeatureExtractor", domain=ML)
def array_feature_extractor(x: SDVariable, indices: SDVariable) -> SDVariable:
    return Gather(-1)(x.expand_dims(0) if x.ndim == 1 else x, indices.reshape(-1))


@translation("FeatureVectorizer", domain=ML)
def feature_vectorizer(*inputs: SDVariable, inputdimensions: Ints) -> SDVariable:
    """Each input is cut to its number of features, or filled with zeros."""
    if not 0 < len(inputs) == len(inputdimensions):
        raise ArgumentError(f"{len(inputs)} inputs need as many sizes, not {inputdimensions}.")
    flat = (x.reshape([x.dim(0), dim_product(x.sizes[1:])]) if x.ndim > 2 else x for x in inputs)
    pairs = zip((as_rows(x, FLOAT32) for x in flat), inputdimensions)
    return concat([pad_axis(rows, 1, 0, width - rows.dim(1)) for rows, width in pairs], 1)


# Categories


@translation("OneHotEncoder", domain=ML)
def one_hot_encoder(
    x: SDVariable, *, cats_int64s: Ints = (), cats_strings: Strings = (), zeros: int = 1
) -> SDVariable:
    categories = one_of("categories", (cats_int64s, INT64), (cats_strings, STRING))
    positions = positions_in(categories, x if x.dtype == STRING else x.cast_to(INT64))
    if is_float(x.dtype):
        positions = where(x.neq(x), -1, positions)
    if not zeros:
        message = "a value is none of the categories that the encoder knows, among"
        positions = After()(positions, Assert(message)(positions >= 0, x))
    return positions.expand_dims(-1).eq(iota(len(categories), x)).cast_to(FLOAT32)


@translation("CategoryMapper", domain=ML)
def category_mapper(
    x: SDVariable,
    *,
    cats_int64s: Ints = (),
    cats_strings: Strings = (),
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> SDVariable:
    numbers, names = np.array(cats_int64s, INT64), np.array(cats_strings, STRING)
    _require_paired(numbers, names)
    if x.dtype == STRING:
        return looked_up(x, names, numbers, default_int64)
    return looked_up(x, numbers, names, default_string)


@translation("LabelEncoder", domain=ML)
def class_encoder(
    x: SDVariable,
    *,
    classes_strings: Strings = (),
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> SDVariable:
    return category_mapper(
        x,
        cats_int64s=tuple(range(len(classes_strings))),
        cats_strings=classes_strings,
        default_int64=default_int64,
        default_string=default_string,
    )


@translation("LabelEncoder", domain=ML, since=2)
def label_encoder(
    x: SDVariable,
    *,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = "_Unused",
    default_tensor: Tensor = None,
    keys_floats: Floats = (),
    keys_int64s: Ints = (),
    keys_strings: Strings = (),
    keys_tensor: Tensor = None,
    values_floats: Floats = (),
    values_int64s: Ints = (),
    values_strings: Strings = (),
    values_tensor: Tensor = None,
) -> SDVariable:
    """Of equal keys the first counts, as in ONNX Runtime."""
    dtypes = FLOAT32, INT64, STRING
    keys = one_of(
        "keys", *zip((keys_floats, keys_int64s, keys_strings), dtypes), tensor=keys_tensor
    )
    spellings = zip((values_floats, values_int64s, values_strings), dtypes)
    values = one_of("values", *spellings, tensor=values_tensor)
    _require_paired(keys, values)
    default = {"f": default_float, "O": default_string}.get(values.dtype.kind, default_int64)
    if default_tensor is not None:
        if (defaults := one_of("defaults", tensor=default_tensor)).shape != (1,):
            raise ArgumentError(f"default_tensor must hold one value, not {len(defaults)}.")
        default = defaults[0]
    return looked_up(x, keys[::-1], values[::-1], default)


def _require_paired(keys: Array, values: Array) -> None:
    if len(keys) != len(values):
        raise ArgumentError(f"{len(keys)} keys need as many values, not {len(values)}.")


# Maps


@translation("ZipMap", domain=ML)
def zip_map(
    x: SDVariable, *, classlabels_int64s: Ints = (), classlabels_strings: Strings = ()
) -> SDVariable:
    """Keys are in ascending order, as in ONNX Runtime."""
    labels = one_of("labels", (classlabels_int64s, INT64), (classlabels_strings, STRING))
    rows, order = as_rows(x, FLOAT32), labels.argsort(kind="stable")
    if not may_be_equal(rows.dims[1], len(labels)):
        raise ShapeError(f"{shape_text(x.dims)} needs a column for each of {len(labels)} labels.")
    is_sorted = (order == np.arange(len(order))).all()
    return ZipMap(literal_op(labels[order]))(rows if is_sorted else Gather(1)(rows, order))


@translation("DictVectorizer", domain=ML)
def dict_vectorizer(
    x: SDVariable, *, int64_vocabulary: Ints = (), string_vocabulary: Strings = ()
) -> SDVariable:
    vocabulary = one_of("keys", (int64_vocabulary, INT64), (string_vocabulary, STRING))
    keys, values = UnzipMap().outputs(x)
    return _row_of(values, positions_in(vocabulary, keys), len(vocabulary))


@translation("CastMap", domain=ML)
def cast_map(
    x: SDVariable, *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1
) -> SDVariable:
    dtype = chosen(
        "cast_to", cast_to, {"TO_FLOAT": FLOAT32, "TO_INT64": INT64, "TO_STRING": STRING}
    )
    require_among("map_form", map_form, ("DENSE", "SPARSE"))
    keys, values = UnzipMap().outputs(x)
    values = converted(values, dtype)
    if map_form == "DENSE":
        return values.expand_dims(0)
    return _row_of(values, where((keys >= 0) & (keys < max_map), keys, -1), max_map)


def _row_of(values: SDVariable, positions: SDVariable, width: int) -> SDVariable:
    """[1, width], with zeros or empty strings elsewhere. A value at position -1 is left out."""
    blank = values.graph.literal(fill_value(0, values.dtype)).broadcast_to([width + 1])
    return narrow(Scatter()(blank, positions, values), 0, 0, width).expand_dims(0)
