"""No part of a data set is lost without a word."""

import sys

import numpy as np
import pytest
from PIL import Image

import samediff as sd
from samediff.training.classifiers import pictures
from samediff.training.classifiers.array_files import read_arrays
from samediff.training.classifiers.folders import pictures_in


def test_links_are_followed_and_loops_are_not(photos, tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    Image.new("L", (2, 2)).save(elsewhere / "a.pnm")
    links = {"red/more/linked": elsewhere, "grey": elsewhere, "red/more/loop": photos / "red"}
    for name, target in (links | {"blue/all": photos, "green/up": tmp_path}).items():
        (photos / name).symlink_to(target)
    counts = {name: len(files) for name, files in pictures_in(photos)[0].items()}
    assert counts == {"blue": 8, "green": 8, "grey": 1, "red": 9}


def test_a_link_to_a_missing_folder_is_refused(photos, tmp_path):
    (photos / "yellow").symlink_to(tmp_path / "unmounted")
    with pytest.raises(sd.SameDiffError, match="unmounted, which is missing"):
        pictures_in(photos)


@pytest.fixture
def without_heic(monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    monkeypatch.setattr(pictures, "_reads_heic", pictures._reads_heic.__wrapped__)


@pytest.mark.parametrize(
    ("folder", "suffix", "words"),
    [
        ("yellow", "jpg", "9 of this class's 9"),
        ("yellow", "dng", "no format that Pillow reads"),
        ("yellow", "HEIC", r"samediff\[heic\]"),
        ("blue", "png", "9 of this class's 17"),
    ],
)
def test_a_class_keeps_most_of_its_images(folder, suffix, words, photos, without_heic):
    (photos / folder).mkdir(exist_ok=True)
    for i in range(9):
        (photos / folder / f"bad{i}.{suffix}").write_bytes(bytes(64))
    with pytest.raises(sd.SameDiffError, match=words):
        pictures_in(photos)


def test_a_folder_of_notes_is_no_class(photos):
    (photos / "notes").mkdir()
    (photos / "notes/boxes.json").write_text("[]")
    assert list(pictures_in(photos)[0]) == ["blue", "green", "red"]


def test_heic_is_read_with_its_extra(tmp_path):
    heif = pytest.importorskip("pillow_heif")
    heif.from_pillow(Image.new("RGB", (64, 32), (200, 40, 90))).save(tmp_path / "a.heic")
    found = np.asarray(pictures.read_picture(tmp_path / "a.heic", 64))
    np.testing.assert_allclose(found, np.broadcast_to((200, 40, 90), (32, 64, 3)), atol=4)


@pytest.mark.parametrize(("old", "new"), [(np.float32(3).tobytes(), bytes(4)), (b"9000", b"1000")])
def test_the_checksum_of_an_npz_file_is_read(old, new, tmp_path):
    np.savez(path := tmp_path / "x.npz", x=np.arange(9000, dtype=np.float32))
    path.write_bytes(path.read_bytes().replace(old, new, 1))
    with pytest.raises(sd.SameDiffError, match="checksum"):
        read_arrays(path)
