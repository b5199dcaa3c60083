"""Labelled texts for an encoder, and a head for an encoder that has none."""

from __future__ import annotations

import unicodedata
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from samediff.core.dtypes import FLOAT32
from samediff.core.errors import FileError, UnsupportedError, some_quoted
from samediff.graph.graph import Graph
from samediff.graph.inference import located
from samediff.graph.variable import SDVariable
from samediff.language.folder import ModelFolder
from samediff.language.tokenizer import Tokenizer
from samediff.language.tuning.data_files import PLAIN_SUFFIXES, Records, read_records
from samediff.language.tuning.examples import Padded
from samediff.training.classifiers.datasets import Examples, Rows
from samediff.training.classifiers.head import class_count

# BERT's. RoBERTa's settings count two positions more than it can take.
_USUAL_LENGTH = 512
_HIDDEN_STATES = ("last_hidden_state", "token_embeddings")


def labelled_records(path: Path) -> Records | None:
    """Those of a file of text, if they have labels."""
    if path.suffix.lower() in PLAIN_SUFFIXES:
        return None
    records = read_records(path)
    return records if "label" in records[0][1] else None


def labelled_texts(
    path: Path, folder: ModelFolder, inputs: Sequence[SDVariable], max_length: int | None = None
) -> Examples:
    """The examples for an encoder's `inputs`."""
    if (records := labelled_records(path)) is None:
        raise FileError("a classifier needs the columns 'text' and 'label'.", str(path))
    if not is_encoder(inputs):
        raise UnsupportedError(
            f"a 'label' column is for an encoder such as BERT, but the model takes "
            f"{some_quoted(x.name for x in inputs)}. To teach a decoder, use 'prompt' and "
            "'completion'."
        )
    columns = encoder_inputs(records, path, folder, inputs, max_length)
    return Examples(columns, *_numbered(records, path))


def is_encoder(inputs: Sequence[SDVariable]) -> bool:
    return {"input_ids"} == {x.name for x in inputs} - {"attention_mask", "token_type_ids"}


def encoder_inputs(
    records: Records,
    path: Path,
    folder: ModelFolder,
    inputs: Sequence[SDVariable],
    max_length: int | None = None,
) -> dict[str, Rows]:
    """What each of an encoder's `inputs` takes for the records' texts."""
    fixed = next((n for x in inputs for n in (x.shape or ())[1:] if isinstance(n, int)), 0)
    length = min(filter(None, (max_length or _USUAL_LENGTH, folder.context_length, fixed)))
    tokenizer, texts = Tokenizer(folder), []
    for line, record in records:
        with located(f"{path}, line {line}"):
            texts.append(tokenizer.encode(record["text"], control_tokens=False))
    if count := sum(len(ids) > length for ids in texts):
        warning = f"{count:,} of {len(texts):,} examples are too long, and are cut to {length:,}"
        warnings.warn(f"{warning} tokens.", stacklevel=2)
    # The last token closes the text.
    cut = [np.array([*ids[:-1][: length - 1], *ids[-1:]]) for ids in texts]
    fillers = {"attention_mask": np.ones_like, "token_type_ids": np.zeros_like}
    columns = {
        x.name: Padded([fillers.get(x.name, np.asarray)(ids).astype(x.dtype) for ids in cut], fixed)
        for x in inputs
    }
    return {name: Rows(x, np.arange(len(records)), None) for name, x in columns.items()}


def add_missing_head(graph: Graph) -> bool:
    """Whether the model had no class scores, and now gives some from its mean hidden state."""
    outputs = {y.name: y for y in graph.outputs}
    states = next((outputs[name] for name in _HIDDEN_STATES if name in outputs), None)
    if states is None and not any(map(class_count, outputs.values())):
        raise UnsupportedError(
            f"a 'label' column is for an encoder, but the model gives {some_quoted(outputs)}, and "
            "neither class scores nor hidden states. To teach a decoder, name the columns 'prompt' "
            "and 'completion'."
        )
    if states is None or class_count(outputs.get("logits", states)):
        return False
    weights = graph["attention_mask" if "attention_mask" in graph else "input_ids"]
    weights = (weights > 0).cast_to(FLOAT32).expand_dims(-1)
    mean = (states.cast_to(FLOAT32) * weights).sum(1) / weights.sum(1)
    # It is resized to the classes as any other head is.
    w = graph.var(graph.unused_name("classifier.weight"), shape=(mean.fixed_dim(1), 2))
    bias = graph.var(graph.unused_name("classifier.bias"), shape=2)
    graph.outputs = [(mean @ w + bias).rename(graph.unused_name("logits"))]
    return True


def _numbered(records: Records, path: Path) -> tuple[np.ndarray, list[str]]:
    names, spellings = [], dict[str, str]()
    for line, record in records:
        name = record["label"].strip()
        whole = name.removesuffix(".0")  # as a data frame with a gap writes its integers
        names.append(name := whole if whole.isdecimal() else name)
        plain = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
        if (first := spellings.setdefault(plain, name)) != name:
            reason = f"its label is {name!r}, and an earlier one {first!r}. Spell them alike."
            raise FileError(reason, f"{path}, line {line}")
    classes = sorted(sorted(set(names)), key=int if all(map(str.isdecimal, names)) else None)
    numbers = {name: number for number, name in enumerate(classes)}
    return np.array([numbers[name] for name in names]), classes
