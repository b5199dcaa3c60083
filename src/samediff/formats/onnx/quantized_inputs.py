"""Which inputs of ONNX's ops are codes, and which their scales and zero points."""

from collections.abc import Mapping
from typing import Any

from samediff.ops.nn.quantization import QuantizedInput as Codes

_FIRST = Codes(0, 1, 2)
_SECOND = Codes(3, 4, 5, axis=-1)


def quantized_inputs_of(op_type: str, attributes: Mapping[str, Any]) -> tuple[Codes, ...]:
    block_size = attributes.get("block_size", 0)
    match op_type:
        case "QuantizeLinear" | "DequantizeLinear":
            return (Codes(0, 1, 2, attributes.get("axis", 1), block_size),)
        case "QLinearConv":
            return _FIRST, _SECOND._replace(axis=0, bias=(8, 1))
        case "QGemm":
            return _FIRST, _SECOND._replace(axis=0 if attributes.get("transB") else 1, bias=(6, 1))
        case "QLinearMatMul" | "QLinearAdd" | "QLinearMul":
            return _FIRST._replace(axis=-2), _SECOND
        case "QLinearLeakyRelu" | "QLinearSigmoid" | "QLinearSoftmax":
            return (_FIRST,)
        case "QLinearAveragePool" | "QLinearGlobalAveragePool":
            return (_FIRST,)
        case "QLinearWhere":
            return Codes(1, 2, 3), Codes(4, 5, 6)
        case "QLinearConcat":  # it may have any number, and nobody joins more
            return tuple(Codes(i, i + 1, i + 2) for i in range(2, 98, 3))
        case "MatMulInteger":
            return Codes(0, None, 2, axis=-2), Codes(1, None, 3, axis=-1)
        case "ConvInteger":
            return (Codes(1, None, 3, axis=0),)
        case "MatMulIntegerToFloat":
            return Codes(0, 2, 4, axis=-2), Codes(1, 3, 5, axis=-1)
        case "DynamicQuantizeMatMul":
            return (Codes(1, 2, 3, axis=-1),)
        case "QAttention":
            return Codes(0, 3, 6), Codes(1, 4, 7, axis=-1)
        case "DynamicQuantizeLSTM":
            return Codes(1, 8, 9, axis=0), Codes(2, 10, 11, axis=0)
        case "QEmbedLayerNormalization":
            return tuple(Codes(i, i + 6, i + 11) for i in range(2, 7))
        case "MatMulNBits":
            layout = (attributes.get("bits", 4), attributes.get("N", 0), attributes.get("K", 0))
            return (Codes(1, 2, 3, 1, block_size, packed=layout),)
        case "GatherBlockQuantized":
            return (Codes(0, 2, 3, attributes.get("quantize_axis", 1), block_size or 128),)
    return ()
