"""Outside sets of recorded cases, of which exactly the expected ones fail."""

import re
import subprocess
import sys

import pytest
from conformance.expected_failures import EXPECTED_FAILURES

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("cases", "check", "backend"),
    [
        ("nd4j-ops.json", "outputs", "compiled"),
        ("nd4j-models.zip", "outputs", "reference"),
        ("nd4j-models.zip", "outputs", "compiled"),
        ("onnx-edge-cases.zip", "outputs", "compiled"),
        ("onnx-edge-cases.zip", "gradients", "compiled"),
        ("onnx-edge-cases.zip", "export", "reference"),
        ("onnx-edge-cases.zip", "archive", "reference"),
        ("tensorflow.zip", "outputs", "reference"),
        ("tensorflow.zip", "outputs", "compiled"),
        ("tensorflow.zip", "gradients", "reference"),
        ("tensorflow.zip", "export", "reference"),
        ("tensorflow2.zip", "outputs", "compiled"),
        ("tensorflow2.zip", "gradients", "compiled"),
        ("tensorflow2.zip", "export", "reference"),
        ("tensorflow2.zip", "archive", "reference"),
    ],
)
def test_exactly_the_expected_cases_fail(shared, cases, check, backend):
    folder = shared / "conformance"
    options = ["--check", check, "--backend", backend, "--need", "0"]
    command = [sys.executable, folder / "run.py", folder / cases, *options]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    *lines, total = run.stdout.splitlines()
    failures = dict(line.split(": ", 1) for line in lines)
    passed, count = map(int, re.findall(r"\d+", total)[:2])
    assert len(failures) == count - passed

    expected = set(" ".join(EXPECTED_FAILURES.get((cases, check), [])).split())
    surprises = {name: failures.get(name, "it passes now") for name in expected ^ failures.keys()}
    assert not surprises
