"""RNN, GRU and LSTM."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from samediff.core.errors import ArgumentError
from samediff.formats.onnx.table import translation
from samediff.formats.operands import chosen, require_rank
from samediff.graph.variable import SDVariable
from samediff.ops.nn.recurrent import Gru, Lstm, RecurrentLayer, SimpleRnn
from samediff.ops.primitives.slicing import Stack, concat, split_sizes

# Each activation's name among ours, and how many of (alpha, beta) it takes.
ACTIVATIONS = {
    "tanh": ("tanh", 0),
    "relu": ("relu", 0),
    "sigmoid": ("sigmoid", 0),
    "affine": ("affine", 2),
    "leakyrelu": ("leaky_relu", 1),
    "thresholdedrelu": ("thresholded_relu", 1),
    "scaledtanh": ("scaled_tanh", 2),
    "hardsigmoid": ("hard_sigmoid", 2),
    "elu": ("elu", 1),
    "softsign": ("softsign", 0),
    "softplus": ("softplus", 0),
}
DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


def _translator(layer: RecurrentLayer, setting: str = "") -> Callable[..., list[SDVariable]]:
    """An attribute that only this layer's op has gives its property `setting`."""

    def recur(
        x: SDVariable,
        w: SDVariable,
        r: SDVariable,
        bias: SDVariable | None = None,
        lengths: SDVariable | None = None,
        h0: SDVariable | None = None,
        c0: SDVariable | None = None,
        peepholes: SDVariable | None = None,
        *,
        activation_alpha: tuple[float, ...] = (),
        activation_beta: tuple[float, ...] = (),
        activations: tuple[str, ...] = (),
        clip: float | None = None,
        direction: str = "forward",
        hidden_size: int | None = None,  # only repeats the shape of the weights
        layout: int = 0,
        **switches: int,
    ) -> list[SDVariable]:
        require_rank("directions, size", bias, peepholes)
        op = layer.replace(clip=clip, **dict(zip([setting], switches.values())))
        directions = _directed(op, direction, activations, activation_alpha, activation_beta)
        x, h0, c0 = (v if v is None or not layout else v.permute(1, 0, 2) for v in (x, h0, c0))  # type: ignore[assignment]
        results = []
        for i, op in enumerate(directions):
            own = [None if v is None else v[i] for v in (bias, h0, c0, peepholes)]
            results.append(_run(op, x, w[i].T, r[i].T, lengths, *own))
        ys, *states = zip(*results)
        y, last = Stack(1)(*ys), [Stack(layout)(*state) for state in states]
        return [y.permute(2, 0, 1, 3) if layout else y, *last]

    return recur


def _directed(
    layer: RecurrentLayer,
    direction: str,
    names: Sequence[str],
    alphas: Sequence[float],
    betas: Sequence[float],
) -> list[RecurrentLayer]:
    """A layer for each direction. Activations use up the alphas and betas that they need."""
    count, pending = len(layer.default_activations), (iter(alphas), iter(betas))
    layers = []
    for i, reverse in enumerate(chosen("direction", direction, DIRECTIONS)):
        own = [chosen("an activation", n.lower(), ACTIVATIONS) for n in names[i * count :][:count]]
        if names and not own:
            raise ArgumentError(f"it needs {count} activations for each direction.")
        alpha, beta = (
            [next(values, None) if takes > which else None for _, takes in own]
            for which, values in enumerate(pending)
        )
        kinds = [kind for kind, _ in own]
        layers.append(layer.replace(reverse=reverse, activations=kinds, alphas=alpha, betas=beta))
    return layers


def _run(
    layer: RecurrentLayer,
    x: SDVariable,
    w: SDVariable,
    r: SDVariable,
    lengths: SDVariable | None,
    bias: SDVariable | None,
    h0: SDVariable | None,
    c0: SDVariable | None,
    peepholes: SDVariable | None,
) -> list[SDVariable]:
    """One direction. ONNX's bias holds the input's, then the recurrent one."""
    halves = None if bias is None else split_sizes(bias, 0, [r.dim(1)] * 2)
    if isinstance(layer, Gru):
        driving, recurrent = halves or (None, None)
        return layer.outputs(x, w, r, driving, lengths, h0, recurrent)
    if peepholes is not None:
        i, o, f = split_sizes(peepholes, 0, [r.dim(0)] * 3)
        peepholes = concat([i, f, o])
    total = None if halves is None else halves[0] + halves[1]
    return layer.outputs(x, w, r, total, lengths, h0, c0, peepholes)


def lstm_translator(rounds_state: bool = False) -> Callable[..., list[SDVariable]]:
    return _translator(Lstm(gates="iofc", rounds_state=rounds_state), "couple_gates")


translation("RNN")(_translator(SimpleRnn()))
translation("GRU", attributes=["linear_before_reset"])(_translator(Gru(gates="zrh"), "reset_after"))
translation("LSTM", attributes=["input_forget"])(lstm_translator())
