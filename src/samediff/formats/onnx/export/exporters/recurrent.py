"""The usual recurrent layers. Their variants are written as loops."""

from __future__ import annotations

from collections.abc import Sequence

from samediff.core.types import TensorType
from samediff.formats.onnx.export.native import Exported, Onnx, exporter
from samediff.graph.variable import SDVariable
from samediff.ops.nn.recurrent import Gru, Lstm, RecurrentLayer, SimpleRnn
from samediff.ops.primitives.shapes import zeros_like
from samediff.ops.primitives.slicing import concat


@exporter(SimpleRnn)
def simple_rnn(
    op: SimpleRnn,
    x: SDVariable,
    w: SDVariable,
    r: SDVariable,
    bias: SDVariable | None = None,
    lengths: SDVariable | None = None,
    h0: SDVariable | None = None,
) -> Exported:
    return None if lengths is not None else _layer("RNN", "h", op, x, w, r, [bias, None], [h0])


@exporter(Gru)
def gru(
    op: Gru,
    x: SDVariable,
    w: SDVariable,
    r: SDVariable,
    bias: SDVariable | None = None,
    lengths: SDVariable | None = None,
    h0: SDVariable | None = None,
    recurrent_bias: SDVariable | None = None,
) -> Exported:
    if lengths is not None:
        return None
    biases = [bias, recurrent_bias]
    return _layer("GRU", "zrh", op, x, w, r, biases, [h0], linear_before_reset=op.reset_after)


@exporter(Lstm)
def lstm(
    op: Lstm,
    x: SDVariable,
    w: SDVariable,
    r: SDVariable,
    bias: SDVariable | None = None,
    lengths: SDVariable | None = None,
    h0: SDVariable | None = None,
    c0: SDVariable | None = None,
    peepholes: SDVariable | None = None,
) -> Exported:
    is_plain = not (op.cell_clip or op.couple_gates or op.rounds_state)
    if lengths is not None or peepholes is not None or not is_plain:
        return None
    return _layer("LSTM", "iofc", op, x, w, r, [bias, None], [h0, c0])


def _layer(
    op_type: str,
    gates: str,
    op: RecurrentLayer,
    x: SDVariable,
    w: SDVariable,
    r: SDVariable,
    biases: Sequence[SDVariable | None],
    state: Sequence[SDVariable | None],
    **attributes: int,
) -> Exported:
    has_usual_activations = op.activations in ((), op.default_activations)
    if not has_usual_activations or op.clip or x.dtype.itemsize > 4 or 0 in x.dims:
        return None

    def in_order(values: SDVariable) -> SDVariable:
        if (op.gates or op.gate_names) == gates:
            return values
        blocks = dict(zip(op.gate_names, op.by_gate(values, r)))
        return concat([blocks[gate] for gate in gates], -1)

    bias = None
    if given := [values for values in biases if values is not None]:
        bias = concat([zeros_like(given[0]) if b is None else in_order(b) for b in biases])
    operands = [in_order(w).T, in_order(r).T, bias, None, *state]
    steps, batch, units = *x.dims[:2], r.fixed_dim(0)
    shapes = [(steps, 1, batch, units), *[(1, batch, units)] * len(state)]
    y, *last = Onnx(
        op_type,
        x,
        *(None if values is None else values.expand_dims(0) for values in operands),
        hidden_size=units,
        direction="reverse" if op.reverse else None,
        **attributes,
    ).giving(x.graph, [TensorType(x.dtype, shape) for shape in shapes])
    return [y.squeeze(1), *(value.squeeze(0) for value in last)]
