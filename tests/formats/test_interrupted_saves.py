"""A save that is cut short leaves the previous file whole."""

import itertools
import os
import shutil
import signal
import stat
import struct
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import pytest
from backends.support import W, batch, check, dense_layer, finish, posix_only, start

import samediff
from samediff.formats.files import replacing
from samediff.formats.onnx import reading

pytestmark = posix_only


def save_with_little_room(path, options, room, is_fatal):
    """Past `room` bytes a write fails as on a full disk, or the system kills the process."""
    import resource

    graph = dense_layer()
    graph["w"].value = -W[:, :10]
    graph.metadata["notes"] = "." * 3000  # the model is larger than its data, and is buffered
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL if is_fatal else signal.SIG_IGN)
    graph.save(Path(path).parent.with_name(Path(path).name))  # Python writes files as it imports
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
    with pytest.raises(samediff.SameDiffError, match="cannot be written: File too large"):
        graph.save(path, **options)


@pytest.mark.parametrize("is_fatal", [False, True], ids=["full", "killed"])
@pytest.mark.parametrize(
    ("name", "options", "room"),
    [
        ("m.samediff", {}, 1000),
        ("m.onnx", {"external_data": True}, 2000),
        pytest.param("m.onnx", {"external_data": True}, 1000, marks=pytest.mark.slow),
        pytest.param("m.onnx", {}, 1000, marks=pytest.mark.slow),
    ],
)
def test_the_previous_file_stays_whole(name, options, room, is_fatal, tmp_path):
    (folder := tmp_path / "models").mkdir()
    dense_layer().save(folder / name, **options)
    before = {path: path.read_bytes() for path in folder.iterdir()}

    process = start(save_with_little_room, folder / name, options, room, is_fatal)
    finish(process, -signal.SIGXFSZ if is_fatal else 0)

    assert {path: path.read_bytes() for path in before} == before
    check(samediff.load(folder / name), batch(3))
    assert (set(folder.iterdir()) != set(before)) == is_fatal
    for path in folder.iterdir():
        os.utime(path, (time.time() - 4000,) * 2)
    dense_layer().save(folder / name, **options)
    assert set(folder.iterdir()) == set(before)


@pytest.mark.parametrize("renames", range(5))
def test_a_model_fits_its_data_after_each_rename(renames, tmp_path, monkeypatch):
    def replace_until_interrupted(source, target):
        if next(count) == renames:
            raise KeyboardInterrupt
        os.rename(source, target)

    def save(number):
        graph = dense_layer()
        graph["w"].value = np.full_like(W, number)
        graph.metadata["number"] = str(number)
        graph.save(path, external_data=True)

    path = tmp_path / "m[1].onnx"
    save(0)
    os.chmod(f"{path}.data", 0o600)
    monkeypatch.setattr(os, "replace", replace_until_interrupted)
    for number in (1, 2):  # the second save finds what the first one left
        count = itertools.count()
        with suppress(KeyboardInterrupt):
            save(number)
        held = number if renames >= 2 else 0
        model = onnx.load(path)
        assert model.metadata_props[0].value == str(held)
        assert np.full_like(W, held).tobytes() in [w.raw_data for w in model.graph.initializer]
        assert {stat.S_IMODE(data.stat().st_mode) for data in tmp_path.glob("*.data")} == {0o600}

    monkeypatch.undo()
    save(3)
    assert sorted(os.listdir(tmp_path)) == [path.name, f"{path.name}.data"]


def test_a_load_beside_a_save_does_not_mix_their_weights(tmp_path, monkeypatch):
    def read_after_a_save(*arguments):
        monkeypatch.undo()
        graph["w"].value = -W
        graph.save(path, external_data=True)
        return reading.companion_part(*arguments)

    (graph := dense_layer()).save(path := tmp_path / "m.onnx", external_data=True)
    monkeypatch.setattr(reading, "companion_part", read_after_a_save)
    with pytest.raises(samediff.SameDiffError, match=r"saved anew.*Load it again"):
        samediff.load(path)
    check(samediff.load(path), batch(3), -W)


def test_a_save_leaves_the_draft_of_another_alone(tmp_path):
    with replacing(tmp_path / "slow") as file:
        file.write(b"slow")
        dense_layer().save(tmp_path / "quick.samediff")
    assert (tmp_path / "slow").read_bytes() == b"slow"


def test_a_private_file_is_private_while_it_is_replaced(tmp_path):
    (tmp_path / "secret").touch(0o600)
    with replacing(tmp_path / "secret"):
        assert [stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()] == [0o600] * 2


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe.onnx")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    dense_layer().save(pipe)
    with open(reader, "rb") as file:
        assert W.tobytes() in file.read()
    assert pipe.is_fifo()


def test_saves_to_one_path_at_once_leave_one_of_them(tmp_path):
    def save(number):
        graph = dense_layer()
        graph["w"].value = np.full_like(W, number)
        graph.save(tmp_path / "m.samediff")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(save, range(12)))
    assert np.ptp(samediff.load(tmp_path / "m.samediff")["w"].value) == 0
    assert os.listdir(tmp_path) == ["m.samediff"]


def test_a_save_through_a_link_does_not_part_a_model_from_its_data(tmp_path):
    (tmp_path / "versions").mkdir()
    dense_layer().save(target := tmp_path / "versions/1.onnx", external_data=True)
    (link := tmp_path / "latest.onnx").symlink_to(target)
    with pytest.raises(samediff.SameDiffError, match=r"link to .*1\.onnx'.*Save to that path"):
        dense_layer().save(link, external_data=True)
    check(samediff.load(target), batch(3))
    dense_layer().save(link)
    assert link.is_symlink()
    check(samediff.load(link), batch(3))


@pytest.mark.parametrize(
    ("name", "message"), [("a\0.onnx", "no path"), ("caf\udce9.onnx", "only in UTF-8")], ids=ascii
)
def test_a_name_that_cannot_be_written_is_explained(name, message, tmp_path):
    with pytest.raises(samediff.SameDiffError, match=message):
        dense_layer().save(tmp_path / name, external_data=True)
    assert not os.listdir(tmp_path)


def filled(number):
    graph = dense_layer()
    graph["w"].value = np.full_like(W, number)
    graph.metadata["number"] = str(number)
    return graph


def numbers_in(path):
    """What the model's own file says that its weights are, and what they are."""
    graph = samediff.load(path)
    return {int(graph.metadata["number"]), *graph["w"].value.flat}


@pytest.mark.parametrize("name", ["backup.onnx", "m.onnx.bak", "best"])
@pytest.mark.parametrize("keep", [os.rename, shutil.copy])
@pytest.mark.parametrize("external_data", [True, False])
def test_a_renamed_or_copied_model_keeps_its_data(keep, name, external_data, tmp_path):
    filled(1).save(path := tmp_path / "m.onnx", external_data=True)
    keep(path, backup := tmp_path / name)
    for number in (2, 3):
        filled(number).save(path, external_data=external_data)
        assert (numbers_in(backup), numbers_in(path)) == ({1}, {number})
    backup.unlink()
    filled(4).save(path, external_data=True)
    assert sorted(os.listdir(tmp_path)) == ["m.onnx", "m.onnx.data"]


def test_a_link_to_the_data_of_another_model_is_not_written_through(tmp_path):
    (tmp_path / "old").mkdir()
    filled(1).save(other := tmp_path / "old/1.onnx", external_data=True)
    (tmp_path / "m.onnx.data").symlink_to(f"{other}.data")
    filled(2).save(tmp_path / "m.onnx", external_data=True)
    assert (numbers_in(other), numbers_in(tmp_path / "m.onnx")) == ({1}, {2})


def test_the_data_of_a_replaced_model_do_not_stay_behind(tmp_path):
    filled(1).save(tmp_path / "m.onnx", external_data=True)
    filled(2).save(tmp_path / "m.onnx")
    assert os.listdir(tmp_path) == ["m.onnx"]


def test_pairs_that_are_saved_at_once_do_not_mix(tmp_path, monkeypatch):
    def replace_and_look(source, target):
        os.rename(source, target)
        if path.exists():
            seen.append(numbers_in(path))

    path, seen = tmp_path / "m.onnx", []
    monkeypatch.setattr(os, "replace", replace_and_look)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda graph: graph.save(path, external_data=True), [*map(filled, range(8))]))
    assert {len(numbers) for numbers in seen} == {1}
    assert sorted(os.listdir(tmp_path)) == ["m.onnx", "m.onnx.data"]


def test_the_folder_is_synced_after_a_rename(tmp_path, monkeypatch):
    def note(descriptor):
        synced.append((stat.S_ISDIR(os.fstat(descriptor).st_mode), path.exists()))

    path, synced = tmp_path / "m.samediff", []
    monkeypatch.setattr(os, "fsync", note)
    dense_layer().save(path)
    assert synced == [(False, False), (True, True)]


def modes_in(folder):
    return {path.name: stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()}


@pytest.mark.parametrize("had_data", [False, True])
def test_the_data_of_a_private_model_are_private(had_data, tmp_path):
    dense_layer().save(path := tmp_path / "m.onnx", external_data=had_data)
    path.chmod(0o600)
    dense_layer().save(path, external_data=True)
    assert modes_in(tmp_path) == {"m.onnx": 0o600, "m.onnx.data": 0o600}


def test_private_data_stay_private_inside_the_model(tmp_path):
    dense_layer().save(path := tmp_path / "m.onnx", external_data=True)
    os.chmod(f"{path}.data", 0o600)
    dense_layer().save(path)
    assert modes_in(tmp_path) == {"m.onnx": 0o600}


@pytest.mark.parametrize("may_keep", [True, False])
def test_no_other_group_gets_the_rights_of_the_old_one(may_keep, tmp_path, monkeypatch):
    def refuse(*arguments):
        raise PermissionError

    groups = {12345} if os.geteuid() == 0 else set(os.getgroups()) - {os.getegid()}
    if not groups:
        pytest.skip("it needs a second group")
    dense_layer().save(path := tmp_path / "m.onnx")
    os.chown(path, -1, min(groups))
    path.chmod(0o640)
    if not may_keep:
        monkeypatch.setattr(os, "fchown", refuse)
    dense_layer().save(path, external_data=True)
    assert set(modes_in(tmp_path).values()) == {0o640 if may_keep else 0o600}
    assert {file.stat().st_gid == min(groups) for file in tmp_path.iterdir()} == {may_keep}


def test_an_access_control_list_is_kept(tmp_path):
    """User 12345 may read and the group may not, though the mode says 640."""
    entries = [(1, 6, -1), (2, 4, 12345), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    dense_layer().save(path := tmp_path / "m.samediff")
    try:
        os.setxattr(path, "system.posix_acl_access", acl)
    except (AttributeError, OSError):
        pytest.skip("it needs a file system with POSIX access control lists")
    dense_layer().save(path)
    assert os.getxattr(path, "system.posix_acl_access") == acl


def test_a_read_only_file_is_not_replaced(tmp_path, monkeypatch):
    filled(1).save(path := tmp_path / "m.samediff")
    path.chmod(0o444)
    if os.geteuid() == 0:  # who may write to anything
        monkeypatch.setattr(os, "access", lambda *arguments: False)
    with pytest.raises(samediff.SameDiffError, match="read-only"):
        filled(2).save(path)
    assert numbers_in(path) == {1}


def peak_of_saving(graph, path):
    tracemalloc.start()
    try:
        graph.save(path)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["m.onnx", "m.samediff"])
def test_saving_makes_no_copy_of_the_weights(name, tmp_path):
    graph, w = samediff.SameDiff(), np.arange(2**21, dtype=np.float32).reshape(2048, -1)
    graph.outputs = [graph.placeholder("x", (1, 2048)) @ graph.var("w", w)]
    dense_layer().save(tmp_path / name)  # which imports what it needs
    assert peak_of_saving(graph, tmp_path / name) < w.nbytes / 4
    np.testing.assert_array_equal(samediff.load(tmp_path / name)["w"].value, w)


def test_merging_adapters_copies_only_their_weights(tmp_path):
    graph, table = samediff.SameDiff(), np.ones((2**17, 16), np.float32)
    rows = graph.var("table", table)[graph.placeholder("ids", (3,), "int64")]
    graph.outputs = [rows @ graph.var("w", np.eye(16, dtype=np.float32))]
    a, b = graph.add_lora("w", rank=1, alpha=1)
    a.value, b.value = np.ones(a.shape), np.ones(b.shape)
    graph.save(tmp_path / "m.onnx")
    assert peak_of_saving(graph, tmp_path / "m.onnx") < table.nbytes / 4
    np.testing.assert_array_equal(samediff.load(tmp_path / "m.onnx")["w"].value, np.eye(16) + 1)
    np.testing.assert_array_equal(graph["w"].value, np.eye(16))
