"""SmolLM2-135M-Instruct in PyTorch, frozen in float32, with LoRA on each layer's projections."""

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch.nn import functional

_LAYERS, _HEAD_SIZE, _ROTARY_BASE, _EPSILON = 30, 64, 100_000, 1e-5


def download():
    return hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")


class SmolLM:
    def __init__(self, rank):
        self._weights = {
            name.removeprefix("model.").removesuffix(".weight"): weight.float()
            for name, weight in load_file(download()).items()
        }
        self._adapters = {
            name: (torch.randn(rank, w.shape[1]) / w.shape[1] ** 0.5, torch.zeros(len(w), rank))
            for name, w in self._weights.items()
            if name.endswith("_proj")
        }

    def adapters(self):
        return [factor.requires_grad_() for pair in self._adapters.values() for factor in pair]

    def loss(self, ids):
        frequencies = _ROTARY_BASE ** -(torch.arange(0, _HEAD_SIZE, 2) / _HEAD_SIZE)
        angles = torch.outer(torch.arange(ids.shape[1] - 1), frequencies).repeat(1, 2)
        x, rotation = self._weights["embed_tokens"][ids[:, :-1]], (angles.cos(), angles.sin())
        for layer in (f"layers.{number}" for number in range(_LAYERS)):
            normed = self._norm(f"{layer}.input_layernorm", x)
            x = x + self._attention(f"{layer}.self_attn", normed, *rotation)
            x = x + self._mlp(f"{layer}.mlp", self._norm(f"{layer}.post_attention_layernorm", x))
        logits = self._linear("embed_tokens", self._norm("norm", x))
        return functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())

    def _attention(self, name, x, cos, sin):
        def rotated(heads):
            first, second = heads.chunk(2, dim=-1)
            return heads * cos + torch.cat([-second, first], dim=-1) * sin

        q, k, v = (
            self._linear(f"{name}.{part}_proj", x).unflatten(-1, (-1, _HEAD_SIZE)).transpose(1, 2)
            for part in "qkv"
        )
        attended = functional.scaled_dot_product_attention(
            rotated(q), rotated(k), v, is_causal=True, enable_gqa=True
        )
        return self._linear(f"{name}.o_proj", attended.transpose(1, 2).flatten(2))

    def _mlp(self, name, x):
        gate, up = (self._linear(f"{name}.{part}_proj", x) for part in ("gate", "up"))
        return self._linear(f"{name}.down_proj", functional.silu(gate) * up)

    def _norm(self, name, x):
        return functional.rms_norm(x, x.shape[-1:], self._weights[name], _EPSILON)

    def _linear(self, name, x):
        y = functional.linear(x, self._weights[name])
        if name not in self._adapters:
            return y
        down, up = self._adapters[name]
        return y + functional.linear(functional.linear(x, down), up)
