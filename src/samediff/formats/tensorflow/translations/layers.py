"""Biases, normalisations, losses and recurrent cells."""

from __future__ import annotations

from samediff.core.dtypes import FLOAT32, DataType
from samediff.formats.tensorflow.table import translation
from samediff.formats.tensorflow.translations.operands import is_channels_last
from samediff.graph.variable import SDVariable
from samediff.ops.dims import as_number, dim_product, larger
from samediff.ops.nn.activations import LogSoftmax, Softmax
from samediff.ops.nn.dense import BiasAdd
from samediff.ops.nn.losses import SparseSoftmaxCrossEntropy
from samediff.ops.nn.normalization import BatchNorm, moments
from samediff.ops.nn.recurrent_cells import GruCell, LstmBlock, LstmBlockCell
from samediff.ops.primitives.slicing import concat
from samediff.ops.tensors.creation import OneHot
from samediff.ops.tensors.splitting import Split

_BATCH_NORM_OUTPUTS = (
    "y batch_mean:gain batch_variance:gain reserve_space_1:gain reserve_space_2:gain"
)
_LSTM_OUTPUTS = "i:x cs:x f:x o:x ci:x co:x h:x"


@translation("BiasAdd", "BiasAddV1")
def bias_add(x: SDVariable, bias: SDVariable, *, data_format: str = "NHWC") -> SDVariable:
    return BiasAdd(nchw=not is_channels_last(data_format))(x, bias)


@translation("FusedBatchNorm", "FusedBatchNormV2", outputs=_BATCH_NORM_OUTPUTS)
@translation("FusedBatchNormV3", outputs=f"{_BATCH_NORM_OUTPUTS} reserve_space_3:gain")
def batch_norm(
    x: SDVariable,
    gain: SDVariable,
    bias: SDVariable,
    mean: SDVariable,
    variance: SDVariable,
    *,
    epsilon: float = 1e-4,
    exponential_avg_factor: float = 1.0,
    data_format: str = "NHWC",
    is_training: bool = True,
    U: DataType = FLOAT32,
) -> list[SDVariable]:
    """In training, the running variance that it gives is unbiased, unlike the one that it uses."""
    axis = -1 if is_channels_last(data_format) else 1
    running, used = [mean, variance], [mean, variance]
    if is_training:
        others = [i for i in range(x.ndim) if i != axis % x.ndim]
        used = [v.reshape(x.dim(axis)) for v in moments(x.cast_to(gain.dtype), others)]
        count = dim_product(x.dim(i) for i in others)
        correction = as_number(count, gain) / as_number(larger(count - 1, 1), gain)
        running = [used[0], used[1] * correction]
        if (rate := exponential_avg_factor) != 1:
            running = [(1 - rate) * old + rate * new for old, new in zip([mean, variance], running)]
    y = BatchNorm(axes=(axis,), epsilon=epsilon)(x, *used, gain, bias)
    return [y, *running, *used, x.graph.literal(0, gain.dtype)]


@translation("BatchNormWithGlobalNormalization")
def batch_norm_of_old(
    x: SDVariable,
    mean: SDVariable,
    variance: SDVariable,
    bias: SDVariable,
    gain: SDVariable,
    *,
    variance_epsilon: float,
    scale_after_normalization: bool,
) -> SDVariable:
    op = BatchNorm(axes=(-1,), epsilon=variance_epsilon)
    return op(x, mean, variance, gain if scale_after_normalization else None, bias)


@translation("SoftmaxCrossEntropyWithLogits", outputs="loss backprop")
def cross_entropy(logits: SDVariable, labels: SDVariable) -> list[SDVariable]:
    return [-(labels * LogSoftmax()(logits)).sum(-1), Softmax()(logits) - labels]


@translation("SparseSoftmaxCrossEntropyWithLogits", outputs="loss backprop")
def sparse_cross_entropy(logits: SDVariable, labels: SDVariable) -> list[SDVariable]:
    one, zero = (logits.graph.literal(value, logits.dtype) for value in (1, 0))
    hot = OneHot()(labels, logits.dim(-1), one, zero)
    return [SparseSoftmaxCrossEntropy()(labels, logits), Softmax()(logits) - hot]


# Recurrent cells


@translation("GRUBlockCell", outputs="r u c h")
def gru_cell(*inputs: SDVariable) -> list[SDVariable]:
    return GruCell().outputs(*inputs)


@translation("LSTMBlockCell", outputs=_LSTM_OUTPUTS)
def lstm_cell(
    x: SDVariable,
    *others: SDVariable,
    forget_bias: float = 1.0,
    cell_clip: float = 3.0,
    use_peephole: bool = False,
) -> list[SDVariable]:
    return LstmBlockCell(use_peephole, forget_bias, cell_clip).outputs(x, *others)


@translation("BlockLSTM", outputs=_LSTM_OUTPUTS)
def lstm(
    length: SDVariable,
    x: SDVariable,
    *others: SDVariable,
    forget_bias: float = 1.0,
    cell_clip: float = 3.0,
    use_peephole: bool = False,
) -> list[SDVariable]:
    return LstmBlock(use_peephole, forget_bias, cell_clip).outputs(length, x, *others)


@translation("BlockLSTMV2", outputs=_LSTM_OUTPUTS)
def lstm_v2(
    length: SDVariable,
    x: SDVariable,
    c: SDVariable,
    h: SDVariable,
    w: SDVariable,
    peek_i: SDVariable,
    peek_f: SDVariable,
    peek_o: SDVariable,
    bias: SDVariable,
    *,
    cell_clip: float = 0.0,
    use_peephole: bool = False,
) -> list[SDVariable]:
    """Its weights hold the forget gate before the candidate."""

    def reordered(blocks: SDVariable) -> SDVariable:
        i, f, z, o = Split(4, -1).outputs(blocks)
        return concat([i, z, f, o], -1)

    op = LstmBlock(use_peephole, 0.0, cell_clip)
    return op.outputs(length, x, c, h, reordered(w), peek_i, peek_f, peek_o, reordered(bias))
