"""The PyTorch modules behind the layers that the GenAI builder has renamed, joined or split."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from samediff.training.adapters.peft import Share

# Their own modules are joined as the builder's are.
_JOINED_IN_PYTORCH = ("phi3", "phi3small", "phimoe", "phi4mm")


def pytorch_modules(config: Mapping[str, Any], name: str, outputs: int) -> list[Share]:
    if "session_options" not in config:  # which only genai_config.json has
        return [Share(name, outputs)]
    name = name.replace(".attn.", ".self_attn.")
    parent, _, own = name.rpartition(".")
    match config.get("type"), own:
        case "phi", "o_proj":
            return [Share(f"{parent}.dense", outputs)]
        case "phi3", "gate_proj":
            return [Share(f"{parent}.gate_up_proj", outputs, after=outputs)]
        case "phi3", "up_proj":
            return [Share(f"{parent}.gate_up_proj", outputs, before=outputs)]
        case kind, "qkv_proj" if kind not in _JOINED_IN_PYTORCH:
            shared = config["num_key_value_heads"] * config["head_size"]
            counts = {"q": outputs - 2 * shared, "k": shared, "v": shared}
            return [Share(f"{parent}.{part}_proj", count) for part, count in counts.items()]
    return [Share(name, outputs)]
