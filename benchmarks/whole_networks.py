"""Whole networks that PyTorch defines and exports, in inference and in training."""

import shutil
import warnings
from dataclasses import dataclass

import numpy as np

from benchmarks import engines
from benchmarks.workload import Workload, noise


@dataclass
class Inference(Workload):
    title: str
    name: str
    shape: tuple[int, ...]
    engines = ("torch", "samediff", "onnxruntime", "openvino")

    def network(self, path):
        from benchmarks import networks

        return networks.build(self.name)

    def prepare(self, path, dynamic_batch=False):
        torch, options = engines.pytorch(), {"input_names": ["x"], "opset_version": 17}
        options["dynamic_axes"] = {"x": {0: "batch"}} if dynamic_batch else None
        x = torch.from_numpy(noise(self.shape))
        warnings.simplefilter("ignore")  # this exporter is deprecated, but needs no more packages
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

    def __init__(self, title, batch_size, lengths):
        self.title, self.batch_size, self.lengths = title, batch_size, lengths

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
