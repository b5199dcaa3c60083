"""What `samediff finetune` does for a language model that generates."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import numpy as np

import samediff
from samediff.backends.options import BackendName
from samediff.cli.terminal import counted, note, print_table, working
from samediff.core.errors import UnsupportedError
from samediff.language.tuning.data_files import PLAIN_SUFFIXES, read_records, read_text
from samediff.language.tuning.examples import Encoded, fitted

DEFAULT_LENGTH = 1024


class Lesson(NamedTuple):
    """The examples to train on, and those that are held out."""

    training: list[Encoded]
    held_out: list[Encoded]

    @classmethod
    def read(
        cls, model: samediff.LanguageModel, path: Path, length: int | None, share: float, seed: int
    ) -> Lesson:
        length = min(filter(None, (length or DEFAULT_LENGTH, model.context_length)))
        with working(f"Reading {path}"):
            if path.suffix.lower() in PLAIN_SUFFIXES:
                examples = model._encoder.windows(read_text(path).strip(), length)
            else:
                examples = model._encoded((f"{path}, line {n}", x) for n, x in read_records(path))
        examples = fitted(examples, length)
        tokens, learned = sum(len(x.ids) for x in examples), sum(x.counts.sum() for x in examples)
        note(
            f"Data: {counted(len(examples), 'example')} of {counted(tokens, 'token')}, "
            f"of which {learned:,} count in the loss"
        )
        count = min(max(round(share * len(examples)), share > 0), len(examples) - 1)
        held = set(np.random.default_rng(seed).permutation(len(examples))[:count].tolist())
        note(f"Holding out {count:,} for validation, and training on {len(examples) - count:,}")
        return cls(*([x for i, x in enumerate(examples) if (i in held) == side] for side in (0, 1)))


def decoder_at(path: Path, threads: int | None, backend: BackendName) -> samediff.LanguageModel:
    try:
        with working(f"Loading {path}"):
            return samediff.LanguageModel(path, threads=threads, backend=backend)
    except UnsupportedError as error:
        if "no 'logits'" not in error.reason:
            raise
        advice = "To tune an encoder as a classifier, give the data a 'text' and a 'label'."
        raise UnsupportedError(f"{error.reason} {advice}", str(path)) from None


def choose_weights(model: samediff.LanguageModel, rank: int | None, seed: int) -> None:
    """Adapters of this rank or, without one, the weights themselves."""
    with working("Finding the layers"):
        if rank:
            weights = model._tuner.adapt_linear_layers(rank, seed)
        else:
            weights = model.graph.make_trainable()
    kind = f"{counted(len(weights) // 2, 'adapter')} of rank {rank}" if rank else "all weights"
    note(f"Training {sum(w.value.size for w in weights):,} parameters, in {kind}")


def print_losses(history: samediff.History) -> None:
    columns = {"loss": "training loss", "validation_loss": "held-out loss"}
    shown = [key for key in columns if all(key in record for record in history.records)]
    rows = [
        (number, *(f"{record[key]:.4f}" for key in shown))
        for number, record in enumerate(history.records, 1)
    ]
    print_table([("epoch", *map(columns.get, shown)), *rows])
