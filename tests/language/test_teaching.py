"""`LanguageModel.fit`, and the folders that keep what it has learned."""

import json
from functools import partial

import numpy as np
import onnx
import pytest
from language.pupils import END, chat, decoder, ids_of, logits_by_onnxruntime
from onnxruntime.quantization import quantize_dynamic
from safetensors.numpy import load_file, save_file

import samediff as sd
from samediff.language.tuning import loss
from samediff.language.tuning.modules import pytorch_modules
from samediff.training.adapters.peft import Share, load_adapters, save_adapters

FACTS = {"a?": "17", "b?": "42", "c?": "9"}
START = 1


def mean_loss(folder, examples):
    """Each example is ids, and the places of those that count."""
    losses = []
    for ids, places in examples:
        logits = logits_by_onnxruntime(folder, ids).astype("f8")
        shares = logits - np.logaddexp.reduce(logits, 1, keepdims=True)
        losses += [-shares[i - 1, ids[i]] for i in places]
    return np.mean(losses)


def turn(role, text):
    return [START, *ids_of(role + text), END]


@pytest.mark.parametrize(
    ("example", "ids", "places"),
    [
        ("ab c", [*ids_of("ab c"), END], range(1, 5)),
        ({"text": "a</s>"}, [*ids_of("a</s>"), END], range(1, 6)),
        ([5, 9, 7], [5, 9, 7], [1, 2]),
        ({"prompt": "ab", "completion": " c"}, [*ids_of("ab c"), END], [2, 3, 4]),
        ({"text": "x", "prompt": "ab", "completion": "c"}, [*ids_of("abc"), END], [2, 3]),
        (chat("<s>", "xy"), turn("u", "<s>") + turn("a", "xy"), [8, 9, 10]),
        (
            {"messages": chat("a", "b") + chat("c", "d")},
            turn("u", "a") + turn("a", "b") + turn("u", "c") + turn("a", "d"),
            [6, 7, 14, 15],
        ),
    ],
)
def test_only_answers_count_and_control_tokens_stay_text(example, ids, places, tmp_path):
    model = sd.LanguageModel(folder := decoder(tmp_path / "m"), backend="reference")
    history = model.fit([example], updater=sd.Sgd(0))
    assert history["loss"][0] == pytest.approx(mean_loss(folder, [(ids, places)]), rel=1e-5)


@pytest.mark.parametrize("is_whole", [False, True])
def test_tiles_and_padding_give_the_plain_loss_and_its_gradient(
    is_whole, backend, tmp_path, monkeypatch
):
    monkeypatch.setattr(loss, "_TILE_TOKENS", 4)
    examples = [[5, 9, 7, 8, 20, 6, 11], [30, 4], [12, 13, 14, 15]]
    counted = [(ids, range(1, len(ids))) for ids in examples]
    model = sd.LanguageModel(folder := decoder(tmp_path / "m"), backend=backend)
    weights = model.graph.make_trainable() if is_whole else model.graph.add_lora(rank=2)
    before = [w.value for w in weights]
    history = model.fit(examples, batch_size=3, updater=sd.Sgd(1), validation=examples)
    grads = [start - w.value for start, w in zip(before, weights)]
    assert all(grad.any() for w, grad in zip(weights, grads) if not w.name.endswith("lora_a"))

    def loss_at(step):
        for w, start, grad in zip(weights, before, grads):
            w.value = start + step * grad
        model.save(tmp_path / "moved")
        return mean_loss(tmp_path / "moved", counted)

    assert history["loss"][0] == pytest.approx(mean_loss(folder, counted), rel=1e-5)
    assert history["validation_loss"][0] == pytest.approx(loss_at(-1), rel=1e-4)
    slope = (loss_at(1e-4) - loss_at(-1e-4)) / 2e-4
    assert slope == pytest.approx(sum((grad**2).sum() for grad in grads), rel=1e-2)


def test_an_epochs_loss_weighs_every_token_alike(tmp_path):
    examples = [[5, 9, 7, 8, 20, 6, 11], [30, 4], [12, 13, 14, 15]]
    model = sd.LanguageModel(folder := decoder(tmp_path / "m"), backend="reference")
    history = model.fit(examples, batch_size=2, updater=sd.Sgd(0), validation=examples)
    expected = mean_loss(folder, [(ids, range(1, len(ids))) for ids in examples])
    assert [*history["loss"], *history["validation_loss"]] == pytest.approx([expected] * 2, 1e-5)


@pytest.mark.parametrize("bits", [32, 4])
def test_facts_are_learned_and_onnxruntime_repeats_them(bits, tmp_path):
    model = sd.LanguageModel(decoder(tmp_path / "m", bits))
    (tmp_path / "m" / "private.txt").write_text("not the model's")
    assert model.generate(chat("a?", "")[:1], max_new_tokens=4) != "17"
    model.graph.add_lora(["*v_proj*", "*up_proj*", "*down_proj*"])
    model.fit([chat(*fact) for fact in FACTS.items()], 150, 3, updater=sd.AdamW(1e-2))
    model.save(tmp_path / "tuned")
    for question, answer in FACTS.items():
        assert model.generate(chat(question, "")[:1]) == answer
        ids = turn("u", question) + turn("a", answer)
        found = logits_by_onnxruntime(tmp_path / "tuned", ids[:-1]).argmax(1)
        assert found[-len(answer) - 1 :].tolist() == [*ids_of(answer), END]
    names = {file.name for file in (tmp_path / "tuned").iterdir()}
    assert names == {"model.onnx", "config.json", "tokenizer.json", "tokenizer_config.json"}


def merged(path):
    """As Optimum joins a decoder with a past and one without, in the branches of an If."""
    model = onnx.load(path)
    graph, outputs = model.graph, [y.name for y in model.graph.output]
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [f"inner_{name}" if name in outputs else name for name in names]
    results = [onnx.helper.make_empty_tensor_value_info(f"inner_{name}") for name in outputs]
    branch = onnx.helper.make_graph(graph.node, "branch", [], results)
    branches = {"then_branch": branch, "else_branch": branch}
    del graph.node[:]
    graph.node.append(onnx.helper.make_node("If", ["use_cache_branch"], outputs, **branches))
    graph.input.append(onnx.helper.make_tensor_value_info("use_cache_branch", 9, [1]))
    onnx.save(model, path)


def integers(path):
    quantize_dynamic(path, path, ["MatMul"])


@pytest.mark.parametrize(("bits", "convert"), [(32, merged), (4, merged), (32, integers)])
def test_other_forms_of_a_decoder_learn_and_keep_it(bits, convert, tmp_path):
    convert(decoder(tmp_path / "m", bits) / "model.onnx")
    model, ids = sd.LanguageModel(tmp_path / "m"), [5, 9, 7, 8, 20, 6, 11]
    history = model.fit([ids], 30, updater=sd.AdamW(3e-3), validation=[ids])
    assert sum(".lora_" in x.name for x in model.graph.variables if x.weight) == 10
    assert history["loss"][-1] < history["loss"][0] / 2
    model.save(tmp_path / "tuned")
    found = mean_loss(tmp_path / "tuned", [(ids, range(1, len(ids)))])
    assert found == pytest.approx(history["validation_loss"][-1], abs=0.1)


def test_batches_of_any_length_compile_once(tmp_path, monkeypatch):
    model = sd.LanguageModel(decoder(tmp_path / "m"))
    model.fit([[5, 6, 7]] * 2)
    monkeypatch.setattr("samediff.backends.cpu.build_program", None)
    model.fit([[5] * length for length in (2, 3, 150, 9, 140)], batch_size=2)
    assert model.graph.training_state.iteration == 4


def test_a_checkpoint_holds_only_what_is_trained_and_resumes_exactly(tmp_path):
    folder, path = decoder(tmp_path / "m", 4), tmp_path / "run.samediff"
    examples = [chat(*fact) for fact in FACTS.items()]
    whole, first, second = (sd.LanguageModel(folder, backend="reference") for _ in range(3))
    whole.fit(examples, 2, 2)
    first.fit(examples, 1, 2, checkpoint=path)
    assert all(".lora_" in x.name for x in sd.load(path).variables if x.weight)
    history = second.fit(examples, 2, 2, checkpoint=path, resume=True)
    assert len(history) == 2
    for name in ("q_proj.lora_a", "down_proj.lora_b"):
        np.testing.assert_array_equal(second.graph[name].value, whole.graph[name].value)


def test_long_examples_are_counted_and_bad_ones_named(tmp_path):
    model = sd.LanguageModel(decoder(tmp_path / "m"), backend="reference")
    examples = ["abc", "a" * 20, chat("b" * 20, "c")]
    with pytest.warns(UserWarning, match="2 of 3 examples are too long.* 10 tokens.* out 1"):
        model.fit(examples, max_length=10)
    for bad, words in (([99, 1], "no token 99"), (chat("a", "b")[:1], "no answer"), (7, "be 7")):
        with pytest.raises(sd.SameDiffError, match=f"example 2.*{words}"):
            model.fit(["abc", bad])
    with pytest.raises(sd.SameDiffError, match="a list of texts"):
        model.fit("abc")


@pytest.mark.parametrize("bits", [32, 4])
def test_adapters_are_written_and_read_as_peft_has_them(bits, tmp_path):
    folder, rng = decoder(tmp_path / "m", bits), np.random.default_rng(0)
    model, again = (sd.LanguageModel(folder, backend="reference") for _ in range(2))
    factors = model.graph.add_lora("*q_proj*", 2, alpha=6) + model.graph.add_lora("*up_proj*", 3)
    for factor in factors:
        factor.value = rng.normal(0, 0.2, factor.shape)
    model.save_lora(tmp_path / "lora")
    config = json.loads((tmp_path / "lora/adapter_config.json").read_text())
    tensors = load_file(tmp_path / "lora/adapter_model.safetensors")
    assert (config["r"], config["lora_alpha"], len(tensors)) == (2, 6, 4)
    key = "base_model.model.model.layers.0.q_proj.lora_{}.weight"
    np.testing.assert_array_equal(tensors[key.format("A")], factors[0].value.T)
    np.testing.assert_array_equal(tensors[key.format("B")], factors[1].value.T)

    again.load_lora(tmp_path / "lora")
    for each, name in ((model, "one"), (again, "other")):
        each.save(tmp_path / name)
    one, other = (logits_by_onnxruntime(tmp_path / name, [5, 6, 7]) for name in ("one", "other"))
    np.testing.assert_allclose(one, other, atol=1e-5)
    with pytest.raises(sd.SameDiffError, match="has an adapter already"):
        again.load_lora(tmp_path / "lora")

    renamed = {name.replace("q_proj", "gone"): x for name, x in tensors.items()}
    save_file(renamed, tmp_path / "lora/adapter_model.safetensors")
    with pytest.raises(sd.SameDiffError, match=r"no layer for 'model\.layers\.0\.gone'"):
        sd.LanguageModel(folder).load_lora(tmp_path / "lora")


def test_a_joined_projection_is_three_modules_in_pytorch():
    config = {"session_options": {}, "type": "llama", "num_key_value_heads": 3, "head_size": 64}
    assert pytorch_modules(config, "model.layers.0.attn.qkv_proj", 960) == [
        Share(f"model.layers.0.self_attn.{part}_proj", n) for part, n in zip("qkv", (576, 192, 192))
    ]


def test_two_layers_of_phi3_are_one_module_in_pytorch(tmp_path):
    def halves():
        graph = sd.SameDiff()
        x = graph.placeholder("x", (None, 3))
        gate, up = (
            graph.var(f"mlp.{name}_proj.weight", np.zeros((3, 4))) for name in ("gate", "up")
        )
        graph.outputs = [(x.cast_to("f8") @ w).rename(name) for w, name in zip((gate, up), "gu")]
        return graph

    graph, again, rng = halves(), halves(), np.random.default_rng(0)
    for factor in graph.add_lora(rank=2, alpha=6):
        factor.value = rng.normal(size=factor.shape)
    modules = partial(pytorch_modules, {"session_options": {}, "type": "phi3"})
    save_adapters(graph, tmp_path, modules)
    load_adapters(again, tmp_path, modules)
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    tensors = load_file(tmp_path / "adapter_model.safetensors")
    a, b = (tensors[f"base_model.model.mlp.gate_up_proj.lora_{side}.weight"] for side in "AB")
    for each in (graph, again):
        found = np.hstack([*each.output({"x": np.eye(3, dtype="f4")}).values()])
        np.testing.assert_allclose(found, (b @ a).T * config["lora_alpha"] / config["r"], 1e-5)
