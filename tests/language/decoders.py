"""One tiny decoder in the forms that exporters write, each in a folder with its tokenizer."""

import json

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper, parser

CONTROL = ["<s>", "<end>", "<turn>"]
TOKENS, CONTEXT = 256 + len(CONTROL), 700
TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role }}:{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant:{% endif %}"
)

PROJECT = """
    x = Gather(table, input_ids)
    q = MatMul(x, wq)
    k = MatMul(x, wk)
    v = MatMul(x, wv)
"""
HEAD = """
    mixed = MatMul(y, wo)
    hidden = Add(x, mixed)
    logits = MatMul(hidden, head)
"""
FUSED = """
    lengths = ReduceSum<keepdims=0>(attention_mask, axis1)
    lasts = Sub(lengths, one)
    last = Cast<to=6>(lasts)
    shape = Shape(attention_mask)
    count = Gather(shape, one)
    total = Cast<to=6>(count)
    y, KEYS, VALUES = com.microsoft.GroupQueryAttention
        <num_heads=4, kv_num_heads=2, do_rotary=1 MORE>
        (q, k, v, PAST_KEYS, PAST_VALUES, last, total, cos, sin)
"""
SPLIT = """
    where = Gather(places, position_ids)
    placed = Add(k, where)
    q4 = Reshape(q, split)
    k4 = Reshape(placed, split)
    v4 = Reshape(v, split)
    qh = Transpose<perm=[0,2,1,3]>(q4)
    kh = Transpose<perm=[0,2,1,3]>(k4)
    vh = Transpose<perm=[0,2,1,3]>(v4)
"""
APPEND = """
    keys = Concat<axis=-2>(PAST_KEYS, kh)
    values = Concat<axis=-2>(PAST_VALUES, vh)
"""
FRESH = "keys = Identity(kh) values = Identity(vh)"
SPELLED = """
    k5 = Unsqueeze(keys, axis2)
    v5 = Unsqueeze(values, axis2)
    kr = Expand(k5, twice)
    vr = Expand(v5, twice)
    batch = Shape<end=1>(keys)
    rest = Shape<start=2>(keys)
    merged = Concat<axis=0>(batch, four, rest)
    ks = Reshape(kr, merged)
    vs = Reshape(vr, merged)
    kt = Transpose<perm=[0,1,3,2]>(ks)
    products = MatMul(qh, kt)
    scores = Mul(products, scale)
    count = Gather(rest, zero)
    columns = Range(zero, count, one)
    rows = Unsqueeze(position_ids, around)
    seen = LessOrEqual(columns, rows)
    penalty = Where(seen, nothing, never)
    masked = Add(scores, penalty)
    weights = Softmax(masked)
    blind = IsNaN(weights)
    safe = Where(blind, nothing, weights)
    heads = MatMul(safe, vs)
    turned = Transpose<perm=[0,2,1,3]>(heads)
    y = Reshape(turned, join)
"""
SWITCH = """
    is_long = Greater(count, limit)
    long_or_short = Where(is_long, other_sin, sin)
    y, KEYS"""
RETURN = "KEYS = Identity(keys) VALUES = Identity(values)"
TRIM = "KEYS = Slice(keys, last5, end, axis2) VALUES = Slice(values, last5, end, axis2)"
ROUND = """
    narrow_keys = Cast<to=10>(PAST_KEYS)
    narrow_values = Cast<to=10>(PAST_VALUES)
    k16 = Cast<to=10>(kh)
    v16 = Cast<to=10>(vh)
    keys16 = Concat<axis=-2>(narrow_keys, k16)
    values16 = Concat<axis=-2>(narrow_values, v16)
    keys = Cast<to=1>(keys16)
    values = Cast<to=1>(values16)
"""
WHOLE = PROJECT + SPLIT + "{}" + SPELLED + HEAD
BRANCH = "branch () => (float[b,n,259] l, float[b,2,t,16] keys, float[b,2,t,16] values) {{ {} }}"
BODIES = {
    "spelled": WHOLE.format(APPEND) + RETURN,
    "rounded": WHOLE.format(ROUND) + RETURN,
    "trimmed": WHOLE.format(APPEND) + TRIM,
    "uncached": WHOLE.format(FRESH),
    "merged": "logits, KEYS, VALUES = If(use_cache_branch) <then_branch={}, else_branch={}>".format(
        *(BRANCH.format(WHOLE.format(x).replace("logits", "l")) for x in (APPEND, FRESH))
    ),
    "fused": PROJECT + FUSED.replace("MORE", "") + HEAD,
    "switching": PROJECT
    + FUSED.replace("MORE", "").replace(" sin)", " long_or_short)").replace("y, KEYS", SWITCH)
    + HEAD,
    "sliding": PROJECT
    + FUSED.replace("MORE", ", local_window_size=5, sliding_window_cache=1")
    + HEAD,
}


def stored():
    random = np.random.default_rng(0)
    shapes = {"table": (TOKENS, 8), "wq": (8, 64), "wk": (8, 32), "wv": (8, 32), "wo": (64, 8)}
    shapes |= {"head": (8, TOKENS), "places": (CONTEXT, 32), "angles": (CONTEXT, 8)}
    floats = {name: random.normal(0, 0.6, shape) for name, shape in shapes.items()}
    floats |= {"cos": np.cos(floats["angles"]), "sin": np.sin(floats.pop("angles"))}
    floats |= {"other_sin": -floats["sin"], "scale": 0.25, "nothing": 0, "never": -np.inf}
    whole = {"zero": 0, "one": 1, "axis1": [1], "axis2": [2], "four": [4], "around": [1, 3]}
    whole |= {"split": [0, 0, -1, 16], "join": [0, 0, 64], "twice": [1, 1, 2, 1, 1]}
    whole |= {"last5": [-5], "end": [2**62], "limit": 300}
    return {k: np.array(x, "f4") for k, x in floats.items()} | {
        k: np.int64(x) for k, x in whole.items()
    }


def decoder(form):
    body, inputs, outputs = BODIES[form], "int64[b,n] input_ids", f"float[b,n,{TOKENS}] logits"
    optional = {"attention_mask": "int64[b,t]", "position_ids": "int64[b,n]"}
    optional |= {"use_cache_branch": "bool[1]"}
    optional |= dict.fromkeys(["PAST_KEYS", "PAST_VALUES"], "float[b,2,p,16]")
    inputs += "".join(f", {kind} {name}" for name, kind in optional.items() if name in body)
    outputs += ", float[b,2,kept,16] KEYS, float[b,2,kept,16] VALUES" * ("KEYS" in body)
    text = f"decoder ({inputs}) => ({outputs}) {{ {body} }}"
    for name in ("key", "value"):
        text = text.replace(f"PAST_{name.upper()}S", f'"past_key_values.0.{name}"')
        text = text.replace(f"{name.upper()}S", f'"present.0.{name}"')
    model = parser.parse_model(
        '<ir_version: 10, opset_import: ["": 18, "com.microsoft": 1]>' + text
    )
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in stored().items())
    return model


def tokenizer():
    """A token for each byte, so that most characters take several."""
    printed = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printed]
    vocabulary = {chr(b if b in printed else 256 + others.index(b)): b for b in range(256)}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    by_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": i, "content": token, "special": True, **flags}
            for i, token in enumerate(CONTROL, 256)
        ],
        "pre_tokenizer": by_bytes,
        "decoder": by_bytes,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }


def write(folder, form="spelled"):
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(decoder(form), folder / "model.onnx")
    files = {
        "tokenizer.json": tokenizer(),
        "tokenizer_config.json": {"eos_token": "<end>", "chat_template": TEMPLATE},
        "config.json": {"max_position_embeddings": CONTEXT, "eos_token_id": 257},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def steps(form, module=onnxruntime):
    """A function that takes further ids, and gives the logits of the last."""
    options = module.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    session = module.InferenceSession(decoder(form).SerializeToString(), options)
    names, seen = [x.name for x in session.get_inputs()], []
    empty = np.zeros((1, 2, 5 * (form == "sliding"), 16), "f4")
    past = {name: empty for name in names if name.startswith("past")}

    def step(ids):
        first = len(seen) if past else 0
        seen.extend(ids)
        feeds = {"input_ids": [seen[first:]], "attention_mask": [[1] * len(seen)]}
        feeds |= {"position_ids": [range(first, len(seen))], "use_cache_branch": [first > 0]}
        logits, *presents = session.run(
            None, {k: np.array(feeds[k]) for k in names if k in feeds} | past
        )
        past.update(zip(list(past), presents))
        return logits[0, -1]

    return step


def greedy(form, ids, count):
    """ONNX Runtime's tokens, with no end token among them."""
    step, tokens = steps(form), []
    for _ in range(count):
        logits = step(tokens[-1:] or ids)
        logits[257] = -np.inf
        tokens.append(int(logits.argmax()))
    return tokens
