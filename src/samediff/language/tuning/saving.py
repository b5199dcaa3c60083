"""Writes a tuned model into a folder like the one that it came from."""

from __future__ import annotations

import itertools
import json
import os
from pathlib import Path

from samediff.core.errors import ArgumentError, FileError, some_quoted
from samediff.facade.samediff import SameDiff
from samediff.formats.files import made_folder, replacing
from samediff.language.folder import USUAL_GRAPHS, ModelFolder
from samediff.training.classifiers.head import recorded_classes

# By name, since a model may lie among files that are nobody else's business.
_COMPANIONS = (
    *("config.json", "generation_config.json", "genai_config.json", "ort_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
    *("vocab.json", "vocab.txt", "merges.txt", "chat_template.jinja", "chat_template.json"),
)


def require_no_other_model(path: Path, source: ModelFolder) -> None:
    """Refuse a folder with files that would stay, and be read in the place of those saved."""
    root, own = path.expanduser(), _graph_name(source)
    if root.exists() and source.root.exists() and root.samefile(source.root):
        return
    graphs = itertools.takewhile(lambda name: name != own, USUAL_GRAPHS)
    others = (name for name in _COMPANIONS if not (source.root / name).exists())
    if found := [name for name in (*graphs, *others) if (root / name).exists()]:
        raise FileError(
            f"it has {some_quoted(found)} of another model, which would be taken for this one's. "
            "Name another folder, or empty this one.",
            str(path),
        )


def _graph_name(source: ModelFolder) -> str:
    return source.graph_file.relative_to(source.root).with_suffix(".onnx").as_posix()


def save_folder(
    graph: SameDiff, source: ModelFolder, path: str | os.PathLike[str], keep_signature: bool = True
) -> None:
    if str(path).lower().endswith((".onnx", ".samediff")):
        raise ArgumentError(
            "name a folder, for the tokenizer too. For the file alone, use graph.save.",
            str(path),
        )
    root = made_folder(path)
    require_no_other_model(Path(root), source)
    file = root / _graph_name(source)
    made_folder(file.parent)
    graph.save(file, keep_signature=keep_signature)
    for name in _COMPANIONS:
        if (original := source.root / name).is_file():
            try:
                content = original.read_bytes()
            except OSError as error:
                raise FileError(f"it cannot be read: {error.strerror}.", str(original)) from None
            if name == "config.json" and (classes := recorded_classes(graph)):
                labels = {"id2label": dict(enumerate(classes))}
                numbers = {"label2id": {label: i for i, label in enumerate(classes)}}
                content = json.dumps(source.settings(name) | labels | numbers, indent=2).encode()
            with replacing(root / name) as copy:
                copy.write(content)
