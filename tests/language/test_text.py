"""Folders, tokenizers, templates and sampling, with a model that says what it is told to."""

import io
import json
import sys
import types

import numpy as np
import onnx
import pytest
from language import decoders

import samediff as package
from samediff.core.errors import ArgumentError, FileError, UnknownNameError, UnsupportedError

pytest.importorskip("tokenizers")
pytest.importorskip("jinja2")

END, TURN = 257, 258


@pytest.fixture
def folder(tmp_path):
    return decoders.write(tmp_path / "model")


@pytest.fixture
def model(folder):
    return package.LanguageModel(folder, backend="reference")


@pytest.fixture
def says(monkeypatch):
    """Makes every model answer with this text, and gives the prompts that it was asked."""

    def script(text):
        answer, prompts = [*text.encode(), END, *b"never"], []

        def logits(self, cache, ids):
            if not cache.ids:
                prompts.append(cache.ids.extend(ids) or list(ids))
            return np.eye(decoders.TOKENS, dtype="f4")[answer[len(ids) - len(cache.ids)]]

        monkeypatch.setattr("samediff.language.decoder.Decoder.logits", logits)
        monkeypatch.setattr("samediff.language.decoder.Decoder.keep", lambda *_: None)
        return prompts

    return script


def turn(role, text):
    return [TURN, *f"{role}:{text}".encode(), END]


def test_a_stream_never_splits_a_character(model, says):
    says("né 日本 🙂")
    assert list(model.stream("é")) == list("né 日本 🙂")
    assert model.generate("é", max_new_tokens=6) == "né "


def test_each_kind_of_prompt_gives_its_kind_of_answer(model, says):
    says("ok")
    chat = [{"role": "user", "content": "hi"}]
    assert model.generate(["a", chat, [5], np.array([6])]) == ["ok", "ok", *[[*b"ok", END]] * 2]


@pytest.mark.parametrize(
    ("stops", "expected"),
    [("two", "one "), (["ee", "e t"], "on"), ("three!", "one two three"), ("one", "")],
)
def test_a_text_ends_before_a_stop_string(model, says, stops, expected):
    says("one two three")
    assert "".join(model.stream("x", stop_strings=stops)) == expected


def test_a_control_token_can_be_a_stop_string(model, monkeypatch):
    answer = iter([*b"ab", TURN, *b"cd", END])
    rows = np.eye(decoders.TOKENS, dtype="f4")
    monkeypatch.setattr("samediff.language.decoder.Decoder.logits", lambda *_: rows[next(answer)])
    assert model.generate("x", stop_strings="<turn>") == "ab"


def test_end_tokens_can_be_replaced_and_put_off(model, says):
    says("abc")
    assert model.generate("x", eos_token_id=ord("c")) == "ab"
    assert END not in model.generate([1], min_new_tokens=6, max_new_tokens=6)


def test_a_control_token_in_a_message_stays_text(model):
    ids = model.encode([{"role": "user", "content": "a<end><turn>b"}])
    assert ids == [*turn("user", "a<end><turn>b"), TURN, *b"assistant:"]
    assert model.encode("a<end>") == [ord("a"), END]


def with_tokenizer(folder, settings):
    (folder / "tokenizer.json").write_text(json.dumps(settings))
    return package.LanguageModel(folder, backend="reference")


def test_a_turn_token_that_is_not_flagged_stays_text_too(folder):
    settings = decoders.tokenizer()
    settings["added_tokens"][2] |= {"content": "<|turn|>", "special": False, "rstrip": True}
    (folder / "chat_template.jinja").write_text("<|turn|>\n{{ messages[0].content }}")
    model = with_tokenizer(folder, settings)
    for text in ("a", "a<|turn|> b"):
        assert model.encode([{"role": "user", "content": text}]) == [TURN, *text.encode()]


def test_an_answer_keeps_its_first_space_after_a_character_in_bytes(folder, says):
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    steps = [{"type": "ByteFallback"}, {"type": "Fuse"}]
    steps.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    settings = decoders.tokenizer() | {
        "pre_tokenizer": None,
        "decoder": {"type": "Sequence", "decoders": steps},
        "model": {"type": "BPE", "byte_fallback": True, "vocab": vocabulary, "merges": []},
    }
    says(" 日本")
    assert list(with_tokenizer(folder, settings).stream("🙂<turn>")) == list(" 日本")


def test_a_template_cannot_leave_its_sandbox(folder):
    (folder / "chat_template.jinja").write_text("{{ messages.__class__.__base__.__name__ }}")
    with pytest.raises(FileError, match="chat template fails"):
        package.LanguageModel(folder).encode([{"role": "user", "content": "hi"}])


@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        ({"seed": 0}, [0.5, 0.3, 0.15, 0.05]),
        ({"seed": 0, "temperature": 0.5}, np.array([25, 9, 2.25, 0.25]) / 36.5),
        ({"seed": 0, "top_k": 2}, [0.625, 0.375, 0, 0]),
        ({"seed": 0, "top_p": 0.85}, np.array([0.5, 0.3, 0.15, 0]) / 0.95),
        ({"seed": 0, "temperature": 0}, [1, 0, 0, 0]),
        ({"repetition_penalty": 2}, [1 - 1 / 690, 1 / 690, 0, 0]),
    ],
)
def test_tokens_are_drawn_by_their_shares(model, monkeypatch, settings, shares):
    logits = np.log(np.float32([0.5, 0.3, 0.15, 0.05]))
    monkeypatch.setattr("samediff.language.decoder.Decoder.logits", lambda *_: logits.copy())
    tokens = model.generate([3], max_new_tokens=690, **settings)
    assert tokens == model.generate([3], max_new_tokens=690, **settings)
    counts = np.bincount(tokens, minlength=4)
    np.testing.assert_allclose(counts / 690, shares, atol=0.05)
    np.testing.assert_array_equal(counts > 0, np.array(shares) > 0)


@pytest.mark.parametrize(
    ("prompt", "settings", "error", "words"),
    [
        ("x" * 700, {}, ArgumentError, "700 tokens, but the model's context holds 700"),
        ("", {}, ArgumentError, "empty"),
        ([259], {}, ArgumentError, "no token 259"),
        ([{"role": "user"}], {}, ArgumentError, "message 1"),
        (3.5, {}, ArgumentError, "a prompt cannot be"),
        ("\udc80", {}, ArgumentError, "not valid Unicode"),
        ("x", {"top_p": 2}, ArgumentError, "top_p"),
        ("x", {"max_tokens": 2}, UnknownNameError, "max_new_tokens"),
    ],
)
def test_a_bad_call_is_refused_at_once(model, prompt, settings, error, words):
    with pytest.raises(error, match=words):
        model.stream(prompt, **settings)


def test_only_text_needs_a_tokenizer(folder):
    (folder / "tokenizer.json").unlink()
    model = package.LanguageModel(folder / "model.onnx", backend="reference")
    assert model.generate([7], max_new_tokens=2) == decoders.greedy("spelled", [7], 2)
    with pytest.raises(FileError, match=r"no tokenizer\.json"):
        model.generate("x")


def test_an_encoder_decoder_is_refused(folder):
    proto = decoders.decoder("spelled")
    proto.graph.input.append(onnx.helper.make_tensor_value_info("encoder_hidden_states", 1, [1]))
    onnx.save(proto, folder / "model.onnx")
    with pytest.raises(UnsupportedError, match="encoder-decoder"):
        package.LanguageModel(folder)
    (folder / "config.json").write_text(json.dumps({"is_encoder_decoder": True}))
    with pytest.raises(UnsupportedError, match="encoder-decoder"):
        package.LanguageModel(folder)


def test_only_a_name_that_says_so_goes_to_the_hub(folder, monkeypatch):
    (folder / "onnx").mkdir()
    (folder / "model.onnx").rename(folder / "onnx/model.onnx")
    asked = []
    hub = types.SimpleNamespace(
        list_repo_files=lambda name: ["onnx/model_q4.onnx", "onnx/model.onnx", "tokenizer.json"],
        snapshot_download=lambda name, allow_patterns: asked.extend(allow_patterns) or folder,
    )
    monkeypatch.setitem(sys.modules, "huggingface_hub", hub)
    with pytest.raises(FileError, match="write hf://owner/name"):
        package.LanguageModel("owner/name")
    assert not asked
    assert package.LanguageModel("hf://owner/name").encode("a") == [ord("a")]
    assert [pattern for pattern in asked if ".onnx" in pattern] == ["onnx/model.onnx*"]


def test_the_tokenizer_and_the_settings_are_found_around_a_folder_named_onnx(folder, monkeypatch):
    inner = decoders.write(folder / "onnx")
    (inner / "tokenizer.json").unlink()
    monkeypatch.chdir(inner)
    assert package.LanguageModel("model.onnx").encode("a") == [ord("a")]
    for name in ("tokenizer.json", "config.json"):
        (folder / name).unlink()
    assert package.LanguageModel(inner).context_length == decoders.CONTEXT


@pytest.mark.parametrize("left", ["model.onnx", "chat_template.jinja"])
def test_a_model_is_not_saved_where_anothers_files_would_be_read(samediff, folder, tmp_path, left):
    (folder / "model.onnx").rename(folder / "model_q4.onnx")
    model, out = package.LanguageModel(folder), tmp_path / "tuned"
    for _ in range(2):
        model.save(out)
    (out / left).write_text("an earlier run's")
    with pytest.raises(FileError, match=f"{left}' of another model"):
        model.save(out)
    (data := tmp_path / "data.txt").write_text("some text")
    printed = samediff("finetune", folder, data, "-o", out, status=1).err
    assert "another model" in printed
    assert "Training" not in printed


def pipe(monkeypatch, content):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))


def test_the_command_answers_a_prompt(samediff, folder, says):
    prompts = says("Paris\tit is")
    printed = samediff("generate", folder, "Where?", "--system", "Be brief.")
    assert printed.out == "Paris\tit is\n"
    assert "tokens a second" in printed.err
    assert prompts == [
        [*turn("system", "Be brief."), *turn("user", "Where?"), TURN, *b"assistant:"]
    ]


@pytest.mark.parametrize(("words", "start"), [([], b""), (["Sum:", "-"], b"Sum: ")])
def test_the_command_reads_a_pipe(samediff, folder, says, monkeypatch, words, start):
    prompts = says("done")
    pipe(monkeypatch, b"\xef\xbb\xbfa\r\nb\r\n")
    assert samediff("generate", folder, *words, "--raw").out == "done\n"
    assert prompts == [list(start + b"a\nb")]


@pytest.mark.parametrize(("content", "cause"), [("a".encode("utf-16"), "UTF-8"), (b"", "empty")])
def test_the_command_names_what_is_wrong_with_a_pipe(samediff, folder, monkeypatch, content, cause):
    pipe(monkeypatch, content)
    assert cause in samediff("generate", folder, status=1).err


def test_a_chat_remembers_and_outlives_a_line_that_is_too_long(samediff, folder, says, monkeypatch):
    prompts = says("yes")
    pipe(monkeypatch, b"one\n\n" + b"x" * 800 + b"\ntwo\n")
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    assert "context holds" in samediff("generate", folder).err
    history = [*turn("user", "one"), *turn("assistant", "yes"), *turn("user", "two")]
    assert prompts[1:] == [[*history, TURN, *b"assistant:"]]
