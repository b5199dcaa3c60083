"""The files of a language model, as Optimum and the GenAI builder lay them out."""

from __future__ import annotations

import importlib
import json
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import Any

from samediff.core.errors import ArgumentError, FileError, UnsupportedError, some_quoted

_HUB = "hf://"
# Where a folder has several graphs, the first of these.
USUAL_GRAPHS = tuple(
    f"{folder}{name}.onnx"
    for name in ("model", "decoder_model_merged", "decoder_model")
    for folder in ("", "onnx/")
)
_SUFFIXES = (".onnx", ".samediff")
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "n_ctx")

ENCODER_DECODER = (
    "it is an encoder-decoder model, such as T5 or Whisper, and LanguageModel takes only a "
    "decoder. Run its parts with samediff.load or InferenceSession."
)


@dataclass(frozen=True)
class ModelFolder:
    """`root` has the tokenizer and the settings. The graph lies in it, or in its `onnx` folder."""

    root: Path
    graph_file: Path

    @classmethod
    def at(cls, source: str | os.PathLike[str]) -> ModelFolder:
        """From a folder, a graph's file, or hf://owner/name, which may go on to name a file."""
        if not isinstance(source, str | os.PathLike) or not (name := os.fsdecode(source)):
            raise ArgumentError(
                f"{source!r:.60} is no path. Pass a model's folder or file, or 'hf://owner/name'."
            )
        path = _downloaded(name) if name.startswith(_HUB) else Path(os.path.expanduser(name))
        if not os.path.exists(path):
            hub = f" For a model on Hugging Face, write {_HUB}{name}." * (name.count("/") == 1)
            raise FileError(f"there is no such file or folder.{hub}", name)
        if path.is_dir():
            found = [*path.glob("*"), *path.glob("onnx/*")]
            path /= _graph_among([file.relative_to(path).as_posix() for file in found], name)
        root = path.parent
        if root.absolute().name == "onnx" and not (root / "tokenizer.json").exists():
            above = root.parent if root.name else root.absolute().parent
            if (above / "tokenizer.json").exists() or not any(root.glob("*config.json")):
                root, path = above, above / "onnx" / path.name
        folder = cls(root, path)
        if folder.config.get("is_encoder_decoder"):
            raise UnsupportedError(ENCODER_DECODER, name)
        return folder

    def text(self, name: str) -> str | None:
        """The file of this name, if there is one."""
        path = self.root / name
        try:
            return path.read_text("utf-8-sig")
        except FileNotFoundError:
            return None
        except OSError as error:
            raise FileError(f"it cannot be read: {error.strerror}.", str(path)) from None
        except UnicodeDecodeError:
            raise FileError("it is not UTF-8. Save it in that encoding.", str(path)) from None

    def settings(self, name: str) -> dict[str, Any]:
        """What the JSON file of this name holds, or nothing if there is none."""
        try:
            found = json.loads(self.text(name) or "{}")
        except (ValueError, RecursionError) as error:
            raise FileError(f"it is no valid JSON: {error}.", str(self.root / name)) from None
        if not isinstance(found, dict):
            raise FileError("it must hold a JSON object.", str(self.root / name))
        return found

    @cached_property
    def config(self) -> dict[str, Any]:
        """The model's settings from either exporter, in one flat dictionary."""
        genai = self.settings("genai_config.json").get("model", {})
        config = self.settings("config.json")
        return {**genai, **genai.get("decoder", {}), **config, **(config.get("text_config") or {})}

    @cached_property
    def context_length(self) -> int | None:
        """The most tokens that the model takes, if its files say."""
        lengths = map(self.config.get, ("context_length", *_CONTEXT_KEYS))
        return next((length for length in lengths if isinstance(length, int) and length > 0), None)

    @cached_property
    def end_ids(self) -> list[int]:
        """The tokens that the settings say end a text."""
        found: list[int] = []
        for settings in (self.settings("generation_config.json"), self.config):
            ids = settings.get("eos_token_id")
            found += [i for i in (ids if isinstance(ids, list) else [ids]) if isinstance(i, int)]
        return list(dict.fromkeys(found))


def text_library(name: str) -> ModuleType:
    """A module that the extra `text` installs."""
    try:
        return importlib.import_module(name)
    except ImportError:
        raise UnsupportedError(
            f"this needs the package {name.partition('.')[0]}. Run: pip install 'samediff[text]'"
        ) from None


def _graph_among(files: list[str], where: str) -> str:
    graphs = sorted(
        file
        for file in files
        if file.endswith(_SUFFIXES) and str(PurePosixPath(file).parent) in (".", "onnx")
    )
    if any(PurePosixPath(file).name.startswith("encoder_model") for file in graphs):
        raise UnsupportedError(ENCODER_DECODER, where)
    for file in USUAL_GRAPHS:
        if file in graphs:
            return file
    if len(graphs) == 1:
        return graphs[0]
    if graphs:
        raise FileError(f"it has several models: {some_quoted(graphs)}. Name one of them.", where)
    raise FileError(
        "it has no .onnx file. Export one with `optimum-cli export onnx`, or with the model "
        "builder of ONNX Runtime GenAI.",
        where,
    )


def _downloaded(name: str) -> Path:
    """The graph's file in the hub's cache, with its data and its small companions."""
    owner, _, rest = name.removeprefix(_HUB).partition("/")
    model, _, inner = rest.strip("/").partition("/")
    if not (owner and model):
        raise ArgumentError(f"{name!r} names no model. Write it as {_HUB}owner/name.")
    hub, repository = text_library("huggingface_hub"), f"{owner}/{model}"
    try:
        if not inner.endswith(_SUFFIXES):
            prefix = f"{inner}/" if inner else ""
            files = [
                x.removeprefix(prefix) for x in _files(hub, repository) if x.startswith(prefix)
            ]
            inner = prefix + _graph_among(files, name)
        folder = PurePosixPath(inner).parent
        roots = {folder, folder.parent if folder.name == "onnx" else folder}
        small = ("*config.json", "tokenizer.json", "special_tokens_map.json", "chat_template.*")
        wanted = [f"{inner}*", *(str(root / pattern) for root in roots for pattern in small)]
        return Path(hub.snapshot_download(repository, allow_patterns=wanted), inner)
    except (FileError, UnsupportedError):
        raise
    except Exception as error:  # the hub's own errors, and those of its HTTP library
        reason = str(error).strip().partition("\n")[0]
        raise FileError(f"it cannot be downloaded: {reason}", name) from None


def _files(hub: ModuleType, repository: str) -> list[str]:
    """Those in the repository or, without a network, those that were downloaded before."""
    try:
        return list(hub.list_repo_files(repository))
    except Exception as error:
        try:
            root = Path(hub.snapshot_download(repository, local_files_only=True))
        except OSError:
            raise error from None
        return [file.relative_to(root).as_posix() for file in root.rglob("*")]
