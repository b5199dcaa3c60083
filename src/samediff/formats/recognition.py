"""Tells model files apart by their contents, and says what a file is if it cannot be loaded."""

from __future__ import annotations

import difflib
import enum
import re
import shlex
from fnmatch import fnmatch
from pathlib import Path

from samediff.core.errors import FileError, quoted
from samediff.formats.nd4j.arrays import is_array_file
from samediff.formats.zips import ZIP_MAGIC, open_zip

ARCHIVE_INDEX = "samediff.json"


class Format(enum.Enum):
    """What can be loaded, with the extensions that it usually has."""

    ONNX = (".onnx",)
    TENSORFLOW = (".pb", ".pbtxt")
    ND4J = (".fb",)
    ARCHIVE = (".samediff",)


_FORMAT_OF_SUFFIX = {suffix: format for format in Format for suffix in format.value}
_SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
_WHAT_LOADS = "samediff loads .onnx, .pb, .pbtxt, .fb and .samediff files, and SavedModel folders."

# What to say of a file that does not load. {path} is quoted for Python, and {argument} for a shell.
_KERAS = (
    "it is a Keras model. Convert it with keras.saving.load_model({path}).export('saved_model'), "
    "and load that folder."
)
_KERAS_HDF5 = (
    _KERAS.replace("Keras model", "Keras model in HDF5 form")
    + " If it holds only weights, build the model with its own code and use model.load_weights."
)
_KERAS_WEIGHTS_NAME = r"\.weights(_\d+)?\.h5\Z"  # Keras numbers the shards of a large model
_KERAS_WEIGHTS = (
    "it holds the weights of a Keras model, but no graph. Build the model with its own code, call "
    "model.load_weights({path}) and model.export('saved_model'), and load that folder."
)
_PYTORCH = (
    "it is a PyTorch file, which needs PyTorch and often the model's code. Load it there, and "
    "convert it with torch.onnx.export(model, (example_input,), 'model.onnx')."
)
_TFLITE = (
    "it is a TensorFlow Lite model. Convert it with: "
    "python -m tf2onnx.convert --tflite {argument} --output model.onnx"
)
_SAFETENSORS = (
    "it is a safetensors file, which holds weights but no graph. For a Hugging Face model, convert "
    "its folder with: optimum-cli export onnx --model FOLDER --task TASK converted"
)
_PICKLE = (
    "it is a Python pickle, as older PyTorch and scikit-learn write, and could run any code. "
    "Load it in the library that made it, and convert it with torch.onnx.export or skl2onnx."
)
_NUMPY = "it holds NumPy arrays, not a model. Read it with numpy.load({path})."
_PACKED = "it is a compressed archive. Unpack it, and load the model inside."
_SHARDED_ND4J = (
    "it is in ND4J's later, sharded format. In Java, convert it with graph.asFlatFile(file)."
)

# Patterns for the first bytes of a file: what a download leaves in the place of any, and others.
STAND_INS = {
    rb"version https://(git-lfs|hawser)\.": (
        "it is a Git LFS pointer, not the model itself. Fetch the model with: git lfs pull"
    ),
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html|head|body|\?xml|!--)": (
        "it is an HTML or XML page, not a model: a download saved the page that links to the "
        "model, or an error. Download the raw file."
    ),
}
_SIGNATURES = STAND_INS | {
    rb"\x89HDF\r\n": _KERAS_HDF5,
    rb"....TFL3": _TFLITE,
    rb"....ORTM": "it is in ONNX Runtime's own format. Load the .onnx file that it was made from.",
    rb".....\0\0\0\{\s*\"": _SAFETENSORS,
    rb"\x80[\x02-\x05]": _PICKLE,
    rb"GGUF": "it is a GGUF file, which holds weights but no graph. Use an ONNX export instead.",
    rb"\x93NUMPY": _NUMPY,
    rb"SDNB": _SHARDED_ND4J,
    rb"\x1f\x8b\x08|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|.{257}ustar": _PACKED,
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a": "it is a picture, not a model.",
    rb"\0+\Z": "it begins with nothing but zeros, as an unfinished download does. Fetch it again.",
}
# Patterns for the names in a zip file.
_MEMBERS = {
    "*model.weights.h5": _KERAS,
    "*/data.pkl": _PYTORCH,
    "*archive_format": _PYTORCH,
    "*serialized_exported_program.json": _PYTORCH,
    "*.sdnb": _SHARDED_ND4J,
    "coefficients.bin": (
        "it is a Deeplearning4j layer network, not a SameDiff graph. Only those can be loaded."
    ),
    "*.onnx": _PACKED,
    "*.pb": _PACKED,
    "*.samediff": _PACKED,
    "*.npy": _NUMPY,
}
# For a file whose contents gave nothing away.
_SUFFIXES = {
    **dict.fromkeys([".keras", ".h5", ".hdf5"], _KERAS),
    **dict.fromkeys([".pt", ".pth", ".pt2"], _PYTORCH),
    ".tflite": _TFLITE,
    ".safetensors": _SAFETENSORS,
}


def recognise(path: Path) -> Format:
    """The format of a file or folder. Its contents decide; its extension only breaks a tie."""
    if path.is_dir():
        return _recognise_folder(path)
    start, suffix = read_start(path), path.suffix.lower()
    if start.startswith(ZIP_MAGIC):
        return _recognise_zip(path)
    for signature, message in _SIGNATURES.items():
        if re.match(signature, start, re.DOTALL):
            raise _refusal(message, path)
    if is_array_file(start):
        raise _refusal("it is an ND4J array. Read it with samediff.load_array({path}).", path)
    if found := _recognise_start(start, suffix):
        return _within_size(found, path)
    if suffix in _SUFFIXES:
        raise _refusal(_SUFFIXES[suffix], path)
    if suffix != ".pbtxt" and re.fullmatch(rb"[\t\r\n -~]+", start):
        raise FileError(f"it is text, beginning {start[:60].decode()!r}. {_WHAT_LOADS}")
    if suffix in _FORMAT_OF_SUFFIX:
        return _within_size(_FORMAT_OF_SUFFIX[suffix], path)
    raise FileError(f"it is no kind of model that is known. {_WHAT_LOADS}")


def read_start(path: Path) -> bytes:
    """The first bytes of a file, which must exist and hold something."""
    if not path.exists():
        raise FileError(_missing(path))
    if not path.is_file():
        raise FileError("it is not a regular file.")
    with path.open("rb") as file:
        start = file.read(1024)
    if not start:
        raise FileError("the file is empty, as after a failed download or copy. Fetch it again.")
    return start


def saved_model_file(path: Path) -> Path | None:
    """The file with a SavedModel's graph, if `path` is that file or its folder."""
    candidates = [path / name for name in _SAVED_MODEL_FILES]
    if path.name in _SAVED_MODEL_FILES:
        candidates.append(path)
    return next(filter(Path.is_file, candidates), None)


def is_flatbuffer(start: bytes) -> bool:
    """ND4J's have no identifier, but begin with the short, aligned offset of their root table."""
    offset = int.from_bytes(start[:4], "little")
    return 8 <= offset <= 128 and offset % 4 == 0


def is_onnx(start: bytes) -> bool:
    """Protobuf has no magic number, but writes fields in order, and ONNX's first is its version."""
    return bool(re.match(rb"\x08[\x02-\x7f][\x12\x1a\x22\x28\x32\x3a]", start))


def _within_size(format: Format, path: Path) -> Format:
    """Protobuf and FlatBuffers end at 2 GiB, and their readers would first load the whole file."""
    is_one_message = format in (Format.TENSORFLOW, Format.ND4J) and path.suffix.lower() != ".pbtxt"
    if is_one_message and (size := path.stat().st_size) >= 2**31:
        raise FileError(
            f"it has {size / 2**30:,.1f} GiB, and a graph of TensorFlow or ND4J has less than 2, "
            f"so it is no model or it is damaged. {_WHAT_LOADS}"
        )
    return format


def _recognise_start(start: bytes, suffix: str) -> Format | None:
    if is_flatbuffer(start):
        return Format.ND4J
    if is_onnx(start):
        return Format.ONNX
    graph_def = rb"\x0a[\x80-\xff]{0,4}[\x00-\x7f]\x0a[\x80-\xff]?[\x01-\x7f][\w./-]+\x12"
    text = rb"(\s|#[^\n]*\n)*(node|library|versions|saved_model_schema_version)\s*[{:]"
    if re.match(graph_def, start) or re.match(text, start):
        return Format.TENSORFLOW
    return Format.TENSORFLOW if start.startswith(b"\x08\x01\x12") and suffix != ".onnx" else None


def _recognise_zip(path: Path) -> Format:
    with open_zip(path) as archive:
        if ARCHIVE_INDEX in archive.names:
            return Format.ARCHIVE
        if any(name.lower().endswith(".fb") for name in archive.names):
            return Format.ND4J
        for pattern, message in _MEMBERS.items():
            if any(fnmatch(name.lower(), pattern) for name in archive.names):
                raise _refusal(message, path)
        if any(is_flatbuffer(archive.read(name, 4)) for name in archive.names):
            return Format.ND4J
        found = quoted(archive.names[:5]) or "nothing"
    raise FileError(f"it is a zip file that holds no model, but {found}. {_WHAT_LOADS}")


def _recognise_folder(folder: Path) -> Format:
    if path := saved_model_file(folder):
        return recognise(path)
    inside = sorted([*folder.glob("*"), *folder.glob("*/*")])
    models = [
        str(path.parent if path.name in _SAVED_MODEL_FILES else path)
        for path in inside
        if path.suffix.lower() in _FORMAT_OF_SUFFIX or path.suffix.lower() in _SUFFIXES
    ]
    advice = f"Name a model inside it: {quoted(models[:5])}." if models else _WHAT_LOADS
    raise FileError(f"it is a folder without a saved_model.pb. {advice}")


def _missing(path: Path) -> str:
    if re.match(r"\w\w+:[/\\]", str(path)):
        return "it is an address, not a file. Download the model first."
    if path.is_symlink():
        return f"it is a link to {str(path.readlink())!r}, which does not exist."
    if not path.parent.is_dir():
        return f"there is no folder {str(path.parent.absolute())!r}."
    names = {entry.name.lower(): entry.name for entry in path.parent.iterdir()}
    close = [names[name] for name in difflib.get_close_matches(path.name.lower(), names, 3, 0.7)]
    advice = f" The closest names are {quoted(close)}." if close else ""
    return f"there is no such file in {str(path.parent.absolute())!r}.{advice}"


def _refusal(message: str, path: Path) -> FileError:
    if message in (_KERAS, _KERAS_HDF5) and re.search(_KERAS_WEIGHTS_NAME, path.name.lower()):
        message = _KERAS_WEIGHTS
    return FileError(message.format(path=repr(str(path)), argument=shlex.quote(str(path))))
