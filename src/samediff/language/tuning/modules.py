"""The PyTorch modules behind the layers that the GenAI builder has renamed and joined."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

# Their own modules are joined as the builder's are.
_JOINED_IN_PYTORCH = ("phi3", "phi3small", "phimoe", "phi4mm")


def pytorch_modules(config: Mapping[str, Any], name: str, outputs: int) -> dict[str, int]:
    """Each with its number of outputs."""
    if "session_options" not in config:  # which only genai_config.json has
        return {name: outputs}
    name = name.replace(".attn.", ".self_attn.")
    if not name.endswith(".qkv_proj") or config.get("type") in _JOINED_IN_PYTORCH:
        return {name: outputs}
    shared = config["num_key_value_heads"] * config["head_size"]
    counts = {"q": outputs - 2 * shared, "k": shared, "v": shared}
    return {name.replace("qkv_proj", f"{part}_proj"): count for part, count in counts.items()}
