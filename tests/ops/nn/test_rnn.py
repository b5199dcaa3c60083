"""Recurrent layers, against loops over one example and one step at a time."""

import numpy as np
import pytest
from ops.harness import case, checks, normal
from scipy.special import expit

import samediff
from samediff import SameDiff, SameDiffError
from samediff.ops.nn.recurrent import Gru, Lstm, SimpleRnn
from samediff.ops.nn.recurrent_cells import LstmBlock, LstmLayer

T, N, IN, UNITS = 4, 3, 2, 5
LENGTHS = np.array([4, 0, 2], "int32")


def run(step, x, states, lengths=None, reverse=False):
    """Every first state, then the last of each."""
    states, y = [state.copy() for state in states], np.zeros((len(x), *states[0].shape))
    for n, length in enumerate([len(x)] * N if lengths is None else lengths):
        for t in range(length)[:: -1 if reverse else 1]:
            for state, value in zip(states, step(x[t, n], *(state[n] for state in states))):
                state[n] = value
            y[t, n] = states[0][n]
    return y, *states


def lstm(x, w, r, b=0, lengths=None, h0=None, c0=None, p=None, reverse=False, **options):
    gate, candidate, output = options.get("functions", (expit, np.tanh, np.tanh))
    peeks, limit = np.zeros(3) if p is None else np.split(p, 3), options.get("cell_clip", np.inf)

    def step(x, h, c):
        block = dict(zip(options.get("gates", "ifco"), np.split(x @ w + h @ r + b, 4)))
        i, f = gate(block["i"] + peeks[0] * c), gate(block["f"] + peeks[1] * c)
        f = 1 - i if options.get("couple") else f
        c = np.clip(f * c + i * candidate(block["c"]), -limit, limit)
        return gate(block["o"] + peeks[2] * c) * output(c), c

    states = [np.zeros((N, UNITS)) if state is None else state for state in (h0, c0)]
    return run(step, x, states, lengths, reverse)


def both_ways(x, w, r, b, lengths, h0, c0, p):
    sides = (lstm(x, w[i], r[i], b[i], lengths, h0[i], c0[i], p[i], i == 1) for i in (0, 1))
    return [np.stack(pair) for pair in zip(*sides)]


def gru(x, w, r, b, lengths, h0, rb=None, reset_after=True, order=(0, 1, 2), reverse=False):
    rb = np.zeros(3 * UNITS) if rb is None else rb
    w, r, b, rb = ([np.split(value, 3, -1)[i] for i in order] for value in (w, r, b, rb))

    def step(x, h):
        reset, update = (expit(x @ w[i] + h @ r[i] + b[i] + rb[i]) for i in (0, 1))
        echo = reset * (h @ r[2] + rb[2]) if reset_after else (reset * h) @ r[2] + rb[2]
        return [update * h + (1 - update) * np.tanh(x @ w[2] + b[2] + echo)]

    return run(step, x, [h0], lengths, reverse)


def gru_cell(x, h, wg, wc, bg, bc):
    reset, update = np.hsplit(expit(x @ wg[:IN] + h @ wg[IN:] + bg), 2)
    candidate = np.tanh(x @ wc[:IN] + (reset * h) @ wc[IN:] + bc)
    return reset, update, candidate, update * h + (1 - update) * candidate


def lstm_cell(x, c, h, w, b, peeks=(0, 0, 0), forget_bias=0, limit=np.inf):
    i, z, f, o = np.hsplit(np.hstack([x, h]) @ w + b, 4)
    i, z, f = expit(i + peeks[0] * c), np.tanh(z), expit(f + forget_bias + peeks[1] * c)
    c = np.clip(f * c + i * z, -limit, limit)
    o = expit(o + peeks[2] * c)
    return i, c, f, o, z, np.tanh(c), o * np.tanh(c)


def lstm_block(length, x, c, h, w, pi, pf, po, b, **options):
    results = np.zeros((7, T, N, UNITS))
    for t in range(length):
        results[:, t] = lstm_cell(x[t], c, h, w, b, (pi, pf, po), **options)
        c, h = results[1, t], results[6, t]
    return results


def sru_cell(x, c, w, b):
    z, f, r = np.hsplit(x @ w + np.concatenate([np.zeros(IN), b]), 3)
    c = expit(f) * c + expit(-f) * z
    return expit(r) * np.tanh(c) + expit(-r) * x, c


def sru(x, c, w, b, mask):
    steps = []
    for t in range(T):
        steps.append(sru_cell(x[..., t] * mask, c, w.T, b))
        c = steps[-1][1]
    return tuple(np.moveaxis(steps, 0, -1))


def weights(gates, *sides):
    width = gates * UNITS
    return [normal(*sides, IN, width), normal(*sides, UNITS, width) / 2, normal(*sides, width)]


def lstm_inputs(*sides):
    states = [normal(*sides, N, UNITS) for _ in "hc"]
    return [*weights(4, *sides), LENGTHS, *states, normal(*sides, 3 * UNITS)]


def sequence():
    return normal(T, N, IN)


def state():
    return normal(N, UNITS)


def joined_weights(gates):
    return normal(IN + UNITS, gates * UNITS)


def clipped(function):
    return lambda x: function(np.clip(x, -1.5, 1.5))


def two_way_case(direction, data_format, join):
    order = ["TNS".index(axis) for axis in data_format]

    def oracle(x, *others):
        y, h, c = both_ways(x.transpose(np.argsort(order)), *others)
        return join(*(side.transpose(order) for side in y)), h, c

    inputs = [sequence().transpose(order), *lstm_inputs(2)]
    return case(LstmLayer(data_format, direction), inputs, oracle, id=direction, derivatives=0)


CASES = [
    case("rnn.lstm_layer", [sequence(), *weights(4)], lstm),
    case(
        LstmLayer(direction="backward", cell_clip=0.7),
        [sequence(), *lstm_inputs()],
        lambda *inputs: lstm(*inputs, reverse=True, cell_clip=0.7),
        id="lstm-backward-with-everything",
    ),
    two_way_case("sum", "TNS", np.add),
    two_way_case("concat", "NST", lambda a, b: np.concatenate([a, b], 1)),
    two_way_case("stack", "TNS", lambda a, b: np.stack([a, b], 1)),
    case(
        Lstm(
            gates="iofc",
            couple_gates=True,
            clip=1.5,
            activations=("hard_sigmoid", "scaled_tanh", "softsign"),
            alphas=(None, 2, None),
            betas=(0.4, 0.5, None),
        ),
        [sequence(), *weights(4)],
        lambda *inputs: lstm(
            *inputs,
            gates="iofc",
            couple=True,
            functions=(
                clipped(lambda x: np.clip(0.2 * x + 0.4, 0, 1)),
                clipped(lambda x: 2 * np.tanh(x / 2)),
                lambda x: x / (1 + abs(x)),
            ),
        ),
        derivatives=1,
    ),
    case(
        "rnn.gru",
        [sequence(), state(), *weights(3)],
        lambda x, h0, w, r, b: gru(x, w, r, b, None, h0)[0],
    ),
    *(
        case(
            Gru(reverse=not after, reset_after=after),
            [sequence(), *weights(3), LENGTHS, state(), normal(3 * UNITS)],
            lambda *inputs, after=after: gru(*inputs, after, (1, 0, 2), not after),
            derivatives=1,
        )
        for after in (True, False)
    ),
    case(
        SimpleRnn(activations=("leaky_relu",)),
        [sequence(), *weights(1), LENGTHS, state()],
        lambda x, w, r, b, lengths, h0: run(
            lambda x, h: [np.maximum(z := x @ w + h @ r + b, 0.01 * z)], x, [h0], lengths
        ),
    ),
    case(
        "rnn.gru_cell",
        [normal(N, IN), state(), joined_weights(2), joined_weights(1), normal(10), normal(5)],
        gru_cell,
    ),
    case(
        "rnn.lstm_cell",
        [normal(N, IN), state(), state(), joined_weights(4), normal(4 * UNITS)],
        lambda *inputs: lstm_cell(*inputs, peeks=(0.5, 1, -2), forget_bias=1, limit=0.8),
        peepholes=[[peek] * UNITS for peek in (0.5, 1, -2)],
        forget_bias=1,
        cell_clip=0.8,
    ),
    case(
        "rnn.lstm_block",
        [normal(N, T, IN), joined_weights(4), normal(4 * UNITS)],
        lambda x, w, b: tuple(
            lstm_block(T, x.swapaxes(0, 1), *np.zeros((2, N, UNITS)), w, 0, 0, 0, b).swapaxes(1, 2)
        ),
        data_format="NTS",
        derivatives=0,
    ),
    case(
        LstmBlock(peephole=True, forget_bias=1),
        [np.array(3), sequence(), state(), state(), joined_weights(4), *normal(3, 5), normal(20)],
        lambda *inputs: tuple(lstm_block(*inputs, forget_bias=1)),
        derivatives=1,
    ),
    case("rnn.sru_cell", [normal(N, IN), normal(N, IN), normal(IN, 6), normal(4)], sru_cell),
    case(
        "rnn.sru", [normal(N, IN, T), normal(N, IN), normal(6, IN), normal(4), normal(N, IN)], sru
    ),
]
TestCases = checks(CASES)


def test_one_graph_takes_any_number_of_steps_and_none(backend):
    graph, parameters = SameDiff(backend=backend), weights(4)
    x = graph.placeholder("x", ("steps", "batch", IN), "float64")
    outputs = graph.rnn.lstm_layer(x, *parameters)
    assert outputs[0].shape == (*x.shape[:2], UNITS)
    for steps in 7, 1, 0:
        values = normal(steps, N, IN)
        for found, expected in zip(
            graph.output({x: values}, outputs).values(), lstm(values, *parameters)
        ):
            np.testing.assert_allclose(found, expected, 1e-10, 1e-10, strict=True)


def test_what_lies_past_a_length_reaches_no_result_and_no_gradient(backend):
    graph, parameters, x = SameDiff(backend=backend), weights(4), sequence()
    w = graph.var("w", parameters[0])
    source = graph.placeholder("x", x.shape, "float64")
    y, *_ = graph.rnn.lstm_layer(source, w, *parameters[1:], lengths=LENGTHS)
    spoiled = np.where((np.arange(T)[:, None] < LENGTHS)[..., None], x, np.nan)

    np.testing.assert_allclose(y.eval({"x": spoiled}), lstm(x, *parameters, LENGTHS)[0], 1e-10)
    found, expected = (graph.calculate_gradients({"x": v}, ["w"], y)["w"] for v in (spoiled, x))
    np.testing.assert_allclose(found, expected, equal_nan=False)


def test_an_lstm_and_its_gradient_are_pytorchs(backend):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    layer, x = torch.nn.LSTM(IN, UNITS, dtype=torch.float64), normal(9, N, IN)
    expected = layer(torch.tensor(x))[0]
    (expected**2).sum().backward()
    graph = SameDiff(backend=backend)
    w, r, b, rb = (p.detach().numpy().T for p in layer.parameters())

    y, *_ = graph.rnn.lstm_layer(graph.constant("x", x), w, graph.var("r", r), b + rb)

    np.testing.assert_allclose(y.eval(), expected.detach(), 1e-10)
    gradient = graph.calculate_gradients({}, ["r"], (y * y).sum())["r"]
    np.testing.assert_allclose(gradient, layer.weight_hh_l0.grad.T, 1e-9)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"weights": normal(20, IN)}, r"weights must be \[2, 20\] \(\[in, 4 \* units\]\)"),
        ({"recurrent_weights": normal(5, 15)}, r"recurrent weights must be \[5, 20\]"),
        ({"h0": normal(UNITS)}, r"h0 must be \[3, 5\]"),
        ({"lengths": [1, 2]}, r"lengths must be \[3\]"),
        ({"lengths": [1.5, 2, 2]}, "needs integers"),
        ({"direction": "sum"}, "a first axis of 2|rank 2"),
        ({"activations": ["tanh"]}, "must have 3 entries"),
        ({"cell_clip": 0}, "positive or None"),
    ],
)
def test_bad_input_is_refused(keywords, message):
    given = dict(zip(["weights", "recurrent_weights", "bias"], weights(4)))
    with pytest.raises(SameDiffError, match=message):
        samediff.rnn.lstm_layer(sequence(), **given | keywords)
