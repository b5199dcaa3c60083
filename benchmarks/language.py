"""SmolLM2-135M-Instruct: generating tokens, and a step of LoRA."""

import json
import time
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import count, islice
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks import THREADS, engines
from benchmarks.measuring import Figures, peak_megabytes
from benchmarks.workload import Workload

_PROMPT, _NEW, _PERIOD, _TURNS = 128, 32, 16, 4
_BATCH, _RANK, _RATE = 4, 8, 1e-4


def _repeating(length, seed):
    """Any form of the model goes on with most such patterns, so its answers can be checked."""
    return np.resize(np.random.default_rng(seed).integers(1000, 9000, _PERIOD), length).tolist()


@dataclass
class Export(Workload):
    folder: Path

    @property
    def title(self):
        return f"`{self.folder.name}`"

    def prepare(self, path):
        """The folder is used where it lies."""


class Generation(Export):
    """Each prompt is new, so that no engine can reuse its cache of keys and values."""

    @property
    def engines(self):
        optional = {
            "genai": ("onnxruntime_genai", "genai_config.json"),
            "llama.cpp": ("llama_cpp", "model.gguf"),
        }
        present = [
            engine
            for engine, (module, file) in optional.items()
            if find_spec(module) and (self.folder / file).exists()
        ]
        return "samediff", "onnxruntime", *present

    @property
    def rows(self):
        return [f"{self.title}, a prompt of {_PROMPT}", f"{self.title}, each token after it"]

    def measure(self, engine, path):
        stream, turns, followed = _STREAMS[engine](self.folder), [], []
        for seed in range(1 + _TURNS):
            ids, start = _repeating(_PROMPT + _NEW, seed), time.perf_counter()
            timed = [(token, time.perf_counter()) for token in islice(stream(ids[:_PROMPT]), _NEW)]
            tokens, ends = zip(*timed)
            followed.extend(np.equal(tokens, ids[_PROMPT:]))
            turns.append((ends[0] - start, (ends[-1] - ends[0]) / (_NEW - 1)))
        assert np.mean(followed) > 0.5, f"{engine} does not go on with the patterns"
        return [], [Figures(median(seconds), peak_megabytes()) for seconds in zip(*turns[1:])]


def _samediff_stream(folder):
    import samediff

    model = samediff.LanguageModel(folder, threads=THREADS)
    return lambda ids: model.stream(ids, max_new_tokens=_NEW)


def _onnxruntime_stream(folder):
    session = engines.onnxruntime_session(folder / "model.onnx")
    inputs = {x.name: x.shape for x in session.get_inputs()}
    pasts = [name for name in inputs if name.startswith("past_key_values")]
    wanted = ["logits", *(name.replace("past_key_values", "present") for name in pasts)]

    def stream(ids):
        cache = [np.zeros((1, inputs[name][1], 0, 64), np.float32) for name in pasts]
        for length in count(len(ids)):
            feeds = {
                "input_ids": np.array([ids]),
                "attention_mask": np.ones((1, length), np.int64),
                "position_ids": np.arange(length - len(ids), length)[None],
                **dict(zip(pasts, cache)),
            }
            logits, *cache = session.run(wanted, {name: feeds[name] for name in inputs})
            yield from (ids := [int(logits[0, -1].argmax())])

    return stream


def _genai_stream(folder):
    import onnxruntime_genai as genai

    config, threads = genai.Config(str(folder)), {"intra_op_num_threads": THREADS}
    config.overlay(json.dumps({"model": {"decoder": {"session_options": threads}}}))
    model = genai.Model(config)

    def stream(ids):
        settings = genai.GeneratorParams(model)
        settings.set_search_options(do_sample=False, max_length=len(ids) + _NEW)
        generator = genai.Generator(model, settings)
        generator.append_tokens(ids)
        while True:
            generator.generate_next_token()
            yield int(generator.get_next_tokens()[0])

    return stream


def _llama_cpp_stream(folder):
    import llama_cpp

    threads = {"n_threads": THREADS, "n_threads_batch": THREADS}
    model = llama_cpp.Llama(str(folder / "model.gguf"), verbose=False, **threads)

    def stream(ids):
        model.reset()
        while True:
            model.eval(ids)
            last = llama_cpp.llama_get_logits_ith(model.ctx, -1)
            yield from (ids := [int(np.ctypeslib.as_array(last, [model.n_vocab()]).argmax())])

    return stream


_STREAMS = {
    "samediff": _samediff_stream,
    "onnxruntime": _onnxruntime_stream,
    "genai": _genai_stream,
    "llama.cpp": _llama_cpp_stream,
}


class LoraStep(Export):
    """Adapters on every linear layer but the head, beside PyTorch on the float32 weights."""

    engines = ("torch", "samediff")
    checked_runs = 2
    tolerance = 0.1  # rounding the weights to 4 bits moves the loss by some per cent

    def prepare(self, path):
        from benchmarks import smollm

        smollm.download()

    def start(self, engine, path):
        ids = np.random.default_rng(0).integers(1000, 9000, (_BATCH, _PROMPT))
        step = self._in_torch(ids) if engine == "torch" else self._in_samediff(ids.tolist())
        return lambda: [np.array([step()])]

    def check(self, answers, expected):
        super().check(answers, expected)
        assert answers[-1] < answers[0], f"the loss went from {answers[0]} to {answers[-1]}"

    def _in_samediff(self, examples):
        import samediff

        model, updater = samediff.LanguageModel(self.folder, threads=THREADS), samediff.AdamW(_RATE)
        model.graph.add_lora("*_proj*", rank=_RANK)
        options = {"batch_size": _BATCH, "updater": updater, "progress": False}
        return lambda: model.fit(examples, **options)["loss"][-1]

    def _in_torch(self, ids):
        from benchmarks.smollm import SmolLM

        torch = engines.pytorch()
        model, ids = SmolLM(_RANK), torch.from_numpy(ids)
        optimizer = torch.optim.AdamW(model.adapters(), _RATE, fused=True)

        def step():
            optimizer.zero_grad()
            (loss := model.loss(ids)).backward()
            optimizer.step()
            return loss.item()

        return step
