"""The data types in which an ONNX op can be relied on to run."""

import functools

import numpy as np
import onnx

from samediff.core.dtypes import FLOAT32, FLOAT64, INT64, STRING, DataType, dtype_name, is_float
from samediff.formats.onnx.datatypes import dtype_to_onnx

_INTEGERS = "int8 int16 int32 int64 uint8 uint16 uint32 uint64"

# ONNX Runtime's CPU kernels, where they are fewer than the schema allows (as of version 1.32).
# It runs float16 wherever it runs float32, by adding casts of its own.
_KERNELS = {
    "float16 float32": """
        Acos Acosh Asin Asinh Atan Atanh AveragePool Celu Col2Im Conv ConvTranspose Cosh Det Elu Erf
        GRU Gelu GlobalAveragePool GlobalLpPool GlobalMaxPool GridSample HardSigmoid HardSwish
        Hardmax InstanceNormalization LRN LSTM LeakyRelu LpPool MaxUnpool Mean Mish PRelu RNN Selu
        Sinh Softplus Softsign Tan ThresholdedRelu""",
    "float16 float32 float64": """
        BatchNormalization Ceil Cos DFT Exp Floor Gemm IsInf IsNaN LayerNormalization Log LogSoftmax
        RandomNormalLike RandomUniformLike Reciprocal Round Sigmoid Sin Softmax Sqrt Tanh""",
    "float16 float32 float64 int32 int64": """
        CumSum Einsum Pow ReduceMean ReduceProd ReduceSum Trilu""",
    "float16 float32 float64 int8 uint8": "MaxPool",
    "float16 float32 float64 int8 int32": "Relu",
    "float16 float32 float64 int8 int16 int32 int64": "Neg",
    "float16 float32 float64 int8 int16 int32 int64 uint8": "TopK",
    "float16 float32 float64 int8 int32 int64 uint8": "ArgMax ArgMin ReduceMax ReduceMin",
    "float16 float32 float64 int32 int64 uint32 uint64": "MatMul CumProd",
    "float16 float32 float64 int8 int32 int64 uint8 uint32 uint64": "Clip Max Min",
    "float16 float32 float64 int8 int32 int64 uint8 uint32 uint64 bool": "Pad",
    "float16 float32 float64 int32 int64 uint8 string": "Where",
    "float16 float32 int8 int32 uint8": "Resize",
    "float16 float32 float64 int8 int64 string": "Unique",
    "uint8 uint16 uint32 uint64": "BitShift",
    f"float16 float32 float64 {_INTEGERS}": "Abs Add Div Less LessOrEqual Mod Mul Sub",
    f"float32 float64 {_INTEGERS} bool": "ScatterElements",
    f"float16 float32 float64 {_INTEGERS} bool string": "Equal Expand Tile",
    f"float16 bfloat16 float32 float64 {_INTEGERS} bool string": """
        Concat Gather GatherElements Reshape Slice Squeeze Transpose Unsqueeze""",
}
_RUNS_IN = {op: set(types.split()) for types, ops in _KERNELS.items() for op in ops.split()}
_RUNS_IN["ScatterElements"].add("string")

# These would misread the upper half of uint64 as negative. The rest only move or wrap the bits.
_ORDERING = {"ArgMax", "ArgMin", "Pow", "ReduceMax", "ReduceMin", "ReduceMean", "TopK"}


def has_kernel(op_type: str, dtype: DataType) -> bool:
    return op_type not in _RUNS_IN or dtype_name(dtype) in _RUNS_IN[op_type]


@functools.cache
def running_type(op_type: str, opset: int, position: int, dtype: DataType) -> DataType | None:
    """`dtype`, or else the narrowest type that holds its values, in which this input may come."""
    for candidate in (dtype, *_wider_types(op_type, dtype)):
        if has_kernel(op_type, candidate) and is_allowed(op_type, opset, position, candidate):
            return candidate
    return None


def is_allowed(op_type: str, opset: int, position: int, dtype: DataType) -> bool:
    """Whether ONNX defines the op for a tensor of this type as this input."""
    inputs = onnx.defs.get_schema(op_type, opset).inputs
    return not inputs or _in_schemas(dtype) in inputs[min(position, len(inputs) - 1)].types


@functools.cache
def can_cast_to(dtype: DataType, opset: int) -> bool:
    return _in_schemas(dtype) in onnx.defs.get_schema("Cast", opset).outputs[0].types


def _in_schemas(dtype: DataType) -> str:
    return f"tensor({onnx.TensorProto.DataType.Name(dtype_to_onnx(dtype)).lower()})"


def _wider_types(op_type: str, dtype: DataType) -> list[DataType]:
    if dtype == STRING or dtype.kind == "c":
        return []
    if is_float(dtype):
        return [FLOAT32, FLOAT64] if dtype.itemsize < 4 else [FLOAT64]
    if dtype.itemsize == 8:
        return [] if op_type in _ORDERING else [INT64]
    return [INT64] if dtype == np.uint32 else [np.dtype(np.int32), INT64]
