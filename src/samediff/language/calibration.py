"""Turns a file of text into the inputs on which a model is quantised."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from samediff.core.dtypes import Array
from samediff.core.errors import FeedError, UnsupportedError
from samediff.graph.graph import Graph
from samediff.graph.inference import located
from samediff.language.folder import ModelFolder
from samediff.language.signature import KEPT_LOGITS, Signature
from samediff.language.tokenizer import Tokenizer
from samediff.language.tuning.classifier import encoder_inputs, is_encoder
from samediff.language.tuning.data_files import PLAIN_SUFFIXES, Records, read_records, read_text
from samediff.language.tuning.examples import Encoder
from samediff.quantizing.samples import LEAST_EXAMPLES
from samediff.training.data import Data

_LONGEST_WINDOW, _SHORTEST_WINDOW = 512, 16


def text_inputs(path: Path, folder: ModelFolder, graph: Graph) -> Data:
    """A decoder reads all the text as one, in windows. An encoder reads each line or record."""
    tokenizer, is_plain = Tokenizer(folder), path.suffix.lower() in PLAIN_SUFFIXES
    records: Records = [(1, {"text": read_text(path).strip()})] if is_plain else read_records(path)
    if signature := _signature_of_decoder(graph, folder, tokenizer):
        encoder, parts = Encoder(lambda: tokenizer, folder.end_ids), []
        for line, record in records:
            with located(f"{path}, line {line}"):
                parts += [example.ids for example in encoder.encode(record)]
        opening = tokenizer.encode("")
        return _windows(np.concatenate(parts), opening, signature, graph, folder.context_length)
    if is_plain:
        lines = enumerate(read_text(path).splitlines(), 1)
        records = [(number, {"text": line.strip()}) for number, line in lines if line.strip()]
    for line in (line for line, record in records if "text" not in record):
        raise FeedError("an encoder takes a 'text', and no chat or prompt.", f"{path}, line {line}")
    return encoder_inputs(records, path, folder, graph.inputs)


def _signature_of_decoder(
    graph: Graph, folder: ModelFolder, tokenizer: Tokenizer
) -> Signature | None:
    try:
        signature = Signature.of(graph, folder.config)
    except UnsupportedError:
        if is_encoder(graph.inputs):
            return None
        raise
    # An encoder may score each token too, but its texts have a closing token.
    is_closed = len(tokenizer.encode("")) > 1
    return None if is_closed and is_encoder(graph.inputs) else signature


def _windows(
    ids: Array, opening: list[int], signature: Signature, graph: Graph, context: int | None
) -> Iterator[dict[str, Array]]:
    """Each has the `opening` tokens with which the model expects a text to begin."""
    length = min(_LONGEST_WINDOW, context or _LONGEST_WINDOW, len(ids) // LEAST_EXAMPLES)
    if isinstance(fixed := (graph[signature.ids].shape or [None])[-1], int):
        length = fixed
    elif length < min(_SHORTEST_WINDOW, context or _SHORTEST_WINDOW):
        raise FeedError(
            f"the data has too few tokens: {len(ids):,}. Give at least "
            f"{LEAST_EXAMPLES * _SHORTEST_WINDOW}, and better some twenty thousand."
        )
    starts = np.random.default_rng(0).permutation(len(ids) // length) * length
    rows = (np.array([[*opening, *ids[start : start + length]][:length]]) for start in starts)
    return (_without_past(signature, row) for row in rows)


def _without_past(signature: Signature, ids: Array) -> dict[str, Array]:
    feeds = {state.past: state.empty(len(ids)) for state in signature.states}
    given = {signature.ids: ids, signature.mask: np.ones_like(ids)}
    given[signature.positions] = np.indices(ids.shape)[1]
    for name, (dtype, rank) in signature.inputs.items():
        if name not in feeds:
            is_switch = name in (signature.cache_switch, *KEPT_LOGITS)
            zeros = np.zeros((1,) * rank if is_switch else ids.shape)
            feeds[name] = given.get(name, zeros).astype(dtype)
    return feeds
