"""The examples on the pages about graphs and ops run as they are printed."""

import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("page", ["graphs.md", "custom-ops.md"])
def test_examples_run(page):
    text = (Path(__file__).parents[2] / "docs" / page).read_text(encoding="utf-8")
    program = "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
    assert "samediff" in program
    # In a process of its own, since the ops that it defines would stay registered.
    subprocess.run([sys.executable, "-W", "error", "-c", program], check=True)
