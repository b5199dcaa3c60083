import os
import signal
from pathlib import Path

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(scope="session", autouse=True)
def ctrl_c_interrupts():
    """A shell starts a background job with SIGINT ignored, and children inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(params=["reference", "compiled"])
def backend(request):
    return request.param


@pytest.fixture
def no_cached_programs(monkeypatch):
    """For a test that watches or changes the compiler's passes, which a cached program skips."""
    for method in ("read", "write"):
        monkeypatch.setattr(f"samediff.compiler.cache.ProgramEntry.{method}", lambda *_: None)


@pytest.fixture
def samediff(capsys, tmp_path, monkeypatch):
    """Runs a command in an empty folder, and gives what it printed."""
    from samediff.cli import main

    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as exit:
            main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        assert (exit.value.code or 0) == status, printed.err
        return printed

    return run


@pytest.fixture(scope="session")
def shared():
    """The folder of outside test sets beside the checkout."""
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("needs the folder ../shared")
    return folder


@pytest.fixture(scope="session")
def hub_file():
    """Gives the path of a file of a published model, downloading it on first use."""

    def download(repository, name):
        try:
            return pytest.importorskip("huggingface_hub").hf_hub_download(repository, name)
        except OSError:
            pytest.skip(f"needs {repository} from Hugging Face")

    return download
