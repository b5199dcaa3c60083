"""The cache of machine code is shared, private and bounded, and changes no result."""

import os
import stat

import pytest
from backends.support import batch, check, dense_layer, finish, posix_only, start

from samediff.compiler.llvm import disk_cache, objects

KEY = f"{1:064x}"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SAMEDIFF_CACHE_DIR", str(tmp_path))
    disk_cache.write(KEY, b"code")
    assert disk_cache.read(KEY) == b"code"
    return tmp_path / "code"


def run_and_count_compilations():
    modules, parse = [], objects._module
    objects._module = lambda function, *rest: modules.append(function) or parse(function, *rest)
    check(dense_layer(), batch(900))
    print(len(modules))


def compilations(folder, processes=1):
    started = [
        start(run_and_count_compilations, SAMEDIFF_CACHE_DIR=folder) for _ in range(processes)
    ]
    return sum(int(finish(process)) for process in started)


@pytest.mark.slow
def test_four_processes_fill_one_cache_and_damage_changes_no_result(tmp_path):
    assert compilations(tmp_path, 4) > 0
    assert compilations(tmp_path) == 0
    swapped, flipped, empty, *cut = entries = sorted((tmp_path / "code").iterdir())
    assert all(len(path.name) == len(KEY) for path in entries)

    content = flipped.read_bytes()
    swapped.write_bytes(content)
    flipped.write_bytes(content[:200] + bytes([content[200] ^ 1]) + content[201:])
    empty.write_bytes(b"")
    for path in cut:
        path.write_bytes(path.read_bytes()[:-9])
    assert compilations(tmp_path) == compilations(tmp_path / "empty")
    assert all(cache_entry.stat().st_size for cache_entry in entries)


def test_an_unwritable_cache_changes_no_result(tmp_path):
    (tmp_path / "file").touch()  # permissions would not stop root
    assert compilations(tmp_path / "file") > 0


@posix_only
@pytest.mark.parametrize("make", [os.mkdir, getattr(os, "mkfifo", None)], ids=["folder", "pipe"])
def test_an_entry_that_is_no_file_is_a_miss(make, folder):
    (folder / KEY).unlink()
    make(folder / KEY)
    assert disk_cache.read(KEY) is None
    disk_cache.write(KEY, b"code")
    assert os.listdir(folder) == [KEY]


@posix_only
def test_the_cache_is_private(folder, monkeypatch):
    modes = {folder: 0o700, folder / KEY: 0o600}
    for path, mode in modes.items():
        assert stat.S_IMODE(path.stat().st_mode) == mode
        path.chmod(mode | 0o020)
        assert disk_cache.read(KEY) is None
        path.chmod(mode)
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    assert disk_cache.read(KEY) is None


def test_the_cache_keeps_what_was_used_last_and_what_is_not_its_own(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "MOST_BYTES", 10 * 4096)
    numbers = range(
        disk_cache.BYTES_PER_TRIM - 20, disk_cache.BYTES_PER_TRIM + 1
    )  # only the last trims
    keys = [f"{number:064x}" for number in numbers]
    for name in ("notes.txt", f"{KEY}dead.part"):
        (folder / name).write_text("old")
        os.utime(folder / name, (0, 0))
    for second, key in enumerate(keys, 1):
        disk_cache.write(key, b"code")
        os.utime(folder / key, (second, second))
    assert set(os.listdir(folder)) == {"notes.txt", KEY, *keys[-10:]}
