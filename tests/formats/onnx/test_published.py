"""A published quantised model, whose outputs are too sensitive to rounding to show a fault."""

import numpy as np
import onnx
import pytest
from formats.onnx.models import run_onnxruntime
from onnx import helper

import samediff

pytestmark = pytest.mark.slow

MINILM = "Xenova/all-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def separated(hub_file):
    """The model with every node cut off from the others, its feeds, and ONNX Runtime's values."""
    model = onnx.load(hub_file(MINILM, "onnx/model_quantized.onnx"))
    graph, mask = model.graph, np.int64(np.arange(9) < [[9], [5]])
    tokens = np.random.default_rng(0).integers(2000, 12000, mask.shape) * mask
    feeds = {"input_ids": tokens, "attention_mask": mask, "token_type_ids": 0 * mask}
    names = [y for node in graph.node if node.op_type != "Constant" for y in node.output]
    del graph.output[:], graph.value_info[:]
    graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    expected = dict(zip(names, run_onnxruntime(model, feeds)))
    for node in graph.node:
        for position, name in enumerate(node.input):
            if name in expected and expected[name].dtype != np.int64:  # sizes are exact anyway
                node.input[position] = f"{name}.fed"
                feeds[f"{name}.fed"] = expected[name]
    del graph.input[:]
    graph.input.extend(
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    )
    return model, feeds, expected


def test_each_node_of_quantised_minilm_matches_onnxruntime(separated, backend):
    model, feeds, expected = separated
    actual = samediff.load(model, backend=backend).output(feeds)
    for name, wanted in expected.items():
        if wanted.dtype.kind == "f":
            scale = np.abs(wanted).max(initial=0.1)  # a mean is far smaller than its terms
            np.testing.assert_allclose(
                actual[name], wanted, 1e-5, 1e-6 * scale, err_msg=name, strict=True
            )
        else:
            np.testing.assert_array_equal(actual[name], wanted, name, strict=True)
