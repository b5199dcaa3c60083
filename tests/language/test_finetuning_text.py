"""`samediff finetune` on text, and the files that it reads."""

import csv
import json
import re
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from language.pupils import chat, decoder, encoder, ids_of
from onnxruntime.quantization import quantize_dynamic

import samediff as sd
from samediff.language.tuning.data_files import read_records

PAIRS = [{"prompt": "a, b", "completion": " 1\n2"}, {"prompt": "c", "completion": "3"}]
CLEAN = 'prompt,completion\n"a, b"," 1\n2"\nc,3\n'
LINES = "".join(json.dumps(pair) + "\n" for pair in PAIRS)
QUICK = ["--epochs", 2, "--backend", "reference"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("d.csv", CLEAN),
        ("d.csv", "\ufeff" + CLEAN.replace("\n", "\r\n")),
        ("d.CSV", 'sep=;\n;;\n Prompt ;COMPLETION;\na, b;" 1\n2";\n\n;;\nc;3'),
        ("d.tsv", 'id\tcompletion\tprompt\n1\t" 1\n2"\ta, b\nid\tcompletion\tprompt\n2\t3\tc\n'),
        ("d.csv", 'prompt, completion\n"a, b", " 1\n2"\nc, 3\n'),
        ("d.jsonl", LINES),
        ("d.jsonl", "\ufeff\n" + LINES.replace("\n", "\r\n\r\n").replace("prompt", "Prompt")),
        ("d.jsonl", LINES.replace('"3"', "3")),
        ("d.json", json.dumps(PAIRS, indent=2)),
    ],
)
def test_files_as_people_save_them_give_the_same_examples(name, text, tmp_path):
    (path := tmp_path / name).write_bytes(text.encode())
    assert [record for _, record in read_records(path)] == PAIRS


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("d.csv", CLEAN + "d,e,f\n", "line 5: it has 3 cells"),
        ("d.csv", CLEAN + 'd,"e\nf,g\n', "line 5: it is no valid CSV"),
        ("d.csv", CLEAN + "d\n", "line 5: its 'completion' is empty"),
        ("d.csv", "text,label\na,\n", "line 2: its 'label' is empty"),
        ("d.csv", "my data\n" + CLEAN, "line 1: the first row must name the columns"),
        ("d.csv", "text,text\na,b\n", "two columns named 'text'"),
        ("d.csv", "text\n", "no examples"),
        ("d.csv", "text\na\né\n".encode("latin-1"), "line 3: it is not UTF-8"),
        ("d.txt", "text".encode("utf-16"), "not UTF-8"),
        ("d.txt", " \n", "it is empty"),
        ("d.jsonl", LINES + '\n{"text": "a\n', "line 4: it is no valid JSON"),
        ("d.jsonl", LINES + '{"question": "a"}', "line 3: it needs 'text'"),
        ("d.jsonl", LINES + '{"messages": [{"role": "user"}]}', "line 3: message 1 is"),
    ],
)
def test_a_bad_line_is_an_error_with_its_number(name, content, words, samediff):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    assert words in samediff("finetune", decoder("m"), name, "-o", "t", status=1).err
    assert not Path("t").exists()


@pytest.mark.parametrize(
    ("name", "text", "options", "words"),
    [
        ("d.txt", "abc de\n" * 10, ["--max-length", 11], "7 examples of 76 tokens, of which 69"),
        ("d.csv", CLEAN, ["--full"], "in all weights"),
        ("d.jsonl", LINES, ["--max-length", 6, "--lora", 2], "1 of 2 examples are too long"),
    ],
)
@pytest.mark.filterwarnings("default")
def test_text_tunes_a_decoder_into_a_folder(name, text, options, words, samediff):
    Path(name).write_text(text)
    printed = samediff("finetune", decoder("m"), name, "-o", "t", *QUICK, *options)
    assert words in printed.err
    assert re.search(r"training loss +held-out loss\n +1 .*\n +2 ", printed.out)
    assert (
        sd.LanguageModel("t").graph["v_proj"].value != sd.load("m/model.onnx")["v_proj"].value
    ).any()
    assert not list(Path().glob("*.samediff"))


def test_a_stopped_run_resumes_to_the_same_file(samediff, monkeypatch):
    Path("d.jsonl").write_text("".join(json.dumps({"messages": chat(x, x)}) + "\n" for x in "abc"))
    command = ["finetune", decoder("m", bits=4), "d.jsonl", *QUICK, "--batch-size", 1, "-o"]
    samediff(*command, "whole")
    with monkeypatch.context() as patch:
        save = sd.CheckpointListener.epoch_end

        def stop(listener, at):
            save(listener, at)
            raise KeyboardInterrupt

        patch.setattr(sd.CheckpointListener, "epoch_end", stop)
        assert "--resume" in samediff(*command, "parts", status=130).err
    assert sd.load("parts.checkpoint.samediff").training_state.epoch == 1
    samediff(*command, "parts", "--resume")
    assert Path("parts/model.onnx").read_bytes() == Path("whole/model.onnx").read_bytes()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["-o", "m"], "would be lost"),
        (["-o", "t.onnx"], "name a folder"),
        (["-o", "d.csv"], "it is a file"),
        (["-o", "t", "--head-only"], "is for classifiers"),
        (["-o", "t", "--full", "--lora", 2], "Choose one"),
    ],
)
def test_what_cannot_work_is_refused_before_training(options, words, samediff):
    Path("d.csv").write_text(CLEAN)
    assert words in samediff("finetune", decoder("m"), "d.csv", *options, status=1).err


def test_a_quantised_encoder_keeps_its_integers_beside_the_adapters(samediff):
    quantize_dynamic(encoder("m") / "model.onnx", "m/model.onnx", ["MatMul"])
    Path("d.csv").write_text("text,label\nab,0\n12,1\nba,0\n21,1\n")
    samediff("finetune", "m", "d.csv", "-o", "t", *QUICK)
    before, after = (sd.load(f"{name}/model.onnx") for name in "mt")
    name = "up_proj_quantized"
    np.testing.assert_array_equal(after[name].value, before[name].value)
    assert after[f"{name}.lora_b"].value.any()


def test_data_for_the_other_kind_of_model_says_which_columns_would_work(samediff):
    Path("labels.csv").write_text("text,label\na,0\nb,1\n")
    Path("pairs.csv").write_text(CLEAN)
    printed = samediff("finetune", decoder("d"), "labels.csv", "-o", "t", status=1)
    assert "name the columns 'prompt' and 'completion'" in printed.err
    printed = samediff("finetune", encoder("e"), "pairs.csv", "-o", "t", status=1)
    assert "give the data a 'text' and a 'label'" in printed.err


def test_labels_that_differ_only_in_spelling_are_refused(samediff):
    Path("d.csv").write_text("text,label\na,good\nb,bad\nc,Good.\n")
    printed = samediff("finetune", encoder("m"), "d.csv", "-o", "t", status=1)
    assert "line 4: its label is 'Good.', and an earlier one 'good'" in printed.err


def test_labelled_texts_tune_an_encoder_into_a_classifier(samediff):
    rng = np.random.default_rng(0)
    kinds = {"digits": "0123", "letters": "abcd", "marks": "?.,:"}
    rows = [("".join(rng.choice([*x], n)), kind) for kind, x in kinds.items() for n in range(2, 12)]
    with open("d.csv", "w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *rows])
    options = ["--epochs", 8, "--batch-size", 8, "--lr", 0.03]
    assert "is added" in samediff("finetune", encoder("m"), "d.csv", "-o", "t", *options).err
    assert json.loads(samediff("evaluate", "t", "d.csv", "--json").out)["accuracy"] == 1
    names = json.loads(Path("t/config.json").read_text())["id2label"]
    ids = np.array([ids_of("abdc"), ids_of("?.,?")])
    feeds = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    (logits,) = onnxruntime.InferenceSession("t/model.onnx").run(None, feeds)
    assert [names[str(i)] for i in logits.argmax(1)] == ["letters", "marks"]
