"""im2col, pooling, LRN and upsampling3d, each alone: forward and backward, in both layouts."""

from dataclasses import dataclass, replace

import numpy as np

from benchmarks import THREADS, engines
from benchmarks.workload import Workload, noise


@dataclass
class SingleOp(Workload):
    """One op of samediff's, and the function of PyTorch's that does the same.

    With `backward`, a run computes both the result and the gradient. With `channels_last`, images
    lie that way in memory, except for ONNX Runtime, which has only the other layout.
    """

    title: str
    op: str
    properties: dict
    function: str
    arguments: dict
    shape: tuple[int, ...]
    backward: bool = False
    channels_last: bool = False

    @property
    def engines(self):
        return ("torch", "samediff") if self.backward else ("torch", "samediff", "onnxruntime")

    def prepare(self, path):
        import onnx.parser

        if (body := _ONNX_BODIES.get(self.function)) is None:
            replace(self, channels_last=False)._graph().save(path)
            return
        header = '<ir_version: 8, opset_import: ["" : 17]>'
        signature = f"op (float{list(self.shape)} x) => (float[] y)"
        onnx.save(onnx.parser.parse_model(f"{header} {signature} {{ {body} }}"), path)

    def start(self, engine, path):
        x = noise(self.shape)
        if engine == "onnxruntime":
            return engines.onnxruntime_inference(path, {"x": x})
        return self._in_torch(x) if engine == "torch" else self._in_samediff(x)

    def check(self, answers, expected):
        # PyTorch's unfold merges the axes that im2col keeps apart.
        super().check([y.ravel() for y in answers], [y.ravel() for y in expected])

    def least_bytes(self, answers):
        return (4 * np.prod(self.shape) + answers[0].nbytes) * (2 if self.backward else 1)

    def _order(self, shape):
        """The axes of an array in the order in which they lie in memory. Patches have only one."""
        is_moved = self.channels_last and len(shape) == len(self.shape)
        return [0, *range(2, len(shape)), 1] if is_moved else list(range(len(shape)))

    def _stored(self, array):
        return np.ascontiguousarray(array.transpose(self._order(array.shape)))

    def _restored(self, stored):
        """A view with the channels second."""
        return stored.transpose(np.argsort(self._order(stored.shape)))

    def _graph(self):
        import samediff

        graph, op = samediff.SameDiff(threads=THREADS), getattr(samediff.ops, self.op)
        order = self._order(self.shape)
        x = graph.placeholder("x", [self.shape[axis] for axis in order])
        y = op(**self.properties)(
            x.permute(np.argsort(order).tolist()) if self.channels_last else x
        )
        y = y.permute(self._order(y.shape)) if self.channels_last else y
        graph.outputs = [y]
        return graph

    def _in_samediff(self, x):
        graph, feeds = self._graph(), {"x": self._stored(x)}
        (y,) = graph.outputs
        if not self.backward:
            return lambda: [self._restored(graph.output_single(feeds))]
        shape = [y.shape[axis] for axis in np.argsort(self._order(y.shape))]
        seeds = {y.name: self._stored(noise(shape, seed=1))}

        def run():
            gradients, results = graph.calculate_gradients_and_outputs(
                feeds, ["x"], cotangents=seeds
            )
            return [self._restored(results[y.name]), self._restored(gradients["x"])]

        return run

    def _in_torch(self, x):
        torch = engines.pytorch()
        function = getattr(torch.nn.functional, self.function)
        x = torch.from_numpy(self._restored(self._stored(x))).requires_grad_(self.backward)
        if not self.backward:
            return lambda: [function(x, **self.arguments).numpy()]
        seed = noise(function(x, **self.arguments).shape, seed=1)
        seed = torch.from_numpy(self._restored(self._stored(seed)))

        def run():
            y = function(x, **self.arguments)
            return [y.detach().numpy(), torch.autograd.grad(y, x, seed)[0].numpy()]

        return run


def _pooling(function, arguments, **properties):
    window = {"kh": 3, "kw": 3, "sh": 2, "sw": 2}
    arguments = arguments | {"kernel_size": 3, "stride": 2}
    return "LegacyPooling2D", window | properties, function, arguments, (32, 64, 112, 112)


# samediff writes these as several nodes, which would keep ONNX Runtime from its own kernels.
_ONNX_BODIES = {
    "lp_pool2d": "y = LpPool <kernel_shape = [3, 3], strides = [2, 2], p = 2> (x)",
    "interpolate": """
        scales = Constant <value = float[5] {1, 1, 2, 2, 2}> ()
        y = Resize <coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">
            (x, , scales)
    """,
}

_OPS = {
    "im2col": (
        *("Im2col", {"kh": 3, "kw": 3, "ph": 1, "pw": 1}),
        *("unfold", {"kernel_size": 3, "padding": 1}),
        (16, 64, 56, 56),
    ),
    "max-pool": _pooling("max_pool2d", {}, type="MAX"),
    "avg-pool": _pooling("avg_pool2d", {}, type="AVG"),
    "pnorm-pool": _pooling("lp_pool2d", {"norm_type": 2}, type="PNORM", extra=2),
    "lrn": (
        *("LocalResponseNormalization", {"depth": 2, "alpha": 0.1, "beta": 0.75, "axis": 1}),
        *("local_response_norm", {"size": 5, "alpha": 0.5, "beta": 0.75}),
        (64, 96, 55, 55),
    ),
    "upsampling3d": (
        *("Upsampling3d", {"scale_d": 2, "scale_h": 2, "scale_w": 2, "ncdhw": True}),
        *("interpolate", {"scale_factor": 2}),
        (4, 32, 32, 32, 32),
    ),
}


def single_ops(backward):
    return {
        f"{name}/channels-{place}": SingleOp(
            f"{name}, channels {place}", *row, backward, channels_last=place == "last"
        )
        for name, row in _OPS.items()
        for place in ("first", "last")
    }
