import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"
MINILM = "Xenova/all-MiniLM-L6-v2"


@pytest.mark.parametrize(
    ("script", "downloads", "result", "least"),
    [
        ("train_unet3d.py", [], r"Dice of ball +(\S+)", 0.9),
        (
            "tune_resnet18.py",
            [("timm/resnet18.a1_in1k", "model.safetensors")],
            r"accuracy +\S+ +(\S+)",
            0.85,
        ),
        (
            "tune_minilm.py",
            [(MINILM, "onnx/model.onnx"), (MINILM, "tokenizer.json")],
            r"accuracy +(\S+)",
            0.7,
        ),
    ],
)
def test_example(script, downloads, result, least, hub_file, tmp_path):
    for repository, name in downloads:
        hub_file(repository, name)
    command = [sys.executable, EXAMPLES / script]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
    assert float(re.search(result, run.stdout)[1]) >= least
