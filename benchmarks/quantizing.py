"""What `samediff quantize` loses, beside the best of ONNX Runtime's quantisers."""

import contextlib
import io
import logging
import pydoc_data.topics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from benchmarks import THREADS
from benchmarks.measuring import apart
from benchmarks.published import PUBLISHED, Published
from benchmarks.racing import prepared, row
from benchmarks.workload import relative_error

_SEEN, _UNSEEN = 64, 256
_WINDOW, _WINDOWS = 256, 8
# Python's language reference, which comes with the interpreter.
_PROSE = " ".join(" ".join(dict.fromkeys(pydoc_data.topics.topics.values())).split())


class Result(NamedTuple):
    error: float
    size: int
    seconds: float


@dataclass
class Accuracy:
    """Every file is judged in ONNX Runtime, on samples that no quantiser has seen."""

    workloads: dict

    def lines(self, group, names, options):
        yield row("Model", "samediff", "ONNX Runtime", "Ratio", "Size", "Time", "Seconds to make")
        yield row("---", *["---:"] * 6)
        ratios = []
        for name in names:
            workload = self.workloads[name]
            with tempfile.TemporaryDirectory() as work:
                path = prepared(f"{group}/{name}", workload)
                ours, theirs, took = apart(workload.compare, Path(path), Path(work))
            ratios.append(theirs.error / ours.error)
            shares = (f"{a / b:.2f}" for a, b in zip(ours[1:], theirs[1:]))
            errors = (f"{result.error:.3f}" for result in (ours, theirs))
            yield row(workload.title, *errors, f"{ratios[-1]:.1f}", *shares, f"{took:.0f}")
        if len(ratios) > 1:
            yield row("Geometric mean", "", "", f"**{geometric_mean(ratios):.1f}**", "", "", "")


def _quantize(*arguments):
    """The seconds that the command takes."""
    command = [sys.executable, "-m", "samediff", "quantize", *arguments, "--threads", THREADS]
    start = time.perf_counter()
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


@dataclass
class EightBits:
    model: Published
    samples: Callable
    methods: tuple = ("MinMax", "Percentile")

    @property
    def title(self):
        return f"{self.model.title}, 8 bits"

    def prepare(self, path):
        self.model.prepare(path)

    def compare(self, path, work):
        samples = self.samples(_SEEN + _UNSEEN)
        seen, unseen = samples[:_SEEN], samples[_SEEN:]
        expected = _outputs(_session(path), unseen)

        def judged(file, is_literal=False):
            session = _session(file)
            found = _outputs(_session(file, is_literal), unseen)
            seconds = _seconds(lambda: session.run(None, unseen[0]))
            return Result(relative_error(found, expected), file.stat().st_size, seconds)

        np.savez(work / "data.npz", **{k: np.concatenate([x[k] for x in seen]) for k in seen[0]})
        took = _quantize(path, work / "data.npz", "-o", work / "ours.onnx")
        theirs = [judged(_by_peer(path, work, seen, method), True) for method in self.methods]
        return judged(work / "ours.onnx"), min(theirs), took


def _outputs(session, samples):
    return np.concatenate([session.run(None, feeds)[0] for feeds in samples])


def _session(path, is_literal=False):
    """A literal one computes each node as written, so the peer's sums do not saturate."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    if is_literal:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options)


def _seconds(run):
    """On one thread and in CPU time, since the two files are not timed side by side."""
    return min(timeit.repeat(run, timer=time.process_time, number=4, repeat=10))


def _by_peer(path, work, samples, method):
    """With a scale for each channel, once batch norms are folded."""
    import onnx
    import onnxruntime
    from onnxruntime import quantization

    logging.disable(logging.WARNING)
    onnxruntime.set_default_logger_severity(3)
    folded, target, feeds = work / "folded.onnx", work / f"{method}.onnx", iter(samples)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(folded)
    model = onnx.version_converter.convert_version(onnx.load(path), 13)
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    if method == "dynamic":
        quantization.quantize_dynamic(folded, target, per_channel=True)
        return target
    with contextlib.redirect_stdout(io.StringIO()):
        quantization.quantize_static(
            folded,
            target,
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            op_types_to_quantize=["Conv", "MatMul", "Gemm", "Gather"],
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            calibrate_method=quantization.CalibrationMethod[method],
        )
    return target


@dataclass
class FourBits:
    """The peer is the file of GenAI's builder, whose attention is fused and so quicker."""

    original: Path
    peer: Path
    title = "SmolLM2, 4 bits"

    def prepare(self, path):
        """The folders are used where they lie."""

    def compare(self, path, work):
        import samediff

        (work / "text.txt").write_text(_PROSE[: len(_PROSE) // 2])
        took = _quantize(self.original, work / "text.txt", "-o", work / "ours", "--bits", 4)
        ids = samediff.LanguageModel(self.original).encode(_PROSE)[-_WINDOW * _WINDOWS :]
        windows = np.reshape(ids, (_WINDOWS, 1, _WINDOW))
        expected = list(map(_log_probabilities(self.original), windows))

        def judged(folder):
            run = _log_probabilities(folder)
            error = np.mean(
                [np.exp(p) * (p - run(x)) for p, x in zip(expected, windows)], dtype="f8"
            )
            size = sum(file.stat().st_size for file in folder.glob("model.onnx*"))
            seconds = _seconds(lambda: run(windows[0, :, :1]))
            return Result(error * expected[0].shape[-1], size, seconds)

        return judged(work / "ours"), judged(self.peer), took


def _log_probabilities(folder):
    session = _session(folder / "model.onnx")

    def run(ids):
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        feeds["position_ids"] = np.indices(ids.shape)[1]
        fed = {
            x.name: feeds[x.name] if x.name in feeds else np.zeros((1, x.shape[1], 0, 64), "f4")
            for x in session.get_inputs()
        }
        (logits,) = session.run(["logits"], fed)
        logits -= logits.max(-1, keepdims=True)
        return logits - np.log(np.exp(logits).sum(-1, keepdims=True))

    return run


def four_bits(folders):
    """If there is an export of each kind among them."""
    by_builder = {(folder / "genai_config.json").exists(): folder for folder in folders}
    return {"smollm": FourBits(by_builder[False], by_builder[True])} if len(by_builder) > 1 else {}


def _printed(count, height, width, turned_share):
    """Lines of prose on grainy paper, from -1 to 1."""
    from PIL import Image, ImageDraw, ImageFont

    rng, samples = np.random.default_rng(0), []
    for _ in range(count):
        page, size = (
            Image.new("L", (width, height), int(rng.integers(170, 250))),
            rng.integers(18, 34),
        )
        for top in range(4, height - size, 2 * size):
            words, ink = _PROSE[rng.integers(len(_PROSE) - 30) :][:30], int(rng.integers(90))
            ImageDraw.Draw(page).text((4, top), words, ink, ImageFont.load_default(size))
        pixels = np.asarray(page.rotate(180 * (rng.random() < turned_share))) / 127.5 - 1
        samples.append({"x": np.float32(pixels + rng.normal(0, 0.04, (1, 3, height, width)))})
    return samples


def _lines(count):
    return _printed(count, 48, 192, 0.5)


def _pages(count):
    return _printed(count, 128, 160, 0)


def _passages(count):
    from huggingface_hub import hf_hub_download

    from samediff.language.folder import ModelFolder
    from samediff.language.tokenizer import Tokenizer

    file = Path(hf_hub_download(PUBLISHED["minilm"].source, "tokenizer.json"))
    tokenizer = Tokenizer(ModelFolder(file.parent, file))
    starts = np.linspace(0, len(_PROSE) - 900, count).astype(int)
    texts = (tokenizer.encode(_PROSE[start : start + 900]) for start in starts)
    rows = (np.array([[*ids[:63], ids[-1]]]) for ids in texts)
    return [{"input_ids": x, "attention_mask": 0 * x + 1, "token_type_ids": 0 * x} for x in rows]


EIGHT_BITS = {
    "ocr-direction": EightBits(PUBLISHED["ocr-direction"], _lines),
    "ocr-detection": EightBits(PUBLISHED["ocr-detection"], _pages),
    "minilm": EightBits(PUBLISHED["minilm"], _passages, ("MinMax", "Percentile", "dynamic")),
}
