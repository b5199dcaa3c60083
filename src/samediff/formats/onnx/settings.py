"""The `setting_inputs` of the ONNX ops that stay whole, whether translated or expanded.

The scales of their quantised inputs are in `quantized_inputs.py`.
"""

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
    (MICROSOFT, "GroupQueryAttention"): (7, 8),
    (MICROSOFT, "QGemm"): (7, 8),
    (MICROSOFT, "QLinearSigmoid"): (3, 4),
    (MICROSOFT, "QLinearSoftmax"): (3, 4),
    (MICROSOFT, "RotaryEmbedding"): (2, 3),
    ("", "QLinearConv"): (6, 7),
    ("", "QLinearMatMul"): (6, 7),
}


def settings_of(domain: str, op_type: str) -> tuple[int, ...]:
    return _POSITIONS.get((domain, op_type), ())
