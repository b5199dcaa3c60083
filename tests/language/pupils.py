"""Tiny language models to teach, with a tokenizer of single characters."""

import json
import string
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper, parser

CONTROL = ["<pad>", "<s>", "</s>", "<unk>"]
VOCABULARY = [*CONTROL, *string.ascii_lowercase, *string.digits, *" \n<>/?.,:"]
END, WIDTH, CONTEXT = 2, 32, 160
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role[0] }}{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>a{% endif %}"
)

_DECODER = """
g (int64[b, n] input_ids, int64[b, total] attention_mask, int64[b, n] position_ids,
   float[b, 1, past, 32] past_key_values_0_key, float[b, 1, past, 32] past_key_values_0_value)
=> (float[b, n, {size}] logits,
    float[b, 1, total, 32] present_0_key, float[b, 1, total, 32] present_0_value)
<int64[1] one = {{1}}, int64[1] last = {{-1}}, float low = {{-1e9}}, int64 i1 = {{1}},
 float sharpness = {{0.02}}> {{
    words = Gather(table, input_ids)
    places = Gather(positions, position_ids)
    x = Add(words, places)
    q = {q_proj}
    k = {k_proj}
    v = {v_proj}
    k4 = Unsqueeze(k, one)
    v4 = Unsqueeze(v, one)
    present_0_key = Concat <axis=2> (past_key_values_0_key, k4)
    present_0_value = Concat <axis=2> (past_key_values_0_value, v4)
    keys = Squeeze(present_0_key, one)
    values = Squeeze(present_0_value, one)
    turned = Transpose <perm=[0, 2, 1]> (keys)
    products = MatMul(q, turned)
    scores = Mul(products, sharpness)
    ranks = CumSum <exclusive=1> (attention_mask, i1)
    seen = Unsqueeze(ranks, one)
    own = Unsqueeze(position_ids, last)
    is_visible = LessOrEqual(seen, own)
    masked = Where(is_visible, scores, low)
    shares = Softmax(masked)
    mixed = MatMul(shares, values)
    y = Add(x, mixed)
    up = {up_proj}
    active = Relu(up)
    down = {down_proj}
    hidden = Add(y, down)
    head = Transpose(table)
    logits = MatMul(hidden, head)
}}"""
_READS = {"q_proj": "x", "k_proj": "x", "v_proj": "x", "up_proj": "y", "down_proj": "active"}

_ENCODER = """
g (int64[b, n] input_ids, int64[b, n] attention_mask, int64[b, n] token_type_ids)
=> (float[b, n, 32] last_hidden_state) {
    ids = Add(input_ids, token_type_ids)
    words = Gather(table, ids)
    up = MatMul(words, up_proj)
    last_hidden_state = Tanh(up)
}"""


def decoder(folder, bits=32):
    rng, products = np.random.default_rng(0), {}
    stored = {"table": _normal(rng, len(VOCABULARY), 0.4), "positions": _normal(rng, CONTEXT, 0.3)}
    for name, x in _READS.items():
        if bits == 4:
            stored[name] = rng.integers(0, 256, (WIDTH, 1, WIDTH // 2), np.uint8)
            stored[f"{name}_scales"] = np.full((WIDTH, 1), 0.03, "f")
            op = f"com.microsoft.MatMulNBits <K={WIDTH}, N={WIDTH}, bits=4, block_size={WIDTH}>"
            products[name] = f"{op} ({x}, {name}, {name}_scales)"
        else:
            stored[name], products[name] = _normal(rng, WIDTH, 0.15), f"MatMul({x}, {name})"
    return _written(folder, _DECODER.format(size=len(VOCABULARY), **products), stored)


def encoder(folder):
    rng = np.random.default_rng(0)
    stored = {"table": _normal(rng, len(VOCABULARY), 1), "up_proj": _normal(rng, WIDTH, 0.2)}
    return _written(folder, _ENCODER, stored)


def ids_of(text):
    return [VOCABULARY.index(character) for character in text]


def chat(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def logits_by_onnxruntime(folder, ids):
    session = onnxruntime.InferenceSession(Path(folder, "model.onnx"))
    feeds = {x.name: np.zeros((1, 1, 0, WIDTH), "f") for x in session.get_inputs()}
    feeds |= {"input_ids": np.array([ids]), "attention_mask": np.ones((1, len(ids)), "i8")}
    if "use_cache_branch" in feeds:
        feeds["use_cache_branch"] = np.array([False])
    return session.run(None, feeds | {"position_ids": np.arange(len(ids))[None]})[0][0]


def _normal(rng, rows, spread):
    return rng.normal(0, spread, (rows, WIDTH)).astype("f")


def _written(folder, text, stored):
    (folder := Path(folder)).mkdir()
    model = parser.parse_model(
        f'<ir_version: 9, opset_import: ["" : 17, "com.microsoft" : 1]> {text}'
    )
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in stored.items())
    for node in (node for node in model.graph.node if node.input[1:2] and node.input[1] in _READS):
        node.name = f"/model/layers.0/{node.input[1]}/MatMul"
    onnx.save(model, folder / "model.onnx")
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [{"id": i, "content": x, "special": True, **flags} for i, x in enumerate(CONTROL)]
    vocabulary = {token: i for i, token in enumerate(VOCABULARY)}
    files = {
        "config.json": {"max_position_embeddings": CONTEXT, "eos_token_id": END},
        "tokenizer_config.json": {"eos_token": "</s>", "chat_template": TEMPLATE},
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": added,
            "decoder": {"type": "Fuse"},
            "model": {"type": "BPE", "vocab": vocabulary, "merges": [], "unk_token": "<unk>"},
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder
