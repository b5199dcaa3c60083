"""Adapters alone, in the two files that Hugging Face's PEFT reads and writes."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from samediff.core.errors import (
    ArgumentError,
    FileError,
    ShapeError,
    UnsupportedError,
    some_quoted,
)
from samediff.formats.files import made_folder, replacing_together
from samediff.graph.graph import Graph
from samediff.graph.variable import SDVariable
from samediff.training.adapters.editing import Factors, attach
from samediff.training.adapters.layers import Layer, layers_in


class Share(NamedTuple):
    """So many `outputs` of a PyTorch module, which may have others `before` and `after` them."""

    module: str
    outputs: int
    before: int = 0
    after: int = 0


# From a layer's name and its number of outputs, the shares of modules that it consists of.
Modules: TypeAlias = Callable[[str, int], Sequence[Share]]

_CONFIG, _TENSORS = "adapter_config.json", "adapter_model.safetensors"
_KEY = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
_FLOATS = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def one_module(name: str, outputs: int) -> list[Share]:
    return [Share(name, outputs)]


def save_adapters(
    graph: Graph, path: str | os.PathLike[str], modules: Modules = one_module, **settings: Any
) -> None:
    parts, kernels = dict[str, list[Factors]](), {}
    for layer in layers_in(graph):
        if layer.adapter is None:
            continue
        if (name := _module_name(layer)) is None:
            raise UnsupportedError(
                f"neither {layer.weight.name!r} nor its node has the name of a PyTorch module, "
                "which PEFT needs. Save the whole graph."
            )
        a, b = (x.value for x in layer.adapter.inputs[-2:])
        up, down = (a, b) if layer.has_outputs_first else (b.T, a.T)
        scale, start = layer.adapter.op.scale, 0  # type: ignore[attr-defined]
        for module, count, before, after in modules(name, len(up)):
            rows = np.pad(up[start : start + count], [(before, after), (0, 0)])
            parts.setdefault(module, []).append(Factors(rows, down, scale))
            kernels[module], start = layer.kernel, start + count
    if not parts:
        raise ArgumentError("the graph has no adapters. Call add_lora, and train them.")
    tensors, ranks, common = {}, {}, next(iter(parts.values()))[0].scale or 1.0
    for module, (up, down, scale) in zip(parts, map(_joined, parts.values())):
        if kernel := kernels[module]:
            down = down.reshape(len(down), -1, *kernel)
            up = up.reshape(*up.shape, *[1] * len(kernel))
        for side, x in {"A": down, "B": up * (scale / common)}.items():
            tensors[f"base_model.model.{module}.lora_{side}.weight"] = np.ascontiguousarray(x)
        ranks[module] = len(down)
    rank = next(iter(ranks.values()))
    others = {module: own for module, own in ranks.items() if own != rank}
    config = {"peft_type": "LORA", **settings, "r": rank, "lora_alpha": common * rank}
    config |= {"target_modules": list(ranks), "rank_pattern": others}
    config["alpha_pattern"] = {module: common * own for module, own in others.items()}
    content, folder = _safetensors().numpy.save(tensors, {"format": "pt"}), made_folder(path)
    with replacing_together(folder / _TENSORS) as drafts:
        drafts.of(folder / _TENSORS).write(content)
        drafts.of(folder / _CONFIG).write(json.dumps(config, indent=2).encode())


def load_adapters(
    graph: Graph, path: str | os.PathLike[str], modules: Modules = one_module
) -> list[SDVariable]:
    pairs, factors = _read(Path(os.path.expanduser(path))), {}
    unused = set(pairs)
    for layer in layers_in(graph):
        outputs, inputs = layer.shape if layer.has_outputs_first else layer.shape[::-1]
        name, start, parts = _module_name(layer), 0, []
        for module, count, before, after in modules(name, outputs) if name else ():
            if (key := _key_for(module, pairs)) is not None:
                (up, down, scale), shape = pairs[key], [before + count + after, inputs]
                unused.discard(key)
                if [len(up), down.shape[1]] != shape or up.shape[1] != len(down):
                    raise ShapeError(
                        f"its {key!r} is {list(up.shape)} @ {list(down.shape)}, but the layer is "
                        f"{shape}. It was made for another model.",
                        str(path),
                    )
                rows = np.pad(up[before:][:count], [(start, outputs - start - count), (0, 0)])
                parts.append(Factors(rows, down, scale))
            start += count
        if parts and layer.adapter:
            raise ArgumentError(f"{name!r} has an adapter already. Load the model again first.")
        if parts:
            up, down, scale = _joined(parts)
            a, b = (up, down) if layer.has_outputs_first else (down.T, up.T)
            factors[layer] = Factors(a, b, scale)
    if unused:
        reason = f"the graph has no layer for {some_quoted(sorted(unused))}."
        raise FileError(f"{reason} It was made for another model.", str(path))
    return attach(graph, factors)


def _joined(parts: Sequence[Factors]) -> Factors:
    """One adapter that adds what all of these add."""
    down, common = parts[0].b, next((part.scale for part in parts if part.scale), 0)
    ups = [up * (scale / common if scale != common else 1) for up, _, scale in parts]
    if all(np.array_equal(down, other) for _, other, _ in parts):
        return Factors(np.sum(ups, 0), down, common)
    return Factors(np.hstack(ups), np.vstack([down for _, down, _ in parts]), common)


def _module_name(layer: Layer) -> str | None:
    """An exporter names a node /model/layers.0/mlp/up_proj/MatMul, or a weight fc.weight."""
    for name in layer.names:
        if name.startswith("/") and name.count("/") > 1:
            parts = name.removesuffix("/frozen").split("/")[1:-1]
            # A Sequential's child repeats its parent's name: /layer1/layer1.0/conv1.
            following = [*parts[1:], ""]
            return ".".join(x for x, y in zip(parts, following) if not y.startswith(f"{x}."))
    found = re.match(r"(.+?)(\.MatMul)?\.weight", layer.weight.name)
    return found and found[1]


def _key_for(module: str, keys: Mapping[str, Any]) -> str | None:
    """A model with a head has one more level of names than its body, which may be all of a file."""
    near = (k for k in keys if module == k.partition(".")[2] or k == module.partition(".")[2])
    return module if module in keys else next(near, None)


def _read(folder: Path) -> dict[str, Factors]:
    """For each module: its B and its A as matrices, and their scale."""
    library = _safetensors()
    try:
        config = json.loads((folder / _CONFIG).read_text("utf-8-sig"))
        views = library.deserialize((folder / _TENSORS).read_bytes())
        if config["peft_type"] != "LORA" or config.get("use_dora"):
            raise UnsupportedError("only plain LoRA is supported.", str(folder))
        if others := [name for name, _ in views if not _KEY.fullmatch(name)]:
            reason = f"besides adapters of linear layers, it holds {some_quoted(others)}."
            raise UnsupportedError(f"{reason} Merge it with PEFT, and export that.", str(folder))
        tensors = {
            tuple(_KEY.findall(name)[0]): np.frombuffer(view["data"], _FLOATS[view["dtype"]])
            .reshape(view["shape"][0], -1)
            .astype(np.float32)
            for name, view in views
        }
        return {
            name: Factors(tensors[name, "B"], a := tensors[name, "A"], _scale(config, name, len(a)))
            for name, _ in tensors
        }
    except OSError as error:
        reason = f"its {Path(error.filename or '').name} cannot be read: {error.strerror}."
        raise FileError(
            f"{reason} Name a folder that PEFT or save_lora wrote.", str(folder)
        ) from None
    except UnsupportedError:
        raise
    except (library.SafetensorError, ValueError, LookupError, TypeError, re.error) as error:
        raise FileError(f"it is damaged ({error!r:.120}).", str(folder)) from None


def _scale(config: Mapping[str, Any], module: str, rank: int) -> float:
    patterns = dict(config.get("alpha_pattern") or {})
    own = (alpha for key, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module))
    alpha = float(next(own, config["lora_alpha"]))
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _safetensors() -> Any:
    try:
        import safetensors.numpy
    except ImportError:
        raise UnsupportedError(
            "this needs the package safetensors. Run: pip install 'samediff[text]'"
        ) from None
    return safetensors
