"""Whole ND4J files: arrays, kinds of variables, control flow and the state of training."""

import zipfile
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest
from formats.nd4j.writer import LOGIC, VARIABLE, GraphFile, array_file

import samediff

W = np.float32([[0.5, -1], [2, 0.25], [1, 3]])
X = np.float32([[1, 2, 3], [0, -1, 1]])
LABEL = np.float32([[1, 0], [0, 1]])
SWITCH, MERGE, NEXT, EXIT, ENTER = ((LOGIC, number) for number in (30, 60, 80, 90, 100))


def java(name, **fields):
    return {"@class": f"org.nd4j.linalg.{name}", **fields}


def regression(updater=None, **config):
    file = GraphFile()
    file.placeholder("in", (10, 3))
    file.placeholder("label", (-1, 2))
    file.stored("w", W, VARIABLE)
    file.stored("shift", np.float32([0, 0]))
    file.stored("one", np.float32(1))
    file.node("mean_sqerr_loss", "out one label", "loss", i=[1])  # ahead of what it reads
    file.node("add", "product shift", "out")
    file.node("mmul", "in w", "product")
    file.losses = ["loss"]
    if updater:
        file.config = {"updater": updater, "regularization": [], "minimize": True, **config}
    return file


@pytest.mark.parametrize(
    ("dtype", "name", "order", "old"),
    [
        (np.float32, "FLOAT", "c", False),
        (np.float64, "DOUBLE", "f", False),
        (np.float32, "FLOAT", "c", True),
        (np.float16, "HALF", "c", False),
        (ml_dtypes.bfloat16, "BFLOAT16", "f", False),
        (np.int16, "SHORT", "c", False),
        (np.uint8, "UBYTE", "c", False),
        (np.bool_, "BOOL", "c", False),
    ],
)
@pytest.mark.parametrize("shape", [(), (2, 3, 4), (0, 3)])
def test_array_files(tmp_path, dtype, name, order, old, shape):
    array = np.arange(np.prod(shape)).reshape(shape).astype(dtype)
    (tmp_path / "a.bin").write_bytes(array_file(array, name, order, old))
    np.testing.assert_array_equal(samediff.load_array(tmp_path / "a.bin"), array, strict=True)


def test_a_model_keeps_its_names_kinds_and_losses(tmp_path, backend):
    graph = samediff.load(regression().save(tmp_path / "m.fb"), backend=backend)
    assert [x.name for x in graph.inputs] == ["in", "label"]
    assert [x.name for x in graph.make_trainable()] == ["w"]
    assert [x.name for x in graph.loss_variables] == ["loss"]
    # Two rows are fed where ten are declared, and the loss is not among the outputs.
    np.testing.assert_equal(graph.output({"in": X}), {"out": X @ W})
    gradient = graph.calculate_gradients({"in": X, "label": LABEL}, ["w"])["w"]
    np.testing.assert_allclose(gradient, 2 * X.T @ (X @ W - LABEL))


def test_outputs_and_shapes_can_be_chosen(tmp_path):
    file = regression()
    file.node("no_such_op", "out", "extra")
    file.node((3, 99), "out", "other")
    path = file.save(tmp_path / "m.fb")
    with pytest.raises(samediff.SameDiffError, match=r"'no_such_op' \(1\), .*STRICT 99\) \(1"):
        samediff.load(path)
    graph = samediff.load(path, outputs=["product"], shapes={"in": ("batch", 3)})
    assert graph["product"].shape == ("batch", 2)
    np.testing.assert_equal(graph.output({"in": X, "label": LABEL}), {"product": X @ W})


def test_an_empty_shape_is_a_scalar_only_where_shapes_are_declared(tmp_path):
    for file, rank in (GraphFile(), None), (regression(), ()):
        file.placeholder("scale", ())
        assert samediff.load(file.save(tmp_path / "m.fb"))["scale"].shape == rank


def test_a_graph_may_be_zipped(tmp_path):
    with zipfile.ZipFile(tmp_path / "m.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("README.txt", "a model")
        archive.write(regression().save(tmp_path / "m.fb"), "folder/graph")
    np.testing.assert_equal(samediff.load(tmp_path / "m.zip").output({"in": X})["out"], X @ W)


def test_a_users_op_fills_a_gap(tmp_path):
    @dataclass(frozen=True)
    class Scale(samediff.CompositeOp):
        op_name = "nd4j_test_scale"
        factor: float = samediff.t_arg(0)

        def decompose(self, x):
            return x * self.factor

    file = regression()
    file.node("nd4j_test_scale", "in", "y", t=[3])
    np.testing.assert_equal(samediff.load(file.save(tmp_path / "m.fb"))["y"].eval({"in": X}), 3 * X)


def test_a_loop_as_java_builds_it(tmp_path, backend):
    file = GraphFile()
    file.placeholder("x", ())
    file.stored("w", np.float32(3), VARIABLE)
    file.node(ENTER, "x", "entered", frameName="while")
    file.node(ENTER, "w", "factor", frameName="while", isConstant=True)
    file.node(MERGE, "entered again", "value")
    file.node((11, 2), "value", "small", scalar=50)
    file.node(SWITCH, "value small", "done going")
    file.node("multiply", "going factor", "grown")
    file.node(NEXT, "grown", "again")
    file.node(EXIT, "done", "y")
    graph = samediff.load(file.save(tmp_path / "m.fb"), backend=backend)
    assert graph.output({"x": 2}) == {"y": 2 * 3**3}
    assert graph.calculate_gradients({"x": 2}, ["w"], loss="y") == {"w": 2 * 3 * 3**2}


@pytest.mark.parametrize(("flag", "expected"), [(True, 1), (False, 0)])
def test_a_conditional_whose_control_edges_were_lost(tmp_path, flag, expected):
    file = GraphFile()
    file.placeholder("flag", (), "bool")
    file.stored("cond/no", np.float32(0))
    file.stored("cond/yes", np.float32(1))
    file.node(SWITCH, "flag flag", "cond/Switch cond/Switch:1")
    file.node("identity", "cond/Switch", "cond/switch_f")
    file.node("identity", "cond/Switch:1", "cond/switch_t")
    file.node(MERGE, "cond/no cond/yes", "cond/Merge")
    graph = samediff.load(file.save(tmp_path / "m.fb"))
    assert graph.output({"flag": flag}) == {"cond/Merge": expected}


def test_training_resumes_from_the_saved_state(tmp_path, backend):
    schedule = java("StepSchedule", scheduleType="EPOCH", initialValue=0.4, decayRate=0.5, step=1)
    adam = java("Adam", learningRate="NaN", learningRateSchedule=schedule)
    adam |= {"beta1": 0.8, "beta2": 0.9, "epsilon": 0.5}
    l1 = java("L1Regularization", l1=java("FixedSchedule", value=0.3))
    file = regression(adam, regularization=[l1], iterationCount=4, epochCount=2)
    file.state = {"w": {"M": W / 2, "V": (W * W).reshape(1, -1)}}
    graph = samediff.load(file.save(tmp_path / "m.fb"), backend=backend)

    graph.fit_batch({"in": X, "label": LABEL})

    g = 2 * X.T @ (X @ W - LABEL) + 0.3 * np.sign(W)
    m, v = 0.8 * W / 2 + 0.2 * g, 0.9 * W * W + 0.1 * g * g
    step = 0.1 * (1 - 0.9**5) ** 0.5 / (1 - 0.8**5)
    np.testing.assert_allclose(graph["w"].value, W - step * m / (v**0.5 + 0.5), rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "fields", "at_three"),
    [
        ("ExponentialSchedule", {"initialValue": 2, "gamma": 0.5}, 0.25),
        ("InverseSchedule", {"initialValue": 8, "gamma": 1, "power": 2}, 0.5),
        ("SigmoidSchedule", {"initialValue": 2, "gamma": 1, "stepSize": 3}, 1),
        ("PolySchedule", {"initialValue": 2, "power": 2, "maxIter": 6}, 4.5),
        ("MapSchedule", {"values": {"0": 1, "2": 0.5, "10": 0.1}}, 0.5),
        ("RampSchedule", {"baseSchedule": java("FixedSchedule", value=2), "numIter": 8}, 1),
    ],
)
def test_schedules(tmp_path, name, fields, at_three):
    sgd = java("Sgd", learningRateSchedule=java(name, scheduleType="ITERATION", **fields))
    graph = samediff.load(regression(sgd).save(tmp_path / "m.fb"))
    assert graph.training_config.updater.learning_rate(3, 0) == pytest.approx(at_three)


RATE, BETAS = {"learningRate": 0.1}, {"beta1": 0.8, "beta2": 0.9, "epsilon": 0.5}


@pytest.mark.parametrize(
    ("name", "fields", "first_update"),
    [
        ("NoOp", {}, lambda g: g),
        ("Sgd", RATE, lambda g: 0.1 * g),
        ("Nesterovs", RATE | {"momentum": 0.5}, lambda g: 0.15 * g),
        ("AdaMax", RATE | BETAS, lambda g: 0.1 * np.sign(g)),
        ("Nadam", RATE | BETAS, lambda g: 0.18 * g / (0.1**0.5 * abs(g) + 0.5)),
        ("AMSGrad", RATE | BETAS, lambda g: 0.1**1.5 * g / (0.1**0.5 * abs(g) + 0.5)),
        ("AdaGrad", RATE | {"epsilon": 0.5}, lambda g: 0.1 * g / (abs(g) + 0.5)),
        ("AdaDelta", {"rho": 0.75, "epsilon": 1}, lambda g: g / (g * g / 4 + 1) ** 0.5),
        (
            "RmsProp",
            RATE | {"rmsDecay": 0.75, "epsilon": 1},
            lambda g: 0.1 * g / ((0.75 + g * g / 4) ** 0.5 + 1),
        ),
    ],
)
def test_updaters_follow_nd4js_formulas(tmp_path, name, fields, first_update):
    path = regression(java(name, **fields)).save(tmp_path / "m.fb")
    graph = samediff.load(path, backend="reference")
    graph.fit_batch({"in": X, "label": LABEL})
    expected = W - first_update(2 * X.T @ (X @ W - LABEL))
    np.testing.assert_allclose(graph["w"].value, expected, rtol=1e-5)


def test_an_unknown_updater_leaves_a_model_that_runs(tmp_path):
    path = regression(java("os.system")).save(tmp_path / "m.fb")
    with pytest.warns(UserWarning, match="training configuration is left out.*os.system"):
        graph = samediff.load(path)
    assert graph.training_config is None
    np.testing.assert_equal(graph.output({"in": X})["out"], X @ W)


def test_a_tensor_array_filled_in_a_loop(tmp_path, backend):
    file = GraphFile()
    file.placeholder("x", (3,), "float64")
    file.stored("zero", np.int32(0))
    file.node("tensorarrayv3", "zero", "handle flow", i=[1], dtype="float32")
    for name in "handle", "flow", "zero", "x":
        file.node(ENTER, name, f"in/{name}", frameName="loop")
    file.node(MERGE, "in/zero next/i", "i")
    file.node(MERGE, "in/flow next/array", "array")
    file.node((11, 2), "i", "more", scalar=3)
    file.node(SWITCH, "i more", "last/i body/i")
    file.node(SWITCH, "array more", "last/array body/array")
    file.node("multiply", "in/x body/i", "row", dtype="float64")
    file.node("tensorarraywritev3", "in/handle body/i row body/array", "written")
    file.node((10, 0), "body/i", "following", scalar=1)
    file.node(NEXT, "following", "next/i")
    file.node(NEXT, "written", "next/array")
    file.node(EXIT, "last/array", "filled")
    file.stored("all", np.int32([-1]))
    file.node("tensorarraygatherv3", "handle all filled", "y")
    graph = samediff.load(file.save(tmp_path / "m.fb"), backend=backend)
    np.testing.assert_equal(graph.output({"x": X[0]}), {"y": np.outer(range(3), X[0])})

    file.node("add", "filled x", "wrong")
    with pytest.raises(samediff.SameDiffError, match=r"'wrong'.*tensor array"):
        samediff.load(file.save(tmp_path / "m.fb"))


def test_damage_loads_or_is_refused(tmp_path):
    whole, refused = regression().save(path := tmp_path / "m.fb").read_bytes(), 0
    for position in range(3, len(whole), 8):  # the high bytes of offsets, among others
        path.write_bytes(whole[:position] + b"\xff" + whole[position + 1 :])
        try:
            samediff.load(path)
        except samediff.SameDiffError:
            refused += 1
    assert refused > len(whole) / 32


def test_every_truncation_is_refused(tmp_path):
    path = tmp_path / "cut.fb"
    for whole, read in [
        (regression().save(path).read_bytes()[:-4], samediff.load),  # the end may be padding
        (array_file(W, "FLOAT"), samediff.load_array),
    ]:
        for size in range(0, len(whole), 7):
            path.write_bytes(whole[:size])
            with pytest.raises(samediff.SameDiffError, match=r"cut\.fb"):
                read(path)


def test_a_batch_that_shapes_makes_dynamic_is_compared(tmp_path):
    file = GraphFile()
    file.placeholder("in", (1, 3))
    file.node("softmax", "in", "out", i=[0])
    with pytest.raises(samediff.SameDiffError, match="mixed up"):
        samediff.load(file.save(tmp_path / "m.fb"), shapes={"in": ("batch", 3)})


def test_a_reshape_follows_the_batch_that_shapes_makes_dynamic(tmp_path):
    file = GraphFile()
    file.placeholder("in", (1, 3))
    file.node("reshape", "in", "out", i=[-99, 1, 3, 1])
    graph = samediff.load(file.save(tmp_path / "m.fb"), shapes={"in": ("batch", 3)})
    np.testing.assert_equal(graph.output({"in": X})["out"], X[:, :, None])
