"""Writing files so that a failure, Ctrl-C or a kill leaves what was there before."""

import errno
import os
import sys
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeAlias

from samediff.core.errors import FileError
from samediff.formats.permissions import create_like

AnyPath: TypeAlias = str | os.PathLike[str]

_DRAFT = ".samediff-{}.part"
_LOCK = ".samediff-{:08x}.lock"
# A draft that has not been written to for this long was left by a process that was killed.
_ABANDONED_SECONDS = 3600


@contextmanager
def replacing(path: AnyPath) -> Iterator[BinaryIO]:
    """A file to write, which takes the place of `path` only once the block has succeeded."""
    with replacing_together(path) as drafts:
        yield drafts.of(path)


def made_folder(path: AnyPath) -> Path:
    """The folder, which is created if it is not there."""
    folder = Path(os.path.expanduser(path))
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise FileError(f"cannot make the folder {folder}: {reason}.") from None
    return folder


class Drafts:
    """Files that are written under hidden names, beside those that they will replace."""

    def __init__(self, cleanup: ExitStack) -> None:
        self._cleanup = cleanup
        self._drafts: list[tuple[BinaryIO, Path, Path]] = []

    def of(self, path: AnyPath, as_private_as: Sequence[Path] = ()) -> BinaryIO:
        """The draft gives nobody a right that they lack on `path` or on one of the other files."""
        if _is_device(path):
            return self._cleanup.enter_context(open(path, "wb"))
        target = Path(os.path.realpath(path))  # through a link, as a plain write would go
        if target.exists() and not os.access(target, os.W_OK):  # which would not stop a rename
            raise PermissionError(errno.EACCES, f"{target.name} is read-only")
        _remove_abandoned_drafts(target.parent)
        draft = target.with_name(_DRAFT.format(os.urandom(8).hex()))
        self._cleanup.callback(draft.unlink, missing_ok=True)
        older = [file for file in (target, *as_private_as) if file.is_file()]
        file = self._cleanup.enter_context(create_like(draft, older))
        self._drafts.append((file, draft, target))
        return file

    def put_in_place(self) -> None:
        for file, _, _ in self._drafts:
            file.flush()
            os.fsync(file.fileno())
            file.close()
        for _, draft, target in reversed(self._drafts):
            os.replace(draft, target)
            _sync_folder(target.parent)  # or a power cut could undo this rename and keep the next


@contextmanager
def replacing_together(main: AnyPath) -> Iterator[Drafts]:
    """`replacing` for several files. All are put on disk, then in place, the first of them last."""
    with _reporting_failure(main), ExitStack() as cleanup:
        yield (drafts := Drafts(cleanup))
        drafts.put_in_place()


@contextmanager
def sole_writer_of(path: Path) -> Iterator[None]:
    """Waits until no other thread or process is in such a block for the same file."""
    if sys.platform == "win32" or _is_device(path):
        yield
        return
    target = Path(os.path.realpath(path))
    lock = target.with_name(_LOCK.format(zlib.crc32(os.fsencode(target.name.lower()))))
    with _reporting_failure(path):
        while not (held := _locked(lock)):
            pass
        with held:
            try:
                yield
            finally:
                with suppress(OSError):
                    lock.unlink()


def _locked(lock: Path) -> BinaryIO | None:
    """The open lock file, or None if its last holder removed it while we waited."""
    import fcntl

    # NFS locks only a file that is open for writing, and one of another user may not be.
    access = os.O_RDWR if os.access(lock, os.W_OK) or not lock.exists() else os.O_RDONLY
    with ExitStack() as cleanup:
        descriptor = os.open(lock, access | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        file = cleanup.enter_context(open(descriptor, "rb"))
        with suppress(OSError):  # some cluster file systems have no locks
            fcntl.flock(file, fcntl.LOCK_EX)
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(descriptor), lock.stat()):
                cleanup.pop_all()
                return file
    return None


@contextmanager
def _reporting_failure(path: AnyPath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        folder = Path(os.path.realpath(path)).parent
        advice = "" if folder.is_dir() else f" Create the folder {folder} first."
        raise FileError(
            f"it cannot be written: {error.strerror or error}.{advice}", os.fspath(path)
        ) from None


def _is_device(path: AnyPath) -> bool:
    """Or a pipe. Those are written to, and must stay what they are."""
    return os.path.exists(path) and not os.path.isfile(path)


def _sync_folder(folder: Path) -> None:
    with suppress(OSError):  # Windows and some file systems have no way to
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _remove_abandoned_drafts(folder: Path) -> None:
    for draft in folder.glob(_DRAFT.format("*")):
        with suppress(OSError):
            if time.time() - draft.stat().st_mtime > _ABANDONED_SECONDS:
                draft.unlink()
