"""A few sound files of each format, for when no folder of real ones is given."""

import numpy as np
import onnx
from formats.nd4j.writer import VARIABLE, GraphFile, array_file
from formats.onnx.models import normal, parsed
from formats.tensorflow import graphs as tf

import samediff

ONNX = [
    """(float[n, 2, 5, 5] x) => (float[] y) {
        a = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (x, w)
        b = MaxPool <kernel_shape = [2, 2]> (a)
        rows = Constant <value = int64[2] {0, -1}> ()
        c = Reshape (b, rows)
        y = LogSoftmax <axis = 1> (c) }""",
    """(float[2] x, int64 steps, bool go) => (float[] y) {
        y, all = Loop (steps, go, x) <body = body (int64 i, bool on, float[2] a) => (on, b, b) {
            b = If (on) <
                then_branch = yes () => (c) { c = local.Twice (a) },
                else_branch = no () => (d) { d = Mish (x) }> }> }
    <domain: "local", opset_import: ["": 18]> Twice (a) => (b) { b = Add (a, a) }""",
]
ADAM = {"learningRate": 0.1, "beta1": 0.9, "beta2": 0.99, "epsilon": 1e-8}


def write_seeds(folder):
    for number, text in enumerate(ONNX):
        onnx.save(model := parsed(text, 18, w=normal(3, 2, 3, 3)), folder / f"{number}.onnx")
        graph = samediff.load(model)
        if graph.make_trainable():
            graph.training_config = samediff.TrainingConfig(graph["y"], samediff.Adam())
            graph.grad("y", ["x"])
        graph.save(folder / f"{number}.samediff")

    w = normal(3, 2)
    layer = [tf.placeholder("x", [-1, 3]), tf.node("h", "MatMul", "x", "w", transpose_b=False)]
    body = [tf.const("axis", [1]), tf.node("s", "Sum", "a", "axis:output:0", keep_dims=True)]
    nodes = [*layer, tf.const("w", w), tf.node("y", "PartitionedCall", "h", f=tf.call("total"))]
    tf.load(folder, nodes, [tf.function("total", "a", body, ["s:output:0"])])
    signatures = {"serving_default": ({"x": "x:0"}, {"y": "h:0"})}
    tf.write_saved_model(folder / "saved", layer, {"w": w}, ["w"], signatures)

    file = GraphFile()
    file.placeholder("x", (2, 3))
    file.stored("w", w, VARIABLE)
    file.node("matmul", "x w", "h", i=[0, 0, 0])
    file.node("reduce_sum", "h", "y", i=[1], b=[True])
    file.losses, file.state = ["y"], {"w": {"M": w.ravel(), "V": abs(w).ravel()}}
    file.config = {"updater": {"@class": "Adam", **ADAM}, "regularization": [], "minimize": True}
    file.save(folder / "layer.fb")
    (folder / "floats.bin").write_bytes(array_file(w, "FLOAT", "f"))
    (folder / "old.bin").write_bytes(array_file(np.int32(7), "INT", old=True))
    return folder
