import pytest

from samediff.compiler.cpu.target import available_levels


@pytest.fixture(params=available_levels() or [""])
def cpu_level(request, monkeypatch):
    """Each instruction set that this machine can run."""
    monkeypatch.setenv("SAMEDIFF_CPU", request.param)
