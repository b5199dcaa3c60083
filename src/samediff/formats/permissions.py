"""Giving a new file the owner, group and rights of those that it replaces."""

import os
import stat
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

_ACL = "system.posix_acl_access"


def create_like(path: Path, older: Sequence[Path]) -> BinaryIO:
    """A new file that is like the first `older` one, less the rights that any other withholds."""
    # Rights are checked when a file is opened, so it must be private from the start.
    mode = 0o600 if older else 0o666
    file = open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode))  # noqa: SIM115
    if older and sys.platform != "win32":
        with suppress(OSError):  # not every file system has rights, and at worst it stays private
            _copy_rights(file.fileno(), older)
    return file


def _copy_rights(descriptor: int, older: Sequence[Path]) -> None:
    first = older[0].stat()
    for owner, group in ((-1, first.st_gid), (first.st_uid, -1)):
        with suppress(OSError):  # it takes a member of the group, and root
            os.fchown(descriptor, owner, group)
    mode, acl = stat.S_IMODE(first.st_mode), _acl_of(older[0])
    for path in older:
        status = path.stat()
        mode &= status.st_mode | stat.S_IRWXU
        if (status.st_gid, _acl_of(path)) != (os.fstat(descriptor).st_gid, acl):
            # The group's bits would be for other people, so all get what everyone had.
            common = 0 if acl or _acl_of(path) else mode & mode >> 3 & stat.S_IRWXO
            mode, acl = mode & stat.S_IRWXU | common << 3 | common, None
    if sys.platform == "linux":
        if acl:
            os.setxattr(descriptor, _ACL, acl)
        elif _acl_of(descriptor):  # the folder's default
            os.removexattr(descriptor, _ACL)
    os.fchmod(descriptor, mode)


def _acl_of(file: Path | int) -> bytes | None:
    """Where a file has an access control list, the group's bits only limit what that grants."""
    if sys.platform == "linux":
        with suppress(OSError):
            return os.getxattr(file, _ACL)
    return None
