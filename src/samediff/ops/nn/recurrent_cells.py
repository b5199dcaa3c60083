"""ND4J's recurrent ops: single steps that show their gates, and layers in its layouts."""

from __future__ import annotations

from typing import Literal, TypeAlias

from samediff.core.checks import may_be_equal, shape_text
from samediff.core.errors import ShapeError
from samediff.graph.contract.arguments import i_arg, t_arg
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.variable import SDVariable
from samediff.ops.nn.activations import Sigmoid, clamp
from samediff.ops.nn.recurrent import Activation, Lstm, first_step_last, initial_state, unroll
from samediff.ops.primitives.shapes import inverse_permutation, move_axis
from samediff.ops.primitives.slicing import Stack, concat, split_sizes
from samediff.ops.primitives.transcendental import tanh
from samediff.ops.shape_checks import require_shape
from samediff.ops.widening import FloatLayer

# T is time, N the batch, and S the size of what one example has at one time.
SequenceFormat: TypeAlias = Literal["TNS", "NST", "NTS"]
Direction: TypeAlias = Literal["forward", "backward", "sum", "concat", "stack"]

sigmoid = Sigmoid()


def _time_major(layout: SequenceFormat) -> list[int]:
    return [layout.index(axis) for axis in "TNS"]


def _blocks(x: SDVariable, count: int) -> list[SDVariable]:
    return split_sizes(x, -1, [x.dim(-1) // count] * count)


class GruCell(FloatLayer):
    """One step of a gated recurrent unit: the reset and update gates, the candidate, and the new h.

    Weights take x and h joined: [in + units, 2 * units] for the gates, and [in + units, units].
    """

    op_name = "gruCell"
    output_count = 4

    def decompose(
        self,
        x: SDVariable,
        h: SDVariable,
        gate_weights: SDVariable,
        candidate_weights: SDVariable,
        gate_bias: SDVariable,
        candidate_bias: SDVariable,
    ) -> list[SDVariable]:
        self.require_rank(x.dims, "N, in")
        self.require_rank(h.dims, "N, units")
        joined, units = x.dims[1] + h.dims[1], h.dims[1]
        require_shape("the gate weights", gate_weights, joined, 2 * units)
        require_shape("the candidate weights", candidate_weights, joined, units)
        require_shape("the gate bias", gate_bias, 2 * units)
        require_shape("the candidate bias", candidate_bias, units)
        reset, update = _blocks(sigmoid(concat([x, h], 1) @ gate_weights + gate_bias), 2)
        candidate = tanh(concat([x, reset * h], 1) @ candidate_weights + candidate_bias)
        return [reset, update, candidate, update * h + (1 - update) * candidate]


@op_dataclass
class LstmBlockStep(FloatLayer):
    """An LSTM whose weights [in + units, 4 * units] take x and h joined, in blocks i, z, f, o.

    It gives i, c, f, o, the candidate z, tanh(c) and h. The three peepholes count only with
    `peephole`, and `cell_clip` only if it is positive.
    """

    peephole: bool = i_arg(0, default=False)
    forget_bias: float = t_arg(0, default=0.0)
    cell_clip: float = t_arg(1, default=0.0)

    def split_weights(
        self, x: SDVariable, w: SDVariable, bias: SDVariable | None, peeks: list[SDVariable | None]
    ) -> tuple[SDVariable, SDVariable]:
        """The input's share of the gates, and the recurrent weights."""
        self.require_rank(w.dims, layout := "in + units, 4 * units")
        units = w.dims[1] // 4
        require_shape("the weights", w, x.dims[-1] + units, 4 * units, layout=layout)
        require_shape("the bias", bias, 4 * units, layout="4 * units")
        for peek in peeks if self.peephole else []:
            require_shape("a peephole", peek, units, layout="units")
        from_x, from_h = split_sizes(w, 0, [x.dim(-1), w.dim(1) // 4])
        return x @ from_x if bias is None else x @ from_x + bias, from_h

    def step(
        self, total: SDVariable, c: SDVariable, peeks: list[SDVariable | None]
    ) -> list[SDVariable]:
        def gate(x: SDVariable, peek: SDVariable | None, cell: SDVariable) -> SDVariable:
            return sigmoid(x + peek * cell if self.peephole and peek is not None else x)

        i, z, f, o = _blocks(total, 4)
        i, z, f = gate(i, peeks[0], c), tanh(z), gate(f + self.forget_bias, peeks[1], c)
        c = f * c + i * z
        c = clamp(c, -self.cell_clip, self.cell_clip) if self.cell_clip > 0 else c
        o, squashed = gate(o, peeks[2], c), tanh(c)
        return [i, c, f, o, z, squashed, o * squashed]


class LstmBlockCell(LstmBlockStep):
    """One step, on x of [N, in]."""

    op_name = "lstmBlockCell"
    output_count = 7

    def decompose(
        self,
        x: SDVariable,
        c: SDVariable,
        h: SDVariable,
        w: SDVariable,
        peek_i: SDVariable | None = None,
        peek_f: SDVariable | None = None,
        peek_o: SDVariable | None = None,
        bias: SDVariable | None = None,
    ) -> list[SDVariable]:
        self.require_rank(x.dims, "N, in")
        driven, r = self.split_weights(x, w, bias, peeks := [peek_i, peek_f, peek_o])
        for role, state in ("c", c), ("h", h):
            require_shape(role, state, x.dims[0], r.dims[0], layout="N, units")
        return self.step(driven + h @ r, c, peeks)


@op_dataclass
class LstmBlock(LstmBlockStep):
    """Every step of a sequence. From the scalar `length` on, the results are zeros."""

    op_name = "lstmBlock"
    output_count = 7
    same_type_inputs = (1, 2, 3, 4, 5, 6, 7, 8)

    data_format: SequenceFormat = i_arg(1, default="TNS")

    def decompose(
        self,
        length: SDVariable | None,
        x: SDVariable,
        c0: SDVariable | None,
        h0: SDVariable | None,
        w: SDVariable,
        peek_i: SDVariable | None = None,
        peek_f: SDVariable | None = None,
        peek_o: SDVariable | None = None,
        bias: SDVariable | None = None,
    ) -> list[SDVariable]:
        self.require_rank(x.dims, ", ".join(self.data_format))
        x = x.permute(order := _time_major(self.data_format))
        driving, r = self.split_weights(
            first_step_last(x), w, bias, peeks := [peek_i, peek_f, peek_o]
        )

        def step(driven: SDVariable, c: SDVariable, h: SDVariable) -> list[SDVariable]:
            i, c, f, o, z, squashed, h = self.step(driven + h @ r, c, peeks)
            return [c, h, i, f, o, z, squashed]

        state = [initial_state("c0", c0, x, r), initial_state("h0", h0, x, r)]
        if length is not None:
            self.require_integer(length.dtype)
            length = length.reshape(1)
        (c, h, i, *others), _ = unroll(step, driving, state, 7, lengths=length)
        return [y.permute(inverse_permutation(order)) for y in (i, c, *others, h)]


@op_dataclass
class LstmLayer(FloatLayer):
    """An `Lstm` in any layout, in one direction or both.

    For both, every input but x and the lengths has a first axis of 2, as do the last h and c. The
    two sequences are added, joined along S, or stacked on a new axis before N.
    """

    op_name = "directed_lstm_layer"
    output_count = 3
    same_type_inputs = (0, 1, 2, 3, 5, 6, 7)

    data_format: SequenceFormat = i_arg(0, default="TNS")
    direction: Direction = i_arg(1, default="forward")
    activations: tuple[Activation, ...] = i_arg(2, default=())
    cell_clip: float | None = t_arg(0, default=None)
    alphas: tuple[float | None, ...] = t_arg(1, default=())
    betas: tuple[float | None, ...] = t_arg(2, default=())

    @property
    def one_way(self) -> Lstm:
        return Lstm(
            reverse=self.direction == "backward",
            activations=self.activations,
            cell_clip=self.cell_clip,
            alphas=self.alphas,
            betas=self.betas,
        )

    def validate(self) -> None:
        self.one_way.validate()

    def decompose(
        self,
        x: SDVariable,
        w: SDVariable,
        r: SDVariable,
        bias: SDVariable | None = None,
        lengths: SDVariable | None = None,
        h0: SDVariable | None = None,
        c0: SDVariable | None = None,
        peepholes: SDVariable | None = None,
    ) -> list[SDVariable]:
        self.require_rank(x.dims, ", ".join(self.data_format))
        x = x.permute(order := _time_major(self.data_format))
        back = inverse_permutation(order)
        if self.direction in ("forward", "backward"):
            y, h, c = self.one_way.outputs(x, w, r, bias, lengths, h0, c0, peepholes)
            return [y.permute(back), h, c]

        def run(side: int) -> list[SDVariable]:
            own = [self._side(value, side) for value in (w, r, bias, h0, c0, peepholes)]
            return self.one_way.replace(reverse=bool(side)).outputs(x, *own[:3], lengths, *own[3:])

        ys, hs, cs = zip(run(0), run(1))
        if self.direction == "stack":
            y = Stack(self.data_format.index("N"))(*(y.permute(back) for y in ys))
        else:
            y = (ys[0] + ys[1] if self.direction == "sum" else concat(ys, 2)).permute(back)
        return [y, Stack()(*hs), Stack()(*cs)]

    def _side(self, value: SDVariable | None, side: int) -> SDVariable | None:
        if value is not None and (value.ndim < 2 or not may_be_equal(value.dims[0], 2)):
            raise ShapeError(
                f"direction {self.direction!r} needs weights and states with a first axis of 2, "
                f"not {shape_text(value.dims)}."
            )
        return None if value is None else value[side]


def _sru_gates(products: SDVariable, bias: SDVariable) -> list[SDVariable]:
    """The candidate and the forget and reset gates, none of which depends on the state."""
    (candidate, f, r), (f_bias, r_bias) = _blocks(products, 3), _blocks(bias, 2)
    return [candidate, sigmoid(f + f_bias), sigmoid(r + r_bias)]


class SruCell(FloatLayer):
    """One step of a simple recurrent unit: h and c, for weights [in, 3 * in] and bias [2 * in]."""

    op_name = "sruCell"
    output_count = 2

    def decompose(
        self, x: SDVariable, c: SDVariable, w: SDVariable, bias: SDVariable
    ) -> list[SDVariable]:
        self.require_rank(x.dims, "N, in")
        require_shape("c", c, *x.dims, layout="N, in")
        require_shape("the weights", w, x.dims[1], 3 * x.dims[1], layout="in, 3 * in")
        require_shape("the bias", bias, 2 * x.dims[1], layout="2 * in")
        candidate, f, r = _sru_gates(x @ w, bias)
        c = f * c + (1 - f) * candidate
        return [r * tanh(c) + (1 - r) * x, c]


class Sru(FloatLayer):
    """Every h and c of an `SruCell` over [N, in, T]. As in ND4J, these weights are [3 * in, in].

    The mask [N, in] multiplies the input of every step.
    """

    op_name = "sru"
    setting_inputs = (4,)
    output_count = 2

    def decompose(
        self,
        x: SDVariable,
        w: SDVariable,
        bias: SDVariable,
        c0: SDVariable,
        mask: SDVariable | None = None,
    ) -> list[SDVariable]:
        self.require_rank(x.dims, "N, in, T")
        require_shape("the weights", w, 3 * x.dims[1], x.dims[1], layout="3 * in, in")
        require_shape("the bias", bias, 2 * x.dims[1], layout="2 * in")
        for role, value in ("c0", c0), ("the mask", mask):
            require_shape(role, value, *x.dims[:2], layout="N, in")
        x = move_axis(x, 2, 0) if mask is None else move_axis(x, 2, 0) * mask
        candidate, f, r = _sru_gates(x @ w.T, bias)

        def step(driven: SDVariable, c: SDVariable) -> list[SDVariable]:
            return [driven[0] * c + driven[1]]

        (c,), _ = unroll(step, first_step_last(Stack(1)(f, (1 - f) * candidate)), [c0])
        return [move_axis(y, 0, 2) for y in (r * tanh(c) + (1 - r) * x, c)]
