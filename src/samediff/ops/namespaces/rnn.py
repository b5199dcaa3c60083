"""Recurrent layers and their cells."""

from __future__ import annotations

from collections.abc import Sequence

from samediff.graph.contract.calling import Operand
from samediff.ops.namespaces.geometry import per_axis
from samediff.ops.namespaces.namespace import Namespace, T
from samediff.ops.nn import recurrent_cells as cells
from samediff.ops.nn.recurrent import Activation, Gru


class Recurrent(Namespace[T]):
    """Recurrent layers and their cells. A layer is one loop, whatever its number of steps.

    In a `data_format`, T is time, N the batch and S the features. A state that is None is zeros.
    """

    def lstm_layer(
        self,
        x: Operand,
        weights: Operand,
        recurrent_weights: Operand,
        bias: Operand = None,
        *,
        h0: Operand = None,
        c0: Operand = None,
        lengths: Operand = None,
        peepholes: Operand = None,
        data_format: cells.SequenceFormat = "TNS",
        direction: cells.Direction = "forward",
        activations: Sequence[Activation] = ("sigmoid", "tanh", "tanh"),
        alphas: Sequence[float | None] = (),
        betas: Sequence[float | None] = (),
        cell_clip: float | None = None,
        name: str | None = None,
    ) -> tuple[T, ...]:
        """Long short-term memory. Gives every h, the last h and the last c.

        The weights are [in, 4 * units] and [units, 4 * units], in blocks for the input gate, the
        forget gate, the candidate and the output gate; `peepholes` is [3 * units]. `activations`
        are those of the gates, the candidate and the output, with parameters `alphas` and `betas`.
        Past an example's entry in `lengths`, its state stands still and its h is given as zeros.

        "sum", "concat" and "stack" run both directions and join their sequences in that way. The
        weights and states then have a first axis of 2.
        """
        op = cells.LstmLayer(
            data_format, direction, tuple(activations), cell_clip, tuple(alphas), tuple(betas)
        )
        inputs = x, weights, recurrent_weights, bias, lengths, h0, c0, peepholes
        return self._apply_all(op, *inputs, name=name)

    def lstm_cell(
        self,
        x: Operand,
        c: Operand,
        h: Operand,
        weights: Operand,
        bias: Operand = None,
        *,
        peepholes: Sequence[Operand] | None = None,
        forget_bias: float = 0.0,
        cell_clip: float | None = None,
        name: str | None = None,
    ) -> tuple[T, ...]:
        """One LSTM step on [N, in]. Gives i, c, f, o, the candidate z, tanh(c) and h.

        The weights [in + units, 4 * units] take x and h joined, in blocks i, z, f and o. The
        `peepholes` are three vectors, for i, f and o.
        """
        op = cells.LstmBlockCell(peepholes is not None, forget_bias, cell_clip or 0)
        peeks = per_axis("peepholes", peepholes, 3)
        return self._apply_all(op, x, c, h, weights, *peeks, bias, name=name)

    def lstm_block(
        self,
        x: Operand,
        weights: Operand,
        bias: Operand = None,
        *,
        h0: Operand = None,
        c0: Operand = None,
        length: Operand = None,
        peepholes: Sequence[Operand] | None = None,
        forget_bias: float = 0.0,
        cell_clip: float | None = None,
        data_format: cells.SequenceFormat = "TNS",
        name: str | None = None,
    ) -> tuple[T, ...]:
        """The seven results of `lstm_cell` at every step, and zeros from step `length` on."""
        op = cells.LstmBlock(peepholes is not None, forget_bias, cell_clip or 0, data_format)
        peeks = per_axis("peepholes", peepholes, 3)
        return self._apply_all(op, length, x, c0, h0, weights, *peeks, bias, name=name)

    def gru(
        self,
        x: Operand,
        h0: Operand,
        weights: Operand,
        recurrent_weights: Operand,
        bias: Operand = None,
        *,
        lengths: Operand = None,
        reset_after: bool = True,
        name: str | None = None,
    ) -> T:
        """Every h of a gated recurrent unit over [T, N, in].

        The weights are [in, 3 * units] and [units, 3 * units], in blocks for the reset gate, the
        update gate and the candidate. The reset gate scales the candidate's recurrent product or,
        without `reset_after`, the h that goes into it.
        """
        op = Gru(gates="rzh", reset_after=reset_after)
        return self._apply_all(op, x, weights, recurrent_weights, bias, lengths, h0, name=name)[0]

    def gru_cell(
        self,
        x: Operand,
        h: Operand,
        gate_weights: Operand,
        candidate_weights: Operand,
        gate_bias: Operand,
        candidate_bias: Operand,
        *,
        name: str | None = None,
    ) -> tuple[T, ...]:
        """One step on [N, in]. Gives the reset gate, the update gate, the candidate and the new h.

        Weights take x and h joined: [in + units, 2 * units] and [in + units, units].
        """
        parameters = gate_weights, candidate_weights, gate_bias, candidate_bias
        return self._apply_all(cells.GruCell(), x, h, *parameters, name=name)

    def sru(
        self,
        x: Operand,
        c0: Operand,
        weights: Operand,
        bias: Operand,
        mask: Operand = None,
        *,
        name: str | None = None,
    ) -> tuple[T, ...]:
        """Every h and c of a simple recurrent unit over [N, in, T], for weights [3 * in, in].

        The `mask` [N, in] multiplies the input of every step.
        """
        return self._apply_all(cells.Sru(), x, weights, bias, c0, mask, name=name)

    def sru_cell(
        self, x: Operand, c: Operand, weights: Operand, bias: Operand, *, name: str | None = None
    ) -> tuple[T, ...]:
        """One step on [N, in]. Gives h = r * tanh(c) + (1 - r) * x, and c = f * c + (1 - f) * z.

        The weights [in, 3 * in] have blocks for z, f and r, and the bias [2 * in] for f and r.
        """
        return self._apply_all(cells.SruCell(), x, c, weights, bias, name=name)
