"""What the page is given to draw."""

import io
import json
import random
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image
from viewing.specimens import Builder, bert, looping, resnet50, transformer

import samediff
from samediff.backends.plan import Plan, PlanStep
from samediff.viewing import page
from samediff.viewing.diagram import Diagram
from samediff.viewing.repeated_blocks import Vertex, folded, leaves
from samediff.viewing.timing import node_times


def outline(model):
    diagram = Diagram(samediff.load(model))
    boxes = (diagram.boxes[i] for i in diagram.top)
    return [box["op"] + (f" x{box['count']}" if box["kind"] == "stack" else "") for box in boxes]


def written(path="model.html"):
    return json.loads(re.search('application/json">(.*?)</script>', Path(path).read_text())[1])


def test_resnet50_folds_into_its_four_stages():
    stages = [box for count in (2, 3, 5, 2) for box in ("Block A", f"Block B x{count}")]
    stem, head = ["Conv", "Relu", "MaxPool"], ["GlobalAveragePool", "Flatten", "Gemm"]
    assert outline(resnet50(width=2)) == ["input", *stem, *stages, *head, "output"]


@pytest.mark.parametrize("layers", [2, 4, 7])
@pytest.mark.parametrize("options", [{}, {"shuffled": True}, {"caches": True}])
def test_a_transformer_folds_into_its_layers(layers, options):
    found = [op for op in outline(transformer(layers, **options)) if op not in ("input", "output")]
    assert found == ["Exp", "Neg", f"Block A x{layers}"]


def test_spelled_out_norms_and_the_masks_preparation_are_one_box_each():
    found = [op for op in outline(bert()) if op not in ("input", "output")]
    assert found == ["Preparation", "Cast", "Gather", "Add", "LayerNorm", "Block A x6"]


def test_a_length_keeps_its_name_beside_a_slice_of_positions():
    graph = samediff.SameDiff()
    x = graph.placeholder("x", ("n", 4))
    y = (x + graph.var("positions", shape=(512, 4))[: x.dim(0)]).reshape(-1)

    types = {tensor["name"]: tensor["type"] for tensor in Diagram(graph).tensors}

    assert types[y.name] == "float32[4*n]"


def test_a_chain_of_identities_is_a_wire():
    graph = samediff.SameDiff()
    y = graph.placeholder("x", (2,))
    for function in [graph.math.tanh, *[graph.identity] * 20, graph.math.exp, graph.identity]:
        y = function(y)
    graph.outputs = [y]

    diagram = Diagram(graph)

    drawn = [diagram.boxes[i] for i in diagram.top]
    assert [box["op"] for box in drawn] == ["input", "tanh", "exp", "output"]
    assert [box["reads"] for box in drawn[1:]] == [box["writes"] for box in drawn[:-1]]
    assert {box["owner"] for box in diagram.boxes if box["op"] == "identity"} == {diagram.top[2]}


@pytest.mark.parametrize("suffix", [".onnx", ".samediff"])
@pytest.mark.parametrize(("x", "ran"), [(1, [True, False]), (-1, [True, True]), (0, [False, True])])
def test_branches_within_a_loop_are_marked(x, ran, suffix, command):
    looping().save(f"loop{suffix}")
    model = onnx.load("loop.onnx") if suffix == ".onnx" else samediff.load("loop.samediff")
    np.save("x.npy", np.full((2, 4), x, np.float32))

    command("view", model, "--input", "x.npy")

    assert [box["ran"] for box in written()["boxes"] if box["kind"] == "branch"] == ran


def test_an_rms_norm_is_folded_unless_its_inside_is_read():
    def network(reads_inside):
        b, x = Builder(), "x"
        for op in ["Abs", "Exp", "Sin", "Cos", "Tanh", "Erf", "Neg", "Relu", "Elu", "Selu", "Log"]:
            x = b.add(op, x if b.nodes else b.add("MatMul", x, (4, 4)))
        mean = b.add("ReduceMean", b.add("Mul", x, x), axes=[-1])
        y = b.add("Mul", x, b.add("Reciprocal", b.add("Sqrt", b.add("Add", mean, np.float32(1)))))
        return b.model({"x": [2, 4]}, [b.add("Sub", y, mean) if reads_inside else y])

    assert outline(network(False))[-2] == "RMSNorm" and "RMSNorm" not in outline(network(True))


def test_the_same_ops_wired_otherwise_are_no_repeat():
    ops = list("abcdefghij")
    first = [Vertex(op, [i - 1][:i]) for i, op in enumerate(ops)]
    second = [Vertex(op, [9 + i, 8 + i]) for i, op in enumerate(ops)]
    assert folded(first + second, [19]) == list(range(20))


def random_vertices(seed, count, kinds, reach):
    rng = random.Random(seed)
    return [
        Vertex(rng.randrange(kinds), [rng.randrange(max(i - reach, 0), i) for _ in range(i and 2)])
        for i in range(count)
    ]


@pytest.mark.parametrize(
    "vertices",
    [
        pytest.param([Vertex("relu", [i - 1][:i]) for i in range(20_000)], id="chain"),
        pytest.param([Vertex("relu", []) for _ in range(500)], id="apart"),
        pytest.param([Vertex(i % 3, [0][:i]) for i in range(500)], id="fan"),
        *(random_vertices(seed, 400, 1 + seed, reach) for seed in range(3) for reach in (1, 3, 99)),
    ],
)
def test_each_node_is_drawn_once_and_no_drawing_is_crowded(vertices):
    def most_boxes(items):
        return max([len(items), *(most_boxes(x.items) for x in items if not isinstance(x, int))])

    items = folded(vertices, [len(vertices) - 1])
    assert sorted(i for item in items for i in leaves(item)) == list(range(len(vertices)))
    assert most_boxes(items) <= 120


def test_a_kernel_is_shared_out_in_full():
    steps = (
        PlanStep("contraction", "conv", (), 4.0, nodes=("conv", "relu")),
        PlanStep("loop", "b", (), 3.0, nodes=("a", "b", "relu")),
    )
    times = node_times(Plan(steps, (), None, 1), {"conv"})
    assert {name: t.seconds for name, t in times.items()} == {"conv": 4, "relu": 1, "a": 1, "b": 1}
    assert list(times["relu"].fused_with) == ["conv", "a", "b"]


@pytest.mark.parametrize("model", [transformer(2), looping()], ids=["transformer", "loop"])
def test_the_times_of_the_nodes_add_up_to_the_run(model, command):
    command("view", model)
    data = written()
    assert sum(box.get("seconds", 0) for box in data["boxes"]) == pytest.approx(data["seconds"])


def test_fused_nodes_name_one_another(command):
    b = Builder()
    model = b.model({"x": ["n", 32]}, [b.add("Relu", b.add("MatMul", "x", (32, 32)))])
    np.save("x.npy", np.ones((5, 32), np.float32))
    command("view", model, "--input", "x.npy", "-o", "page.html")
    data = written("page.html")
    product, relu = (box for box in data["boxes"] if box["kind"] == "node")
    assert product["seconds"] > 0 == relu["seconds"]
    assert [data["boxes"][i] for i in relu["fusedWith"]] == [product]
    assert data["multiplyAdds"]["total"] == 5 * 32 * 32


@pytest.mark.parametrize(
    ("shape", "cause"), [(["n", "t"], "11"), (None, "no value can be made up")]
)
def test_a_model_that_does_not_run_is_still_drawn(shape, cause, command):
    b = Builder()
    printed = command("view", b.model({"x": shape}, [b.add("Reshape", "x", np.array([-1, 11]))]))
    assert "no times" in printed.err and "--input" in printed.err
    assert cause in written()["remark"] and written()["seconds"] is None


@pytest.mark.parametrize("out", ["model.onnx", "missing/model.html"])
def test_a_bad_target_is_refused(out, command):
    assert out in command("view", transformer(1), "-o", out, status=1).err
    samediff.load("model.onnx")


def test_a_notebook_gets_words_for_an_empty_or_a_huge_graph(monkeypatch):
    assert samediff.SameDiff()._repr_html_() == (
        "<pre>&lt;SameDiff of 0 nodes, from no inputs&gt;</pre>"
    )
    monkeypatch.setattr(page, "_MOST_NODES_IN_NOTEBOOK", 3)
    assert "samediff view" in samediff.load(transformer(1))._repr_html_()


@pytest.mark.parametrize(
    "losses",
    [
        [1.0],
        [0.0, 0.0],
        [2.0, np.nan, np.inf],
        [1e299, -1e308],
        [1e-322, 0.0],
        np.ones(5000),
    ],
    ids=["one", "zeros", "diverged", "vast", "tiny", "long"],
)
def test_a_history_draws_itself(losses):
    records = [{"epoch": i, "loss": float(x), "a\nb": 1.0} for i, x in enumerate(losses)]
    picture = np.array(Image.open(io.BytesIO(samediff.History(records)._repr_png_())), int)
    is_blue = picture[..., 2] - picture[..., 0] > 80
    assert is_blue[30:, : picture.shape[1] // 2].any()


def test_an_empty_history_is_shown_as_text():
    assert samediff.History()._repr_png_() is None
