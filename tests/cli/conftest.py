import numpy as np
import pytest
from cli.models import COLOURS
from PIL import Image


@pytest.fixture
def photos(tmp_path):
    rng, folder = np.random.default_rng(0), tmp_path / "photos"
    for name, colour in COLOURS.items():
        (folder / name / "more").mkdir(parents=True)
        for i in range(8):
            pixels = (colour + rng.integers(-25, 25, (10 + i, 14, 3))).astype(np.uint8)
            file = [f"{i}.JPG", f"{i}.png", f"more/{i}.webp"][i % 3]
            Image.fromarray(pixels).save(folder / name / file)
    for stray in ("README.txt", "red/notes.txt", "red/empty.jpg", "red/._1.png", ".DS_Store"):
        (folder / stray).write_text("")
    return folder
