"""What is timed. `prepare` writes a model file, and `start` sets one of `engines` up to work."""

import shutil
import warnings
from dataclasses import dataclass, replace

import numpy as np

from benchmarks import THREADS, engines


def noise(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


class Workload:
    # How many runs are compared with PyTorch's.
    checked_runs = 1

    def check(self, answers, expected):
        """Raises if the answers, which are lists of arrays, are not PyTorch's."""
        for found, wanted in zip(answers, expected, strict=True):
            assert found.shape == wanted.shape, f"shape {found.shape}, not {wanted.shape}"
            error = np.linalg.norm(found - wanted) / np.linalg.norm(wanted)
            assert error < 1e-4, f"a relative error of {error:.1e}"

    def least_bytes(self, answers):
        """What a run must read and write, or 0 if memory is not what limits it."""
        return 0


@dataclass
class Inference(Workload):
    name: str
    shape: tuple[int, ...]
    engines = ("torch", "samediff", "onnxruntime", "openvino")

    def network(self, path):
        from benchmarks import networks

        return networks.build(self.name)

    def prepare(self, path):
        torch, options = engines.pytorch(), {"input_names": ["x"], "opset_version": 17}
        x = torch.from_numpy(noise(self.shape))
        warnings.simplefilter("ignore", DeprecationWarning)  # its successor needs more packages
        torch.onnx.export(self.network(path), (x,), path, dynamo=False, **options)

    def start(self, engine, path):
        feeds = {"x": noise(self.shape)}
        if engine == "torch":
            return engines.torch_inference(self.network(path), feeds)
        return engines.ONNX_ENGINES[engine](path, feeds)


@dataclass
class Training(Inference):
    target_shape: tuple[int, ...]
    engines = ("torch", "samediff", "torch.compile")
    checked_runs = 3

    def batches(self):
        return [{"x": noise(self.shape), "target": noise(self.target_shape, seed=1)}]

    def start(self, engine, path):
        if engine == "samediff":
            return engines.samediff_training(path, self.batches())
        return engines.torch_training(self.network(path), self.batches(), engine != "torch")

    def check(self, answers, expected):
        super().check(answers, expected)
        # At so low a rate, the losses would be close even if nothing were learnt.
        fall, wanted = (np.sum(losses[0] - losses[-1]) for losses in (answers, expected))
        assert abs(fall / wanted - 1) < 0.02, f"the loss fell by {fall:.3g}, not by {wanted:.3g}"


class FineTuning(Training):
    """A run takes one step at each length. All of MiniLM's weights are trained."""

    checked_runs = 2

    def __init__(self, batch_size, lengths):
        self.batch_size, self.lengths = batch_size, lengths

    def prepare(self, path):
        from huggingface_hub import hf_hub_download

        shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)

    def network(self, path):
        from benchmarks.minilm import MiniLM

        return MiniLM(path)

    def batches(self):
        return [self._batch(length) for length in self.lengths]

    def _batch(self, length):
        rng, shape = np.random.default_rng(length), (self.batch_size, length)
        ends = rng.integers(length // 2, length + 1, (self.batch_size, 1))
        mask = (np.arange(length) < ends).astype(np.int64)
        return {
            "input_ids": rng.integers(1000, 30000, shape) * mask,
            "attention_mask": mask,
            "token_type_ids": np.zeros_like(mask),
            "target": noise((*shape, 384)),
        }


@dataclass
class FoundingOp(Workload):
    """One op of samediff's, and the function of PyTorch's that does the same.

    With `backward`, a run computes both the result and the gradient. With `channels_last`, images
    lie that way in memory, except for ONNX Runtime, which has only the other layout.
    """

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
            slopes, results = graph.calculate_gradients_and_outputs(feeds, ["x"], cotangents=seeds)
            return [self._restored(results[y.name]), self._restored(slopes["x"])]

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

_FOUNDING_OPS = {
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

WORKLOADS = {
    "infer/resnet": Inference("resnet", (1, 3, 224, 224)),
    "infer/mobilenet": Inference("mobilenet", (1, 3, 224, 224)),
    "infer/encoder": Inference("encoder", (1, 128, 384)),
    "infer/mlp": Inference("mlp", (1, 784)),
    "train/resnet": Training("resnet", (8, 3, 128, 128), (8, 1000)),
    "train/mobilenet": Training("mobilenet", (8, 3, 128, 128), (8, 1000)),
    "train/encoder": Training("encoder", (8, 64, 384), (8, 64, 384)),
    "train/mlp": Training("mlp", (32, 784), (32, 10)),
    "train/minilm": FineTuning(batch_size=8, lengths=(19, 64, 33, 48)),
    **{
        f"{direction}/{name}/{layout}": FoundingOp(
            *row, direction == "backward", layout == "channels-last"
        )
        for direction, backward in (("forward", False), ("backward", True))
        for name, row in _FOUNDING_OPS.items()
        for layout, channels_last in (("channels-first", False), ("channels-last", True))
    },
}
