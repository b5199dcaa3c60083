"""Small classifiers, as TensorFlow freezes them."""

import numpy as np
from tensorboard.compat.proto import graph_pb2, types_pb2
from tensorboard.util.tensor_util import make_tensor_proto


def frozen_classifier(path, batch=-1, style="keras", classes=6):
    """Convolution, batch norm, pooling, a head and a softmax, on 8x8 pictures in NHWC."""
    rng, graph = np.random.default_rng(0), graph_pb2.GraphDef()

    def node(op, name, *inputs, **attributes):
        added = graph.node.add(op=op, name=name, input=inputs)
        for key, value in attributes.items():
            if isinstance(value, list):
                added.attr[key].list.i.extend(value)
            else:
                setattr(added.attr[key], {bytes: "s", bool: "b"}[type(value)], value)
        return name

    def constant(name, array):
        array = np.asarray(array)
        tensor = make_tensor_proto(array.astype(np.int32 if array.dtype.kind == "i" else "float32"))
        added = graph.node.add(op="Const", name=name)
        added.attr["value"].tensor.CopyFrom(tensor)
        added.attr["dtype"].type = tensor.dtype
        return name

    def weight(name, *shape):
        return node("Identity", f"{name}/read", constant(name, rng.normal(0, 0.3, shape)))

    def convolve(name, x, *shape):
        return node(
            "Conv2D", name, x, weight(f"{name}/w", *shape), strides=[1] * 4, padding=b"SAME"
        )

    x = graph.node.add(op="Placeholder", name="x")
    x.attr["dtype"].type = types_pb2.DT_FLOAT
    for size in (batch, 8, 8, 3):
        x.attr["shape"].shape.dim.add(size=size)
    norm = [constant("gamma", np.ones(6)), weight("beta", 6), weight("mean", 6)]
    norm += [constant("variance", np.ones(6))]
    h = node(
        "FusedBatchNormV3", "norm", convolve("stem", "x", 3, 3, 3, 6), *norm, is_training=False
    )
    h = node("Mean", "pool", node("Relu", "relu", h), constant("axes", [1, 2]), keep_dims=True)
    if style == "keras":
        h = node("Reshape", "flat", h, constant("shape", [batch, 6]))
        h = node("MatMul", "fc", h, weight("fc/w", 6, classes))
        node("Softmax", "y", node("BiasAdd", "logits", h, weight("bias", classes)))
    else:  # TF-Slim
        h = node("BiasAdd", "maps", convolve("fc", h, 1, 1, 6, classes), weight("bias", classes))
        h = node("Squeeze", "logits", h, squeeze_dims=[1, 2])
        rows = node("Reshape", "rows", h, constant("shape", [-1, classes]))
        size = node("Shape", "size", h) if batch < 0 else constant("size", [batch, classes])
        node("Reshape", "y", node("Softmax", "softmax", rows), size)
    graph.versions.producer = 1000  # as TensorFlow writes it, last in the file
    with open(path, "wb") as file:
        file.write(graph.SerializeToString())
    return path
