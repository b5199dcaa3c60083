"""MiniLM in PyTorch, with the weights of its ONNX file."""

import onnx
import torch
from torch import nn

from benchmarks.networks import EncoderLayer

_NAMES_IN_FILE = {
    "query": "attention.self.query",
    "key": "attention.self.key",
    "value": "attention.self.value",
    "mix": "attention.output.dense",
    "norms.0": "attention.output.LayerNorm",
    "widen": "intermediate.dense",
    "narrow": "output.dense",
    "norms.1": "output.LayerNorm",
}


class MiniLM(nn.Module):
    def __init__(self, path):
        super().__init__()
        weights = _weights(onnx.load(path).graph)

        def take(module, name):
            module.load_state_dict({key: weights[f"{name}.{key}"] for key in module.state_dict()})
            return module

        self.words, self.positions, self.types = (
            nn.Embedding.from_pretrained(weights[f"embeddings.{kind}_embeddings.weight"], False)
            for kind in ("word", "position", "token_type")
        )
        self.norm = take(nn.LayerNorm(384, eps=1e-12), "embeddings.LayerNorm")
        self.layers = nn.ModuleList(EncoderLayer(384, 12) for _ in range(6))
        for number, layer in enumerate(self.layers):
            for ours, theirs in _NAMES_IN_FILE.items():
                take(layer.get_submodule(ours), f"encoder.layer.{number}.{theirs}")

    def forward(self, input_ids, attention_mask, token_type_ids):
        positions = self.positions(torch.arange(input_ids.shape[1]))
        x = self.norm(self.words(input_ids) + self.types(token_type_ids) + positions)
        for layer in self.layers:
            x = layer(x, attention_mask[:, None, None].bool())
        return x


def _weights(graph):
    """The exporter has transposed the matrices, and left their names only on the nodes."""
    weights = {x.name: torch.tensor(onnx.numpy_helper.to_array(x)) for x in graph.initializer}
    for node in graph.node:
        if node.op_type == "MatMul" and node.input[1] in weights:
            module = ".".join(node.name.split("/")[1:-1])
            weights[f"{module}.weight"] = weights.pop(node.input[1]).T
    return weights
