"""Lists the pictures of a data set that has a subfolder for each class."""

from __future__ import annotations

import mimetypes
from collections.abc import Iterator
from pathlib import Path

from samediff.core.errors import FileError
from samediff.training.classifiers.pictures import fault_of, is_picture_file

_NO_PICTURE = "it is in no format that Pillow reads"


def pictures_in(folder: Path) -> tuple[dict[str, list[Path]], dict[Path, str]]:
    """Each class's pictures, and the files that are left out, with the reason for each."""
    classes, skipped = {}, {}
    for entry in _entries(folder):
        if not entry.is_dir():
            skipped[entry] = "it is in no class's folder"
            continue
        kept, lost = _sorted_out(entry, {folder.resolve(), *folder.resolve().parents})
        if kept:
            classes[entry.name] = kept
        _require_most_pictures(entry, len(kept), lost)
        skipped |= lost
    if not classes:
        raise FileError(
            "it has no subfolders with images. Make one for each class: cats/1.jpg, dogs/1.jpg.",
            str(folder),
        )
    return classes, skipped


def pictures_under(folder: Path) -> tuple[list[Path], dict[Path, str]]:
    """As `pictures_in`, at any depth and without classes."""
    kept, lost = _sorted_out(folder, set(folder.resolve().parents))
    if not kept:
        raise FileError("it has no images that Pillow reads.", str(folder))
    return kept, lost


def _sorted_out(folder: Path, seen: set[Path]) -> tuple[list[Path], dict[Path, str]]:
    files = _files_under(folder, seen)
    faults = {x: fault_of(x) if is_picture_file(x) else _NO_PICTURE for x in files}
    lost = {file: fault for file, fault in faults.items() if fault}
    return [file for file in faults if file not in lost], lost


def _entries(folder: Path) -> Iterator[Path]:
    for entry in sorted(folder.iterdir()):
        if entry.name.startswith((".", "__MACOSX")):
            continue
        if not entry.exists() and not entry.suffix:  # any number of pictures may have lain there
            raise FileError(
                f"it links to {entry.readlink()}, which is missing. Mend or remove the link.",
                str(entry),
            )
        yield entry


def _files_under(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Through links too, but never into a folder that has been `seen`."""
    if (real := folder.resolve()) not in seen:
        seen.add(real)
        for entry in _entries(folder):
            yield from _files_under(entry, seen) if entry.is_dir() else [entry]


def _require_most_pictures(folder: Path, kept: int, lost: dict[Path, str]) -> None:
    """Without them, a score would be that of the other classes."""
    pictures = [file for file in lost if is_picture_file(file)]
    if not kept and not pictures:  # they may be in a camera's raw format, or a scanner's
        pictures = [file for file in lost if not _is_text(file)]
    if len(pictures) > kept:
        raise FileError(
            f"{len(pictures)} of this class's {len(pictures) + kept} images cannot be read, such "
            f"as {pictures[0].relative_to(folder)}: {lost[pictures[0]]}. Convert or remove those "
            "that cannot be used.",
            str(folder),
        )


def _is_text(file: Path) -> bool:
    kind = mimetypes.guess_type(file.name)[0] or ""
    return kind.startswith("text/") or kind.endswith(("/json", "/xml"))
