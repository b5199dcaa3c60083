"""The `setting_inputs` of the ONNX ops that stay whole, whether translated or expanded."""

from samediff.formats.onnx.table import MICROSOFT

_POSITIONS = {
    ("", "BatchNormalization"): (3, 4),
    ("", "GridSample"): (1,),
    ("", "MaxRoiPool"): (1,),
    ("", "NegativeLogLikelihoodLoss"): (2,),
    ("", "OneHot"): (1, 2),
    ("", "RoiAlign"): (1,),
    ("", "RotaryEmbedding"): (1, 2),
    ("", "SoftmaxCrossEntropyLoss"): (2,),
    ("", "STFT"): (2,),
    **{(domain, "QuantizeLinear"): (1, 2) for domain in ("", MICROSOFT)},
    **{(domain, "DequantizeLinear"): (1, 2) for domain in ("", MICROSOFT)},
    (MICROSOFT, "DynamicQuantizeMatMul"): (2, 3),
    (MICROSOFT, "GatherBlockQuantized"): (2, 3),
    (MICROSOFT, "GroupQueryAttention"): (7, 8),
    (MICROSOFT, "MatMulIntegerToFloat"): (2, 3),
    (MICROSOFT, "MatMulNBits"): (2, 3),
    (MICROSOFT, "QGemm"): (1, 4, 7),
    (MICROSOFT, "RotaryEmbedding"): (2, 3),
    ("", "QLinearConv"): (1, 4, 6),
    ("", "QLinearMatMul"): (1, 4, 6),
}


def settings_of(domain: str, op_type: str) -> tuple[int, ...]:
    return _POSITIONS.get((domain, op_type), ())
