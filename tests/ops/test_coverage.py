"""Nothing is offered without a test, and nothing of ND4J's is missing."""

import importlib
import inspect
import json
import operator
from pathlib import Path

import pytest

import samediff
from samediff.core.errors import NotKnownYetError
from samediff.graph.contract.registry import REGISTRY

NAMESPACES = ["base", "bitwise", "cnn", "image", "linalg", "loss", "math", "nn", "random", "rnn"]


def tables():
    folder = Path(__file__).parent
    names = (file.relative_to(folder.parent).with_suffix("") for file in folder.rglob("test_*.py"))
    own = (name for name in sorted(names) if "nd4j_parity" not in name.parts)
    return [importlib.import_module(".".join(name.parts)) for name in own]


def checked_graphs():
    """The graph of each case, and those of what a table's row cannot express."""
    for table in tables():
        for case in getattr(table, "CASES", []):
            yield case.build()[0]
        if hasattr(table, "ops_checked"):
            yield table.ops_checked()


def ops_inside(op, kinds, seen):
    """Adds the names of `op` and of all that it is made of to `seen`."""
    seen.add(op.op_name)
    for subgraph in getattr(op, "subgraphs", {}).values():
        seen.update(step.op.op_name for step in subgraph.steps)
    if isinstance(op, samediff.CompositeOp):
        graph = samediff.SameDiff()
        try:
            op.definition(kinds).inline(graph, [graph.add_input(kind) for kind in kinds])
        except NotKnownYetError:
            return
        for node in graph.nodes:
            ops_inside(node.op, [x.type for x in node.inputs], seen)


def test_every_op_has_a_case():
    """Ops of the file formats, of training and of tests are left to their own suites."""
    seen = set()
    for graph in checked_graphs():
        for node in graph.nodes:
            ops_inside(node.op, [x.type for x in node.inputs], seen)

    ours = {name for name, op in REGISTRY.items() if op.__module__.startswith("samediff.ops.")}
    assert sorted(ours - seen) == []


def test_every_function_of_nd4j_is_offered(shared):
    listed = json.loads((shared / "reference" / "namespaces.json").read_text())
    paths = [f"{namespace}.{name}" for namespace, names in listed.items() for name in names]
    graph = samediff.SameDiff()

    assert sorted(listed) == NAMESPACES
    for path in paths:
        eager = operator.attrgetter(path)(samediff)
        assert operator.attrgetter(path.removeprefix("base."))(graph).__func__ is eager.__func__


@pytest.mark.parametrize("namespace", NAMESPACES)
def test_every_function_is_documented_and_takes_a_name(namespace):
    for name, function in inspect.getmembers(getattr(samediff, namespace), inspect.ismethod):
        if not name.startswith("_"):
            assert function.__doc__, name
            keyword = inspect.signature(function).parameters["name"]
            assert keyword.kind is keyword.KEYWORD_ONLY, name
