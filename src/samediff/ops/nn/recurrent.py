"""Recurrent layers over [T, N, features] sequences, one direction each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import ClassVar, Literal, TypeAlias

from samediff.core.dtypes import INT64
from samediff.graph.contract.arguments import b_arg, i_arg, t_arg
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.variable import SDVariable
from samediff.ops.control.lists import Pop, Push, StackList, UnstackList, empty_list_for
from samediff.ops.control.loop import build_while
from samediff.ops.nn import activations as functions
from samediff.ops.nn.activations import clamp
from samediff.ops.nn.quantization import rounded_to_8_bits
from samediff.ops.primitives.logic import where
from samediff.ops.primitives.reductions import positions_along
from samediff.ops.primitives.slicing import Reverse, narrow, split_sizes
from samediff.ops.primitives.transcendental import tanh
from samediff.ops.shape_checks import require_shape
from samediff.ops.widening import FloatLayer

# In the order in which ND4J numbers them.
Activation: TypeAlias = Literal[
    "tanh", "relu", "sigmoid", "affine", "leaky_relu", "thresholded_relu",
    "scaled_tanh", "hard_sigmoid", "elu", "softsign", "softplus",
]  # fmt: skip
_DEFAULT_PARAMETERS = {"leaky_relu": (0.01, 0), "hard_sigmoid": (0.2, 0.5), "scaled_tanh": (1, 1)}
_ACTIVATIONS: dict[Activation, Callable[[SDVariable, float, float], SDVariable]] = {
    "tanh": lambda x, a, b: tanh(x),
    "relu": lambda x, a, b: functions.Relu()(x),
    "sigmoid": lambda x, a, b: functions.Sigmoid()(x),
    "affine": lambda x, a, b: a * x + b,
    "leaky_relu": lambda x, a, b: functions.LeakyRelu(a)(x),
    "thresholded_relu": lambda x, a, b: functions.ThresholdedRelu(a)(x),
    "scaled_tanh": lambda x, a, b: a * tanh(b * x),
    "hard_sigmoid": lambda x, a, b: functions.HardSigmoid(a, b)(x),
    "elu": lambda x, a, b: functions.Elu(a)(x),
    "softsign": lambda x, a, b: functions.Softsign()(x),
    "softplus": lambda x, a, b: functions.Softplus()(x),
}


def first_step_last(sequence: SDVariable, reverse: bool = False) -> SDVariable:
    """The order in which `unroll` wants it. That is cheaper to have before a product than after."""
    return sequence if reverse else Reverse((0,))(sequence)


def unroll(
    step: Callable[..., Sequence[SDVariable]],
    sequence: SDVariable,
    state: Sequence[SDVariable],
    kept: int = 1,
    reverse: bool = False,
    lengths: SDVariable | None = None,
) -> tuple[list[SDVariable], list[SDVariable]]:
    """Loop `step(item, *state)` over time. Gives the `kept` sequences and the last state.

    The items are those of `sequence`, which lies `first_step_last`.

    A step gives values shaped like `state[0]`: the next state, then any others. The first `kept`
    of them are stacked. Past an example's length its state stands still, and those are zeros.
    """
    graph, count, like = sequence.graph, sequence.dim(0), state[0]
    limits = None if lengths is None else lengths.cast_to(INT64).expand_dims(1)

    def body(done: SDVariable, pending: SDVariable, *values: SDVariable) -> list[SDVariable]:
        old, stacks = values[: len(state)], values[len(state) :]
        pending, item = Pop().outputs(pending)
        results = step(item.reshape(sequence.sizes[1:]), *old)
        new, outputs = results[: len(state)], results[:kept]
        if limits is not None:
            running = (count - 1 - done if reverse else done) < limits
            new = [where(running, a, b) for a, b in zip(new, old)]
            outputs = [where(running, y, 0) for y in outputs]
        return [done + 1 < count, done + 1, pending, *new, *map(Push(), stacks, outputs)]

    pending = UnstackList()(sequence)
    start, stacks = graph.literal(0), [empty_list_for(graph, like.type) for _ in range(kept)]
    ends = build_while(start < count, [start, pending, *state, *stacks], body)[2:]
    stacked = [
        StackList()(ys, like.sizes).reshape([count, *like.sizes]) for ys in ends[len(state) :]
    ]
    last = [value.reshape(like.sizes) for value in ends[: len(state)]]
    return [Reverse((0,))(y) if reverse else y for y in stacked], last


def initial_state(role: str, given: SDVariable | None, x: SDVariable, r: SDVariable) -> SDVariable:
    """A state of [N, units] for the sequences `x`, where `r` has a row for each unit."""
    require_shape(role, given, x.dims[1], r.dims[0], layout="N, units")
    sizes = [x.dim(1), r.dim(0)]
    if given is None:
        return x.graph.literal(0, x.dtype).broadcast_to(sizes)
    return given.reshape(sizes)


@op_dataclass
class RecurrentLayer(FloatLayer):
    """What the layers share. Weights are [in, gates * units] and [units, gates * units].

    `gates` gives the order of the blocks of those. `alphas` and `betas` go with `activations`, and
    None is the activation's default. `clip` bounds the input of each gate's activation.
    """

    gate_names: ClassVar[str]
    default_activations: ClassVar[tuple[Activation, ...]]

    reverse: bool = b_arg(0, default=False)
    activations: tuple[Activation, ...] = i_arg(0, default=())
    gates: str = i_arg(1, default="")
    clip: float | None = t_arg(0, default=None)
    alphas: tuple[float | None, ...] = t_arg(2, default=())
    betas: tuple[float | None, ...] = t_arg(3, default=())

    def validate(self) -> None:
        if self.gates and sorted(self.gates) != sorted(self.gate_names):
            self.refuse(f"gates must be {self.gate_names!r} in some order, not {self.gates!r}.")
        for name in "activations", "alphas", "betas":
            if len(given := getattr(self, name)) not in (0, count := len(self.default_activations)):
                self.refuse(f"{name} must have {count} entries, not {len(given)}.")
        if self.clip is not None and not self.clip > 0:
            self.refuse(f"clip must be positive or None, not {self.clip}.")

    def activate(self, which: int, x: SDVariable, clipped: bool = True) -> SDVariable:
        kind = (self.activations or self.default_activations)[which]
        given = [values[which] if values else None for values in (self.alphas, self.betas)]
        defaults = _DEFAULT_PARAMETERS.get(kind, (1, 0))
        x = clamp(x, -self.clip, self.clip) if clipped and self.clip is not None else x
        return _ACTIVATIONS[kind](x, *(d if g is None else g for g, d in zip(given, defaults)))

    def projected(
        self,
        x: SDVariable,
        w: SDVariable,
        r: SDVariable,
        bias: SDVariable | None,
        lengths: SDVariable | None,
    ) -> SDVariable:
        """The input's share of every gate at every step: one large product, outside the loop."""
        self.require_rank(x.dims, "T, N, in")
        layout = f"{len(self.gate_names)} * units"
        self.require_rank(r.dims, f"units, {layout}")
        width = len(self.gate_names) * r.dims[0]
        require_shape("the recurrent weights", r, r.dims[0], width, layout=f"units, {layout}")
        require_shape("the weights", w, x.dims[2], width, layout=f"in, {layout}")
        require_shape("the bias", bias, width, layout=layout)
        require_shape("the lengths", lengths, x.dims[1], layout="N")
        if lengths is not None:
            self.require_integer(lengths.dtype)
            # Whatever pads a short example, NaN too, must stay out of the weights' gradients.
            x = where(positions_along(x, 0) < lengths.cast_to(INT64).expand_dims(1), x, 0)
        x = first_step_last(x, self.reverse)
        return x @ w if bias is None else x @ w + bias

    def by_gate(self, x: SDVariable, r: SDVariable) -> list[SDVariable]:
        """The blocks of the last axis, in the order of `gate_names`."""
        units, order = r.dim(0), self.gates or self.gate_names
        return [narrow(x, -1, order.index(gate) * units, units) for gate in self.gate_names]


class SimpleRnn(RecurrentLayer):
    """h = tanh(x @ w + h @ r + bias). Gives every h, and the last."""

    op_name = "simple_rnn"
    output_count = 2
    same_type_inputs = (0, 1, 2, 3, 5)
    gate_names = "h"
    default_activations = ("tanh",)

    def decompose(
        self,
        x: SDVariable,
        w: SDVariable,
        r: SDVariable,
        bias: SDVariable | None = None,
        lengths: SDVariable | None = None,
        h0: SDVariable | None = None,
    ) -> list[SDVariable]:
        def step(driven: SDVariable, h: SDVariable) -> list[SDVariable]:
            return [self.activate(0, driven + h @ r)]

        driving = self.projected(x, w, r, bias, lengths)
        state = [initial_state("h0", h0, x, r)]
        ys, last = unroll(step, driving, state, 1, self.reverse, lengths)
        return ys + last


@op_dataclass
class Gru(RecurrentLayer):
    """A gated recurrent unit: h = z * h + (1 - z) * candidate. Gives every h, and the last.

    The reset gate r scales h before the candidate's recurrent product or, if `reset_after`, that
    product with its part of `recurrent_bias`.
    """

    op_name = "gru_layer"
    output_count = 2
    same_type_inputs = (0, 1, 2, 3, 5, 6)
    gate_names = "zrh"
    default_activations = ("sigmoid", "tanh")

    reset_after: bool = b_arg(1, default=False)

    def decompose(
        self,
        x: SDVariable,
        w: SDVariable,
        r: SDVariable,
        bias: SDVariable | None = None,
        lengths: SDVariable | None = None,
        h0: SDVariable | None = None,
        recurrent_bias: SDVariable | None = None,
    ) -> list[SDVariable]:
        driving = self.projected(x, w, r, bias, lengths)
        require_shape("the recurrent bias", recurrent_bias, r.dims[1], layout="3 * units")
        if recurrent_bias is not None and not self.reset_after:
            driving += recurrent_bias
        to_update, to_reset, to_candidate = self.by_gate(r, r)

        def step(driven: SDVariable, h: SDVariable) -> list[SDVariable]:
            update, reset, candidate = self.by_gate(driven, r)
            if self.reset_after:
                echo = self.by_gate(h @ r if recurrent_bias is None else h @ r + recurrent_bias, r)
                update += echo[0]
                candidate += self.activate(0, reset + echo[1]) * echo[2]
            else:
                update += h @ to_update
                candidate += (self.activate(0, reset + h @ to_reset) * h) @ to_candidate
            update = self.activate(0, update)
            return [update * h + (1 - update) * self.activate(1, candidate)]

        state = [initial_state("h0", h0, x, r)]
        ys, last = unroll(step, driving, state, 1, self.reverse, lengths)
        return ys + last


@op_dataclass
class Lstm(RecurrentLayer):
    """Long short-term memory: c = f * c + i * candidate, h = o * tanh(c).

    Gives every h, the last h and the last c. The activations are those of the gates, the candidate
    and the output. `peepholes` is [3 * units], for i, f and o. `couple_gates` makes f = 1 - i.
    With `rounds_state`, the recurrent weights meet each h as dynamic quantisation leaves it.
    """

    op_name = "lstm_layer"
    output_count = 3
    same_type_inputs = (0, 1, 2, 3, 5, 6, 7)
    gate_names = "ifco"
    default_activations = ("sigmoid", "tanh", "tanh")

    cell_clip: float | None = t_arg(1, default=None)
    couple_gates: bool = b_arg(1, default=False)
    rounds_state: bool = b_arg(2, default=False)

    def validate(self) -> None:
        super().validate()
        if self.cell_clip is not None and not self.cell_clip > 0:
            self.refuse(f"cell_clip must be positive or None, not {self.cell_clip}.")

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
        driving = self.projected(x, w, r, bias, lengths)
        require_shape("the peepholes", peepholes, 3 * r.dims[0], layout="3 * units")
        peeks = None if peepholes is None else split_sizes(peepholes, 0, [r.dim(0)] * 3)

        def gate(total: SDVariable, which: int, c: SDVariable) -> SDVariable:
            return self.activate(0, total if peeks is None else total + peeks[which] * c)

        def step(driven: SDVariable, h: SDVariable, c: SDVariable) -> list[SDVariable]:
            h = rounded_to_8_bits(h) if self.rounds_state else h
            i, f, candidate, o = self.by_gate(driven + h @ r, r)
            i = gate(i, 0, c)
            f = 1 - i if self.couple_gates else gate(f, 1, c)
            c = f * c + i * self.activate(1, candidate)
            c = c if self.cell_clip is None else clamp(c, -self.cell_clip, self.cell_clip)
            return [gate(o, 2, c) * self.activate(2, c, clipped=False), c]

        state = [initial_state("h0", h0, x, r), initial_state("c0", c0, x, r)]
        ys, last = unroll(step, driving, state, 1, self.reverse, lengths)
        return ys + last
