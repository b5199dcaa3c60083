"""What `samediff inspect` counts. Expected counts are published, or follow from the formulas."""

import json

import pytest
from viewing.specimens import HOSTILE, Builder, hostile, looping, resnet50, transformer

import samediff
from samediff.viewing.report import report


def test_resnet50_has_its_published_size():
    """torchvision lists 4.089 G multiply-adds and 25,557,032 parameters. Folding a batch norm
    leaves one bias of its two, for each of 26,560 channels."""
    facts = report(samediff.load(resnet50()))
    assert round(facts["multiply_adds"] / 1e9, 3) == 4.089
    assert facts["weights"]["elements"] == 25_557_032 - 26_560


ONE_NODE = [
    ("MatMul", [5, 2, 3], [(3, 7)], {}, 5 * 2 * 3 * 7),
    ("MatMul", [3], [(3,)], {}, 3),
    ("MatMul", [0, 3], [(3, 7)], {}, 0),
    ("MatMul", ["n", 3], [(3, 7)], {}, "21*n"),
    ("MatMul", [None, 3], [(3, 7)], {}, "21*x.shape[0]"),
    ("MatMul", None, [(3, 7)], {}, None),
    ("Gemm", [3, 2], [(7, 3), (7,)], {"transA": 1, "transB": 1}, 2 * 3 * 7),
    ("Einsum", [2, 3, 5], [(2, 5, 7)], {"equation": "bij,bjk->bik"}, 2 * 3 * 5 * 7),
    ("Conv", [2, 6, 9, 9], [(4, 3, 3, 3)], {"group": 2, "strides": [2, 2]}, 2 * 16 * 4 * 27),
    ("Conv", [1, 6, 9], [(6, 1, 3)], {"group": 6, "dilations": [2]}, 5 * 6 * 3),
    ("Conv", ["n", 2, "t"], [(5, 2, 3)], {"pads": [1, 1]}, "30*n*t"),
    ("ConvTranspose", [1, 6, 5, 5], [(6, 2, 3, 3)], {}, 25 * 6 * 2 * 9),
    ("ConvTranspose", [1, 6, 5], [(6, 2, 4)], {"strides": [2], "group": 3}, 5 * 6 * 2 * 4),
    ("LSTM", [9, 2, 3], [(1, 20, 3), (1, 20, 5)], {"hidden_size": 5}, 9 * 2 * 20 * (3 + 5)),
    ("GRU", ["t", 1, 3], [(1, 15, 3), (1, 15, 5)], {"hidden_size": 5}, "120*t"),
    ("Mul", [4, 4], [(4,)], {}, 0),
    ("Mul", None, [(4,)], {}, 0),
    ("AveragePool", [1, 2, 8, 8], [], {"kernel_shape": [2, 2]}, 0),
]


@pytest.mark.parametrize(("op", "shape", "stored", "attributes", "expected"), ONE_NODE)
def test_multiply_adds(op, shape, stored, attributes, expected):
    b = Builder()
    y = b.add(op, "x", *stored, **attributes)
    assert report(samediff.load(b.model({"x": shape}, [y])))["multiply_adds"] == expected


def test_a_formula_agrees_with_the_count_at_fixed_sizes(command):
    formula = json.loads(command("inspect", transformer(3), "--json").out)["multiply_adds"]
    shapes = ["--shape", "x=2,5,8", "--shape", "mask=2,1,5"]
    fixed = json.loads(command("inspect", transformer(3), "--json", *shapes).out)["multiply_adds"]
    assert eval(formula, {"n": 2, "t": 5}) == fixed == 3 * 2 * (5 * 11 * 8 * 8 + 2 * 5 * 5 * 8)


def test_a_loop_counts_for_each_step_and_a_conditional_as_its_dearer_branch():
    assert report(looping())["multiply_adds"] == "32*loop_steps"


def test_sizes_that_depend_on_data_give_a_lower_bound(command):
    b = Builder()
    h = b.add("MatMul", "x", (3, 2))
    found = b.add("Cast", b.add("Transpose", b.add("NonZero", h)), to=1)
    model = b.model({"x": [4, 3]}, [b.add("MatMul", found, (2, 2))])
    assert "Multiply-adds: at least 24\n" in command("inspect", model).out
    facts = json.loads(command("inspect", model, "--json").out)
    assert (facts["multiply_adds"], facts["multiply_adds_at_least"]) == (None, 24)


def test_the_weights_are_those_that_training_takes_and_the_graph_is_left_alone():
    b = Builder()
    bias = b.weight((4,))
    h = b.add("Add", b.add("MatMul", b.add("Div", "x", (4,)), (4, 4)), bias)
    graph = samediff.load(b.model({"x": [1, 4]}, [b.add("Add", h, b.add("Identity", bias))]))
    before = graph.summary()
    facts = report(graph)
    assert graph.summary() == before
    assert [w["name"] for w in facts["constants"]["tensors"]] == ["w1"]
    names = {w["name"] for w in facts["weights"]["tensors"]}
    assert names == {w.name for w in graph.make_trainable()} and len(names) == 3


def test_json_describes_inputs_outputs_and_ops(command):
    facts = json.loads(command("inspect", transformer(2), "--json").out)
    x = {"name": "x", "type": "float32[n, t, 8]", "dtype": "float32", "shape": ["n", "t", 8]}
    assert facts["inputs"][0] == x and facts["outputs"][0]["shape"] == ["n", "t", 8]
    assert (facts["ops"][0]["op"], facts["ops"][0]["count"]) == ("MatMul", 14)


@pytest.mark.parametrize("options", [["--nodes", "--weights"], ["--json"]])
def test_names_do_not_steer_the_terminal(options, command):
    printed = command("inspect", hostile(), *options).out
    assert all(line.isprintable() for line in printed.split("\n"))
    if options == ["--json"]:
        assert [node["name"] for node in json.loads(printed)["nodes"]] == HOSTILE


def test_names_do_not_steer_the_terminal_from_python():
    graph = samediff.load(hostile())
    for text in repr(graph), graph.summary():
        assert "\\x1b[2J" in text and all(line.isprintable() for line in text.split("\n"))
