"""Published programs, unchanged, give the answers on samediff that they give on ONNX Runtime."""

import importlib.util
import json
import subprocess
import sys

import numpy as np
import pytest

# Each has its model in its package, and leaves labels and numbers in `answer`.
PROGRAMS = {
    "magika": """
from magika import Magika
texts = [open(module.__file__, "rb").read() for module in (json, sys.modules["magika.magika"])]
texts.append(json.dumps({f"key {i}": [i, None] for i in range(50)}, indent=1).encode())
results = list(map(Magika().identify_bytes, texts))
answer = [str(r.output.label) for r in results], [float(r.score) for r in results]
""",
    "silero_vad": """
import torch
from silero_vad import load_silero_vad
time = torch.arange(16000) / 16000
vowel = sum(torch.sin(880 * k * (time + 0.1 * time**2)) / k for k in range(1, 12))
chances = load_silero_vad(onnx=True).audio_forward(0.2 * vowel * torch.sin(9 * time) ** 2, 16000)
answer = list(chances.shape), chances[0].tolist()
""",
}
REPORT = "print(json.dumps([sys.modules['onnxruntime'].InferenceSession.__module__, *answer]))"


@pytest.mark.slow
@pytest.mark.parametrize("package", PROGRAMS)
def test_a_program_gives_the_same_answers(package, tmp_path):
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"needs {package}")
    (script := tmp_path / "program.py").write_text(f"import json, sys\n{PROGRAMS[package]}{REPORT}")
    ours, theirs = (
        json.loads(subprocess.check_output([sys.executable, *launcher, script]))
        for launcher in (["-m", "samediff", "exec"], [])
    )
    assert ours[0].startswith("samediff") and theirs[0].startswith("onnxruntime")
    assert ours[1] == theirs[1]
    np.testing.assert_allclose(ours[2], theirs[2], atol=1e-4)
