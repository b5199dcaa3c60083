import onnx
import pytest


@pytest.fixture
def command(samediff):
    """Runs a command in an empty folder on a model or a graph, and gives what it printed."""

    def run(name, model, *options, status=0):
        if isinstance(model, onnx.ModelProto):
            onnx.save(model, path := "model.onnx")
        else:
            model.save(path := "model.samediff")
        return samediff(name, path, *options, status=status)

    return run
