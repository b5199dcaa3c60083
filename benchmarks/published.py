"""Models as their makers publish them, on Hugging Face or inside a Python package."""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import engines
from benchmarks.workload import Workload, noise


@dataclass
class Published(Workload):
    """A run is one call at each of two sizes, so that no engine can specialise on one."""

    title: str
    source: str
    file: str
    feeds: Callable
    sizes: tuple
    tolerance: float = 1e-3
    engines = ("onnxruntime", "samediff")

    def prepare(self, path):
        if "/" in self.source:
            from huggingface_hub import hf_hub_download

            shutil.copyfile(hf_hub_download(self.source, self.file), path)
            return
        with tempfile.TemporaryDirectory() as folder:
            options = ["--quiet", "--no-deps", "--no-compile", "--only-binary=:all:"]
            pip = [sys.executable, "-m", "pip", "install", *options, "--target", folder]
            subprocess.run([*pip, self.source], check=True)
            shutil.copyfile(Path(folder, self.file), path)

    def start(self, engine, path):
        calls, feeds = [self.feeds(*size) for size in self.sizes], {}
        run = engines.ONNX_ENGINES[engine](path, feeds)

        def run_each():
            for call in calls:
                feeds.update(call)
                yield run()[0]

        return lambda: list(run_each())

    def check(self, answers, expected):
        # The probability of something absent is near 0, where only an absolute error has a meaning.
        super().check(*([np.append(y, 1) for y in each] for each in (answers, expected)))


def _integers(low, high, *shape):
    return np.random.default_rng(0).integers(low, high, shape)


def _sentences(batch, length):
    ids = _integers(1000, 30000, batch, length)
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}


def _phonemes(batch, length):
    without_noise = np.float32([0, 1, 0])
    ids, lengths = _integers(14, 40, batch, length), np.full(batch, length)
    ids[:, 1::2] = 0  # Piper pads between phonemes
    return {"input": ids, "input_lengths": lengths, "scales": without_noise}


def _pictures(batch, height, width):
    return {"x": noise((batch, 3, height, width))}


def _sound_chunks(batch, rate):
    state = np.zeros((2, batch, 128), np.float32)
    return {"input": noise((batch, rate * 36 // 1000)) / 10, "state": state, "sr": np.array(rate)}


def _sound_sequence(chunks):
    state = np.zeros((1, 1, 128), np.float32)
    return {"input": noise((chunks, 576)) / 10, "h": state, "c": state}


def _files(batch):
    return {"bytes": _integers(32, 127, batch, 2048).astype(np.int32)}


_minilm = partial(
    Published, source="Xenova/all-MiniLM-L6-v2", feeds=_sentences, sizes=((1, 12), (3, 40))
)
_OCR, _SILERO = "rapidocr==3.10.0", "silero-vad==6.3"

PUBLISHED = {
    "silero": Published(
        *("Silero voice detection", _SILERO, "silero_vad/data/silero_vad.onnx"),
        *(_sound_chunks, ((1, 16000), (3, 8000))),
    ),
    "silero-sequence": Published(
        *("Silero, LSTM over a sequence", _SILERO, "silero_vad/data/silero_vad_16k_sequence.onnx"),
        *(_sound_sequence, ((4,), (30,))),
    ),
    "ocr-direction": Published(
        *("PP-OCR direction", _OCR, "rapidocr/models/ch_ppocr_mobile_v2.0_cls_mobile.onnx"),
        *(_pictures, ((1, 48, 192), (4, 48, 128))),
    ),
    "ocr-detection": Published(
        *("PP-OCR detection", _OCR, "rapidocr/models/PP-OCRv6_det_small.onnx"),
        *(_pictures, ((1, 128, 160), (2, 192, 256))),
    ),
    "magika": Published(
        "Magika", "magika==1.0.3", "magika/models/standard_v3_3/model.onnx", _files, ((1,), (3,))
    ),
    "piper": Published(
        *("Piper speech synthesis", "rhasspy/piper-voices"),
        *("en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx", _phonemes, ((1, 21), (2, 45))),
    ),
    "minilm": _minilm("MiniLM", file="onnx/model.onnx"),
    # One activation that rounds the other way moves all that follow it.
    "minilm-int8": _minilm("MiniLM, 8-bit", file="onnx/model_quantized.onnx", tolerance=0.15),
}
