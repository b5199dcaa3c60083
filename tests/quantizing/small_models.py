"""Float models with the things that make rounding hard, and data for them."""

import numpy as np
import onnxruntime
from formats.onnx.export.runtime import saved
from formats.onnx.models import parsed

import samediff


def weights(seed=0, **shapes):
    """They keep their layers' results near 1. A pair is a shape and a spread."""
    rng = np.random.default_rng(seed)

    def drawn(shape):
        fan = np.prod(shape[1:]) if len(shape) > 2 else shape[0] if len(shape) == 2 else 9
        return (rng.normal(size=shape) / np.sqrt(fan)).astype("f")

    return {name: drawn(shape) for name, shape in shapes.items()}


def normal(*shape, seed=1):
    return np.random.default_rng(seed).normal(size=shape).astype("f")


def uneven(count, ratio=30):
    return np.geomspace(1 / ratio, 1, count, dtype="f")


def mobile():
    """A block of MobileNetV3, whose batch norms leave the channels far apart in size."""
    stored = weights(stem=(16, 3, 3, 3), up=(48, 16, 1, 1), each=(48, 1, 3, 3), down=(16, 48, 1, 1))
    stored |= weights(1, shift=(48,), mean=(48,), bias=(1, 16, 1, 1), head=(10, 16), last=(10,))
    stored |= {"gain": uneven(48), "variance": np.full(48, 0.5, "f")}
    stored["shift"] *= stored["gain"]
    stored["each"] /= stored["gain"][:, None, None, None]
    return parsed(
        """(float[n, 3, h, w] x) => (float[n, 10] y, float[n, 16, a, b] maps)
        <float zero = {0}, float three = {3}, float six = {6}> {
            first = Conv <strides = [2, 1], pads = [1, 1, 0, 1]> (x, stem)
            wide = Conv(first, up)
            same = Identity(wide)
            normed = BatchNormalization(same, gain, shift, mean, variance)
            active = Clip(normed, zero, six)
            mixed = Conv <group = 48, pads = [1, 1, 1, 1]> (active, each)
            raised = Add(mixed, three)
            gate = Clip(raised, zero, six)
            gated = Mul(mixed, gate)
            swished = Div(gated, six)
            narrow = Conv(swished, down)
            biased = Add(bias, narrow)
            maps = Add(first, biased)
            pooled = GlobalAveragePool(maps)
            rows = Flatten(pooled)
            y = Gemm <transB = 1, alpha = 2.0, beta = 0.5> (rows, head, last)
        }""",
        **stored,
    )


def encoder():
    """A table, three projections of one tensor, and channels that are far louder than the rest."""
    stored = weights(wq=(64, 64), wk=(64, 64), wv=(64, 64), up=(64, 128), down=(128, 64), b=(128,))
    loud = np.where(np.arange(64) % 16, 1, 25).astype("f")
    stored |= {"table": normal(200, 64), "gain": loud}
    stored |= {name: stored[name] / loud[:, None] for name in ("wq", "wk", "wv")}
    return parsed(
        """(int64[n, t] ids) => (float[n, t, 64] y) <float root = {8}> {
            words = Gather(table, ids)
            x = LayerNormalization(words, gain)
            q = MatMul(x, wq)
            k = MatMul(x, wk)
            v = MatMul(x, wv)
            turned = Transpose <perm = [0, 2, 1]> (k)
            products = MatMul(q, turned)
            scores = Div(products, root)
            shares = Softmax(scores)
            mixed = MatMul(shares, v)
            wide = MatMul(mixed, up)
            biased = Add(b, wide)
            active = Relu(biased)
            narrow = MatMul(active, down)
            y = Add(mixed, narrow)
        }""",
        **stored,
    )


def dense(width=128, outputs=32):
    stored = weights(w1=(width, width), w2=(width, outputs))
    body = "h = MatMul(x, w1) a = Relu(h) y = MatMul(a, w2)"
    return parsed(f"(float[n, {width}] x) => (float[n, {outputs}] y) {{ {body} }}", **stored)


def correlated(count, width=128):
    """Rows that vary mostly in a few directions, as real features do."""
    return normal(count, 12) @ normal(12, width, seed=2) / 3 + normal(count, width, seed=3) / 10


def quantized(model, data, folder, bits=8, backend="reference"):
    return saved(samediff.load(model, backend=backend).quantize(data, bits), folder)


def outputs(model, batches):
    """In an ordinary session of ONNX Runtime, each output's numbers for all the batches."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    results = zip(*(session.run(None, feeds) for feeds in batches))
    return [np.concatenate([y.ravel() for y in parts]).astype("f8") for parts in results]


def error(model, original, batches):
    """The greatest among the outputs, relative and in L2."""
    pairs = zip(outputs(model, batches), outputs(original, batches), strict=True)
    return max(np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs)


def rows(data, start=0, stop=None):
    """Batches of one."""
    count = len(next(iter(data.values())))
    return [{k: x[i : i + 1] for k, x in data.items()} for i in range(count)[start:stop]]
