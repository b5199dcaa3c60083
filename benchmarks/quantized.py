"""A network's 8-bit and 16-bit forms, as ONNX Runtime's own tools write them."""

import logging
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from benchmarks import engines
from benchmarks.whole_networks import Inference
from benchmarks.workload import Workload, noise, relative_error


@dataclass
class Narrowed(Workload):
    network: Inference
    form: str

    @property
    def engines(self):
        if self.form == "QOperator":  # OpenVINO cannot load its QGemm
            return "samediff", "onnxruntime"
        return "samediff", "onnxruntime", "openvino"

    @property
    def title(self):
        return f"{self.network.title}, {self.form}"

    def prepare(self, path):
        """Also notes the float32 answer, and that of ONNX Runtime's plain kernels on this file."""
        import onnxruntime

        logging.disable(logging.WARNING)
        onnxruntime.set_default_logger_severity(3)
        original = Path(path).with_name("float32.onnx")
        self.network.prepare(str(original))
        (self._halve if self.form == "float16" else self._quantize)(original, path)
        plain = onnxruntime.SessionOptions()
        plain.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        sessions = (onnxruntime.InferenceSession(file, plain) for file in (original, path))
        np.save(f"{path}.npy", [session.run(None, self._feeds())[0] for session in sessions])
        original.unlink()

    def start(self, engine, path):
        return engines.ONNX_ENGINES[engine](path, self._feeds())

    def measure(self, engine, path):
        (answer,), figures = super().measure(engine, path)
        if engine == "samediff":  # the peers' 8-bit sums saturate on AVX2, so they would fail
            exact, plain = np.load(f"{path}.npy")
            error, allowed = relative_error(answer, exact), 1.25 * relative_error(plain, exact)
            assert error <= allowed, f"{self.title}: an error of {error:.2g}, above {allowed:.2g}"
        return [], figures

    def _feeds(self, seed=0):
        return {"x": noise(self.network.shape, seed)}

    def _quantize(self, original, path):
        from onnxruntime import quantization

        samples = map(self._feeds, range(2))
        quantization.quantize_static(
            original,
            path,
            SimpleNamespace(get_next=lambda: next(samples, None)),
            quantization.QuantFormat[self.form],
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,  # the peers' fastest on x86
        )

    def _halve(self, original, path):
        import onnx
        from onnxruntime.transformers.float16 import convert_float_to_float16
        from onnxruntime.transformers.onnx_model import OnnxModel

        model = convert_float_to_float16(onnx.load(original), keep_io_types=True)
        OnnxModel.graph_topological_sort(model.graph)
        onnx.save(model, path)
