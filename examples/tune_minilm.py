"""Tunes MiniLM with low-rank adapters to tell which Python package a docstring comes from.

    python examples/tune_minilm.py

The texts are read from Python's own library. minilm-tuned.onnx is written to the current folder.
"""

import ast
import json
import re
import sysconfig
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

import samediff

MODEL = "Xenova/all-MiniLM-L6-v2"
PACKAGES = ["asyncio", "email", "importlib", "logging", "unittest"]
EACH, HELD_OUT, TOKENS, BATCH_SIZE, EPOCHS = 130, 170, 24, 16, 3


def docstrings(package):
    files = Path(sysconfig.get_path("stdlib"), package).glob("*.py")
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_bytes())))
    found = (ast.get_docstring(n) for n in nodes if isinstance(n, ast.FunctionDef | ast.ClassDef))
    return sorted({" ".join(text.split()[:12]) for text in found if text})


def word_pieces(text, vocabulary):
    """BERT's tokens for ASCII text: each word is cut into the longest pieces that it knows."""
    pieces = []
    for rest in re.findall(r"[a-z0-9]+|[!-~]", text.lower()):
        while rest not in vocabulary:
            end = next(n for n in range(len(rest), 0, -1) if rest[:n] in vocabulary)
            pieces.append(rest[:end])
            rest = "##" + rest[end:]
        pieces.append(rest)
    return pieces


def examples(rng):
    texts = [text for name in PACKAGES for text in rng.choice(docstrings(name), EACH, False)]
    tokenizer = json.loads(Path(hf_hub_download(MODEL, "tokenizer.json")).read_bytes())
    vocabulary = tokenizer["model"]["vocab"]
    ids = np.zeros((len(texts), TOKENS), np.int64)  # 0 is padding
    for row, text in zip(ids, texts):
        tokens = ["[CLS]", *word_pieces(text, vocabulary)[: TOKENS - 2], "[SEP]"]
        row[: len(tokens)] = [vocabulary[token] for token in tokens]
    order = rng.permutation(len(texts))
    return {
        "input_ids": ids[order],
        "attention_mask": (ids[order] > 0).astype(np.int64),
        "token_type_ids": np.zeros_like(ids),
        "package": order // EACH,
    }


def add_classifier(graph):
    """A linear layer on the mean of the tokens' vectors."""
    mask = graph["attention_mask"].cast_to("float32").expand_dims(-1)
    sentences = (graph["last_hidden_state"] * mask).sum(1) / mask.sum(1)
    head = graph.var("head", np.zeros((384, len(PACKAGES)), np.float32))
    graph.outputs = [sentences.mmul(head, name="logits")]
    labels = graph.placeholder("package", (None,), "int64")
    return graph.loss.sparse_softmax_cross_entropy(graph["logits"], labels).mean()


if __name__ == "__main__":
    data = examples(np.random.default_rng(0))
    held_out = {name: array[:HELD_OUT] for name, array in data.items()}
    training = {name: array[HELD_OUT:] for name, array in data.items()}

    graph = samediff.load(hf_hub_download(MODEL, "onnx/model.onnx"))
    adapters = graph.add_lora(["*/query/*", "*/value/*"], rank=8)
    print(f"{sum(x.value.size for x in adapters):,} parameters in {len(adapters) // 2} adapters")
    rate = samediff.CosineSchedule(5e-3, EPOCHS * len(training["package"]) // BATCH_SIZE)
    graph.training_config = samediff.TrainingConfig(add_classifier(graph), samediff.AdamW(rate))
    graph.fit(training, EPOCHS, BATCH_SIZE, validation=held_out, progress=True)
    graph.save("minilm-tuned.onnx")  # the adapters are merged into the weights

    evaluation = samediff.Evaluation(class_names=PACKAGES)
    print(samediff.load("minilm-tuned.onnx").evaluate(held_out, evaluation).stats())
