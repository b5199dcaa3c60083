"""What the inputs and outputs of a decoder's graph are for."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from samediff.core.dtypes import Array
from samediff.core.errors import UnsupportedError, some_quoted
from samediff.graph.graph import Graph
from samediff.graph.variable import SDVariable
from samediff.language.folder import ENCODER_DECODER

_PAST = re.compile(r"^past(_key_values)?")
KEPT_LOGITS = ("num_logits_to_keep", "logits_to_keep")


@dataclass(frozen=True)
class State:
    """An input that takes what an output gave in the step before, such as a layer's keys."""

    past: str
    present: str
    dtype: np.dtype[Any]
    # Before the first step. None stands for the batch.
    empty_shape: tuple[int | None, ...]
    # The axis that has an entry for each token, if one does.
    axis: int | None

    def empty(self, batch: int) -> Array:
        return np.zeros([batch if size is None else size for size in self.empty_shape], self.dtype)


@dataclass(frozen=True)
class Signature:
    """The names of a decoder's inputs and outputs. Those that it lacks are None."""

    ids: str
    logits: str
    mask: str | None
    positions: str | None
    # What tells a merged decoder whether there is a past.
    cache_switch: str | None
    states: tuple[State, ...]
    # The inputs that always take zeros, such as the kinds of the tokens.
    zeros: tuple[str, ...]
    inputs: Mapping[str, tuple[np.dtype[Any], int]]

    @classmethod
    def of(cls, graph: Graph, config: Mapping[str, Any]) -> Signature:
        inputs = {x.name: x for x in graph.inputs}
        outputs = [y.name for y in graph.outputs]
        if any("encoder" in name or name == "decoder_input_ids" for name in inputs):
            raise UnsupportedError(ENCODER_DECODER)
        ids = "input_ids" if "input_ids" in inputs or len(inputs) != 1 else next(iter(inputs))
        if ids not in inputs or inputs[ids].dtype.kind not in "iu":
            raise UnsupportedError(
                f"it is no language model: it takes {some_quoted(inputs)}, and not 'input_ids'."
            )
        logits = "logits" if "logits" in outputs else outputs[0]
        if "hidden_state" in logits or len(graph[logits].shape or "any") != 3:
            raise UnsupportedError(
                f"it gives {some_quoted(outputs)}, and no 'logits' for each token, so it cannot "
                "generate. Export it for the task text-generation-with-past."
            )
        states = tuple(
            _state(x, present, config)
            for name, x in inputs.items()
            if (present := _present(name, outputs))
        )
        mask, positions, switch = (
            name if name in inputs else None
            for name in ("attention_mask", "position_ids", "use_cache_branch")
        )
        zeros = tuple(name for name in ("token_type_ids", *KEPT_LOGITS) if name in inputs)
        known = {ids, mask, positions, switch, *zeros, *(state.past for state in states)}
        if unknown := [name for name in inputs if name not in known]:
            raise UnsupportedError(
                f"it takes {some_quoted(unknown)}, which LanguageModel cannot fill in. "
                "Run it with samediff.load or InferenceSession."
            )
        kinds = {
            name: (x.dtype, 2 if x.shape is None else len(x.shape)) for name, x in inputs.items()
        }
        return cls(ids, logits, mask, positions, switch, states, zeros, kinds)


def _present(name: str, outputs: list[str]) -> str | None:
    if not _PAST.match(name):
        return None
    candidates = (_PAST.sub(stem, name) for stem in ("present", "present_key_values"))
    return next((candidate for candidate in candidates if candidate in outputs), None)


def _state(past: SDVariable, present: str, config: Mapping[str, Any]) -> State:
    if past.shape is None:
        raise UnsupportedError(f"its input {past.name!r} declares no shape. Export it again.")
    shape: list[int | None] = [size if isinstance(size, int) else None for size in past.dims]
    unknown = [axis for axis, size in enumerate(shape) if size is None]
    if len(unknown) > 2 and unknown[-1] == len(shape) - 1 and (size := _head_size(config)):
        shape[unknown.pop()] = size
    if len(unknown) > 2:
        raise UnsupportedError(
            f"its input {past.name!r} leaves the size of a head open. Put the model's "
            "config.json or genai_config.json beside it."
        )
    grows = len(unknown) == 2 or (unknown and unknown[0] >= len(shape) - 2 and len(shape) > 2)
    if grows:
        shape[unknown[-1]] = 0
    return State(past.name, present, past.dtype, tuple(shape), unknown[-1] if grows else None)


def _head_size(config: Mapping[str, Any]) -> int | None:
    width, heads = config.get("hidden_size"), config.get("num_attention_heads")
    return config.get("head_size") or config.get("head_dim") or (width and heads and width // heads)
