"""Small models with the structure of large ones, whose names say nothing."""

import itertools
import random

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import samediff

HOSTILE = [
    "</script><script>window.broken=1</script>",
    "<!--<script>",
    '"><img src=x onerror="window.broken=1">',
    "</title></text><b>&amp; $data ${script}",
    "\x1b]0;title\x07\x1b[2J\x9b\u202e\u2028\nline",
    "__proto__",
]


class Builder:
    def __init__(self):
        self.nodes, self.stored = [], []

    def add(self, op, *inputs, **attributes):
        names = [x if isinstance(x, str) else self.weight(x) for x in inputs]
        name = f"t{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, names, [name], name, **attributes))
        return name

    def weight(self, value):
        """From an array, or from a shape."""
        if isinstance(value, tuple):
            value = np.random.default_rng(len(self.stored)).random(value, np.float32) / 100
        self.stored.append(numpy_helper.from_array(value, f"w{len(self.stored)}"))
        return self.stored[-1].name

    def model(self, inputs, outputs, shuffled=False):
        nodes = _in_random_order(self.nodes) if shuffled else self.nodes
        graph = helper.make_graph(
            nodes,
            "specimen",
            [helper.make_tensor_value_info(n, TensorProto.FLOAT, s) for n, s in inputs.items()],
            [onnx.ValueInfoProto(name=name) for name in outputs],
            self.stored,
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])


def _in_random_order(nodes):
    rng, waiting, ordered = random.Random(0), list(nodes), []
    while waiting:
        unmade = {node.output[0] for node in waiting}
        ordered.append(rng.choice([node for node in waiting if unmade.isdisjoint(node.input)]))
        waiting.remove(ordered[-1])
    return ordered


def resnet50(width=64, side=224, batch=1):
    """As torchvision builds it, with the batch norms folded away."""
    b = Builder()

    def conv(x, inputs, outputs, taps, stride=1):
        weights = (outputs, inputs, taps, taps)
        return b.add("Conv", x, weights, (outputs,), strides=[stride] * 2, pads=[taps // 2] * 4)

    x = b.add("Relu", conv("x", 3, width, 7, 2))
    x, channels = b.add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), width
    for stage, count in enumerate([3, 4, 6, 3]):
        for block in range(count):
            inner, stride = width << stage, 2 if stage and not block else 1
            y = b.add("Relu", conv(x, channels, inner, 1))
            y = conv(b.add("Relu", conv(y, inner, inner, 3, stride)), inner, 4 * inner, 1)
            skip = x if block else conv(x, channels, 4 * inner, 1, stride)
            x, channels = b.add("Relu", b.add("Add", y, skip)), 4 * inner
    x = b.add("Flatten", b.add("GlobalAveragePool", x))
    y = b.add("Gemm", x, (1000, channels), (1000,), transB=1)
    return b.model({"x": [batch, 3, side, side]}, [y])


def transformer(layers, width=8, shuffled=False, caches=False):
    b, x, kept = Builder(), "x", []
    mask = b.add("Neg", b.add("Exp", "mask"))
    for _ in range(layers):
        q, k, v = (b.add("MatMul", x, (width, width)) for _ in range(3))
        scores = b.add("Add", b.add("MatMul", q, b.add("Transpose", k, perm=[0, 2, 1])), mask)
        mixed = b.add("Reshape", b.add("MatMul", b.add("Softmax", scores), v), b.add("Shape", x))
        x = b.add("LayerNormalization", b.add("Add", mixed, x), (width,))
        hidden = b.add("Relu", b.add("MatMul", x, (width, 4 * width)))
        x = b.add("Add", b.add("MatMul", hidden, (4 * width, width)), x)
        x = b.add("LayerNormalization", x, (width,))
        kept += [b.add("Identity", k)] if caches else []
    return b.model({"x": ["n", "t", width], "mask": ["n", 1, "t"]}, [x, *kept], shuffled)


def bert(layers=6, width=8):
    """As PyTorch exports it at opset 14: the mask prepared by hand, and the norms spelled out."""
    b = Builder()
    one, two = np.float32(1), np.float32(2)

    def norm(x):
        x = b.add("Sub", x, b.add("ReduceMean", x, axes=[-1]))
        variance = b.add("ReduceMean", b.add("Pow", x, two), axes=[-1])
        x = b.add("Div", x, b.add("Sqrt", b.add("Add", variance, np.float32(1e-5))))
        return b.add("Add", b.add("Mul", x, (width,)), (width,))

    mask = b.add("Cast", b.add("Unsqueeze", "mask", np.array([1])), to=TensorProto.FLOAT)
    mask = b.add("Mul", b.add("Sub", one, mask), np.float32(-1e4))
    words = b.add("Gather", (100, width), b.add("Cast", "ids", to=TensorProto.INT64))
    x = norm(b.add("Add", words, (width,)))
    for _ in range(layers):
        q, k, v = (b.add("MatMul", x, (width, width)) for _ in range(3))
        scores = b.add("Add", b.add("MatMul", q, b.add("Transpose", k, perm=[0, 2, 1])), mask)
        x = norm(b.add("Add", b.add("MatMul", b.add("Softmax", scores), v), x))
    return b.model({"ids": ["n", "t"], "mask": ["n", "t"]}, [x])


def two_rates():
    """A conditional that chooses a network by a fed number, as a speech detector does."""
    return onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        rates (float[n, 4] x, int64 rate) => (float[n, 4] speech) <int64 high = {16000}> {
            is_high = Equal(rate, high)
            speech = If(is_high) <
                then_branch = fine () => (float[n, 4] fine_y) { [fine] fine_y = Tanh(x) },
                else_branch = coarse () => (float[n, 4] coarse_y) { [coarse] coarse_y = Relu(x) }
            >
        }""")


def looping():
    """A loop whose body holds a conditional, which reads a weight from the outside."""
    graph = samediff.SameDiff()
    x, w = graph.placeholder("x", (2, 4)), graph.var("w", np.eye(4, dtype=np.float32))

    def step(i, h):
        return i + 1, graph.if_cond(h.sum() > 0, lambda: graph.math.tanh(h @ w), lambda: abs(h))

    graph.outputs = [graph.while_loop([0, x], lambda i, h: i < 3, step)[1].rename("y")]
    return graph


def hostile():
    """Each text that a file can hold is one that must not be obeyed."""
    names = ["x", *HOSTILE]
    nodes = [helper.make_node("Relu", [a], [b], b) for a, b in itertools.pairwise(names)]
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, [HOSTILE[4], HOSTILE[0]])
    graph = helper.make_graph(nodes, "hostile", [x], [onnx.ValueInfoProto(name=names[-1])])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])
    helper.set_model_props(model, {name: name for name in HOSTILE})
    return model
