import onnx
import pytest

from samediff.cli import main


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs a command in an empty folder on a model or a graph, and gives what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(name, model, *options, status=0):
        if isinstance(model, onnx.ModelProto):
            onnx.save(model, path := "model.onnx")
        else:
            model.save(path := "model.samediff")
        with pytest.raises(SystemExit) as exit:
            main([name, path, *options])
        printed = capsys.readouterr()
        assert (exit.value.code or 0) == status, printed.err
        return printed

    return run
