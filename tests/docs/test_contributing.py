"""The three edits that CONTRIBUTING.md shows are all that a new op needs."""

import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
EDIT = re.compile(r"`((?:src|tests)/\S+\.py)`.*?```python\n(.*?)```", re.DOTALL)


@pytest.mark.slow
def test_adding_an_op(tmp_path):
    for name in ("src", "tests"):
        shutil.copytree(ROOT / name, tmp_path / name)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    page = (ROOT / "CONTRIBUTING.md").read_text(encoding="utf-8")
    (family, op), (namespace, function), (table, row) = EDIT.findall(page)
    for name, edit in {
        family: lambda text: text + op,
        namespace: lambda text: text + textwrap.indent(function, "    "),
        table: lambda text: text.replace("CASES = [", f"CASES = [{row},", 1),
    }.items():
        (tmp_path / name).write_text(edit((ROOT / name).read_text("utf-8")), "utf-8")

    # Beside the op's own row, the tests that look at every op or every public name.
    files = [table, "tests/formats/onnx/export/test_op_table.py"]
    files += ["tests/ops/test_coverage.py", "tests/graph/test_surface.py"]
    chosen = "soft_shrink or test_coverage or test_surface"
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "--verbose", *files, "-k", chosen],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path / "src")},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout
    assert re.search(r"test_op_table.*soft_shrink.* PASSED", result.stdout)
