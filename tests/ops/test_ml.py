"""The ops of `ops/ml`. tests/formats/onnx compares them with ONNX Runtime."""

from formats.onnx import test_ml, test_trees
from formats.onnx.models import ml_node

import samediff


def ops_checked():
    graph = samediff.SameDiff()
    models = [ml_node(*case)[0] for case in test_ml.CASES] + [test_ml.VECTORIZER]
    models += [
        ml_node(op, [test_trees.rows(1, dtype)], settings)[0]
        for op, settings, dtype in test_trees.CASES.values()
    ]
    for node in (node for model in models for node in samediff.load(model).nodes):
        graph.add_node(node.op, [graph.add_input(x.type) for x in node.inputs])
    return graph
