"""Writes a tuned model into a folder like the one that it came from."""

from __future__ import annotations

import os
from pathlib import Path

from samediff.core.errors import ArgumentError, FileError
from samediff.facade.samediff import SameDiff
from samediff.formats.files import made_folder, replacing
from samediff.language.folder import ModelFolder

# By name, since a model may lie among files that are nobody else's business.
_COMPANIONS = (
    *("config.json", "generation_config.json", "genai_config.json", "ort_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
    *("vocab.json", "vocab.txt", "merges.txt", "chat_template.jinja", "chat_template.json"),
)


def save_folder(graph: SameDiff, source: ModelFolder, path: str | os.PathLike[str]) -> Path:
    """Returns the graph's file."""
    if str(path).lower().endswith((".onnx", ".samediff")):
        raise ArgumentError(
            "name a folder, for the tokenizer too. For the file alone, use graph.save.",
            str(path),
        )
    root = made_folder(path)
    file = root / source.graph_file.relative_to(source.root).with_suffix(".onnx")
    made_folder(file.parent)
    graph.save(file)
    for name in _COMPANIONS:
        if (original := source.root / name).is_file():
            try:
                content = original.read_bytes()
            except OSError as error:
                raise FileError(f"it cannot be read: {error.strerror}.", str(original)) from None
            with replacing(root / name) as copy:
                copy.write(content)
    return file
