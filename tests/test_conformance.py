import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("cases", "check", "backend", "share"),
    [
        ("nd4j-ops.json", "outputs", "compiled", 1),
        ("nd4j-models.zip", "outputs", "reference", 1),
        ("nd4j-models.zip", "outputs", "compiled", 1),
        ("onnx-edge-cases.zip", "outputs", "compiled", 1),
        ("onnx-edge-cases.zip", "gradients", "compiled", 1),
        ("onnx-edge-cases.zip", "export", "reference", 1),
        ("onnx-edge-cases.zip", "archive", "reference", 1),
        ("tensorflow.zip", "outputs", "reference", 0.99),
        ("tensorflow.zip", "gradients", "reference", 0.98),
        ("tensorflow.zip", "export", "reference", 0.85),
        ("tensorflow2.zip", "outputs", "compiled", 1),
        ("tensorflow2.zip", "gradients", "compiled", 1),
        ("tensorflow2.zip", "export", "reference", 1),
        ("tensorflow2.zip", "archive", "reference", 1),
    ],
)
def test_recorded_cases(shared, cases, check, backend, share):
    folder = shared / "conformance"
    options = ["--check", check, "--backend", backend, "--need", str(share)]
    command = [sys.executable, folder / "run.py", folder / cases, *options]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
