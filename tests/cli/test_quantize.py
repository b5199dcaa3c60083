"""`samediff quantize`"""

import json
import re
import shutil

import numpy as np
import onnx
import pytest
from language import decoders, pupils
from quantizing.small_models import correlated, dense, error, mobile, rows

import samediff as sd

QUICK = ["--backend", "reference"]
TEXT = "the quick brown fox jumps over the lazy dog, and then 12 more do.\n" * 8


def test_arrays_give_a_small_file_and_a_report(samediff, tmp_path):
    onnx.save(model := dense(), "model.onnx")
    np.savez("data.npz", features=(x := correlated(40))[:32], labels=np.arange(32))
    printed = samediff("quantize", "model.onnx", "data.npz", "-o", "small.onnx", *QUICK)

    found = error(onnx.load("small.onnx"), model, rows({"x": x}, 32))
    assert found < 0.02
    assert found / 2 < float(re.search(r"relative error +0 +(\S+)", printed.out)[1]) < found * 2
    sizes = [
        f"{(tmp_path / f'{name}.onnx').stat().st_size / 1e6:.3f}" for name in ("model", "small")
    ]
    assert list(re.search(r"size +(\S+) MB +(\S+) MB", printed.out).groups()) == sizes
    assert "4 held-out examples" in printed.out and "cost most" in printed.out
    assert "Fitting layers" in printed.err


@pytest.mark.parametrize("is_flat", [pytest.param(False, marks=pytest.mark.slow), True])
def test_pictures_need_no_classes(is_flat, samediff, photos):
    onnx.save(mobile(), "model.onnx")
    if is_flat:
        for number, file in enumerate(list(photos.rglob("[0-9].*"))):
            shutil.move(file, photos / f"{number}{file.suffix}")
    options = ["--mean", 0, "--std", 1, "--size", 10, *QUICK]
    printed = samediff("quantize", "model.onnx", photos, "-o", "small.onnx", *options)

    assert "Data: 24 examples" in printed.err and "Skipped 3 files" in printed.err
    red = {"x": np.float32([0.8, 0.15, 0.15])[:, None, None] * np.ones((1, 3, 10, 10), "f")}
    assert error(onnx.load("small.onnx"), mobile(), [red]) < 0.05


def test_a_guess_at_the_scale_of_pixels_is_refused(samediff, photos):
    onnx.save(mobile(), "model.onnx")
    arguments = ["model.onnx", photos / "red", "-o", "small.onnx", "--size", 10, *QUICK]
    assert "Give the --mean" in samediff("quantize", *arguments, status=1).err


@pytest.mark.parametrize("bits", [4, 8])
def test_a_decoders_folder_still_generates_and_learns(bits, samediff):
    pupils.decoder("float")
    with open("text.txt", "w") as file:
        file.write(TEXT)
    printed = samediff("quantize", "float", "text.txt", "-o", "small", "--bits", bits, *QUICK)

    ids = pupils.ids_of("the lazy fox jumps")
    found, expected = (pupils.logits_by_onnxruntime(name, ids) for name in ("small", "float"))
    assert (
        0
        < np.linalg.norm(found - expected)
        < (0.1 if bits == 4 else 0.02) * np.linalg.norm(expected)
    )
    assert "divergence" in printed.out
    model = sd.LanguageModel("small", backend="reference")
    assert model.generate(ids, max_new_tokens=1) == [found[-1].argmax()]
    samediff("finetune", "small", "text.txt", "-o", "tuned", "--epochs", 2, "--lr", 0.01, *QUICK)
    assert not np.allclose(pupils.logits_by_onnxruntime("tuned", ids), found, atol=1e-2)


@pytest.mark.parametrize(
    "form",
    [
        "fused",
        "merged",
        *(pytest.param(x, marks=pytest.mark.slow) for x in ("spelled", "uncached")),
    ],
)
def test_each_form_of_decoder_reads_chats(form, samediff, tmp_path):
    decoders.write(tmp_path / "float", form)
    chats = [{"messages": pupils.chat(f"what is {i} squared?", str(i * i))} for i in range(12)]
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    samediff("quantize", "float", "chats.jsonl", "-o", "small", *QUICK)

    prompt, model = list(b"what is 5"), sd.LanguageModel("small", backend="reference")
    assert model.generate(prompt, max_new_tokens=1) == decoders.greedy(form, prompt, 1)
    sizes = [(tmp_path / name / "model.onnx").stat().st_size for name in ("small", "float")]
    assert sizes[0] < 0.8 * sizes[1]


@pytest.mark.parametrize(("name", "header"), [("lines.txt", ""), ("table.csv", "text\n")])
def test_an_encoder_reads_a_text_from_each_line(name, header, samediff, tmp_path):
    pupils.encoder("float")
    lines = [" ".join(TEXT.replace(",", "").split()[i : 2 * i + 2]) for i in range(16)]
    (tmp_path / name).write_text(header + "\n".join(lines))
    samediff("quantize", "float", name, "-o", "small.onnx", *QUICK)

    ids = np.array([pupils.ids_of("a lazy fox")])
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
    assert 0 < error(onnx.load("small.onnx"), onnx.load("float/model.onnx"), [feeds]) < 0.03


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("model.onnx few.npz -o small.onnx", "too few examples: 3"),
        ("model.onnx other.npz -o small.onnx", "holds 'a', 'b', but the model needs 'x'"),
        ("model.onnx few.npz -o model.onnx", "would be lost"),
        ("model.onnx few.npz -o small.onnx --mean 0.5", "apply to image files"),
        ("model.onnx float -o small.onnx", "no images"),
        ("model.onnx short.txt -o small.onnx", "the model takes no tokens"),
        ("float short.txt -o small", "too few tokens"),
        ("float short.txt -o float", "would be lost"),
    ],
)
def test_a_mistake_is_explained_and_writes_nothing(arguments, words, samediff, tmp_path):
    onnx.save(dense(), "model.onnx")
    pupils.decoder("float")
    np.savez("few.npz", x=correlated(3))
    np.savez("other.npz", a=correlated(9), b=correlated(9))
    (tmp_path / "short.txt").write_text("too short")
    assert words in samediff("quantize", *arguments.split(), *QUICK, status=1).err
    assert not list(tmp_path.glob("small*"))
