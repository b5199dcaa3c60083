import pytest

from samediff.cli import main


@pytest.fixture
def samediff(capsys, tmp_path, monkeypatch):
    """Runs a command in an empty folder, and gives what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as exit:
            main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        assert (exit.value.code or 0) == status, printed.err
        return printed

    return run
