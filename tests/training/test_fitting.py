import json
import signal
import subprocess
import sys
import warnings

import numpy as np
import pytest
from PIL import Image
from training.small_models import examples, regression, rows, weights

import samediff as sd


class At(sd.Listener):
    """Does something after an iteration."""

    def __init__(self, iteration, action):
        self.iteration, self.action = iteration, action

    def iteration_done(self, at):
        return self.action() if at.state.iteration == self.iteration else None


def test_learns_and_records(backend):
    graph, data = regression(backend, updater=sd.Adam(0.03)), examples()
    evaluation = sd.RegressionEvaluation()
    history = graph.fit(
        data, 30, 8, validation=data, validation_frequency=10, evaluations=evaluation
    )
    error = np.mean((graph.output(data)["out"] - data["y"]) ** 2)
    assert error < history["loss"][0] / 5
    assert history["epoch"] == list(range(30))
    assert len(history["mse"]) == 30 and len(history["validation_mse"]) == 3
    assert history["validation_loss"][-1] == pytest.approx(error, rel=1e-5)
    assert history["validation_mse"][-1] == pytest.approx(error, rel=1e-5)


def test_fit_batch_returns_the_loss_before_the_step(backend):
    graph = regression(backend, updater=sd.Sgd(0.1))
    expected = graph["loss"].eval(examples())
    assert graph.fit_batch(examples()) == pytest.approx(expected, rel=1e-6)
    assert graph["loss"].eval(examples()) < expected


def test_several_losses_are_added_and_recorded_apart():
    graph = sd.SameDiff(backend="reference")
    w = graph.var("w", [1.0, 2.0])
    graph.training_config = sd.TrainingConfig([w.sum(name="a"), w.mul(w, name="b")], sd.Sgd(0.5))
    history = graph.fit([{}])
    assert [history[name] for name in ("loss", "loss/a", "loss/b")] == [[8], [3], [5]]
    assert w.value.tolist() == [-0.5, -0.5]


class Lazy:
    """An array on disk, which notes how much of it is read at a time."""

    def __init__(self, array):
        self.array, self.shape, self.reads = array, array.shape, []

    def __getitem__(self, key):
        self.reads.append(np.arange(len(self.array))[key].tolist())
        return self.array[key]


def test_each_epoch_streams_every_example_once_in_an_order_set_by_the_seed():
    def batches(seed):
        data = examples()
        regression().fit(data | {"x": (x := Lazy(data["x"]))}, 2, 8, seed=seed)
        return x.reads

    reads = batches(0)
    assert list(map(len, reads)) == [8, 8, 6] * 2
    assert sorted(np.concatenate(reads[:3])) == sorted(np.concatenate(reads[3:])) == list(range(22))
    assert reads[:3] != reads[3:] and reads == batches(0) != batches(1)


def data_loader(data):
    torch = pytest.importorskip("torch")
    tensors = torch.utils.data.TensorDataset(*map(torch.from_numpy, data.values()))
    return torch.utils.data.DataLoader(tensors, batch_size=8)


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize(
    "source",
    [
        lambda data: [rows(data, i, i + 8) for i in (0, 8, 16)],
        lambda data: (tuple(rows(data, i, i + 8).values()) for i in (0, 8, 16)),
        lambda data: [{k: OnlyDLPack(x[i : i + 8]) for k, x in data.items()} for i in (0, 8, 16)],
        data_loader,
    ],
    ids=["list", "generator-of-tuples", "dlpack", "data-loader"],
)
def test_every_kind_of_data_trains_alike(source):
    expected, graph = regression(), regression()
    expected.fit(examples(), 1, 8, shuffle=False)
    graph.fit(source(examples()))
    np.testing.assert_array_equal(weights(graph), weights(expected))


@pytest.mark.parametrize("summed", [False, True])
def test_accumulating_uneven_batches_equals_one_large_batch(summed, backend):
    config = {"summed": summed, "updater": sd.Sgd(0.02, momentum=0.5), "clip_norm": 5.0}
    whole, parts = regression(backend, **config), regression(backend, accumulation=3, **config)
    whole.fit(examples(), 2, 15, shuffle=False)
    parts.fit(examples(), 2, 5, shuffle=False)  # 5, 5, 5; then 5, 2 and the epoch's end
    assert parts.training_state.iteration == 4
    np.testing.assert_allclose(weights(parts), weights(whole), rtol=1e-5, atol=1e-6)


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


def crash():
    raise MemoryError


@pytest.mark.parametrize(
    ("action", "error", "iteration", "accumulation", "saved"),
    [
        (press_ctrl_c, KeyboardInterrupt, 7, 1, 7),
        (press_ctrl_c, KeyboardInterrupt, 12, 1, 12),
        (crash, MemoryError, 9, 1, 6),
        (crash, MemoryError, 5, 2, 3),
    ],
)
def test_a_stopped_run_resumes_bit_for_bit(
    action, error, iteration, accumulation, saved, backend, tmp_path
):
    def build():
        updater = sd.AdamW(sd.RampSchedule(0.05, 20))
        return regression(backend, dropout=0.3, updater=updater, accumulation=accumulation)

    path, arguments = tmp_path / "run.samediff", (examples(), 3, 4)
    unbroken = build()
    expected = unbroken.fit(*arguments, validation=examples(5))
    listeners = [sd.CheckpointListener(path, every_iterations=3), At(iteration, action)]
    with pytest.raises(error):
        build().fit(*arguments, validation=examples(5), listeners=listeners)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler

    loaded, rebuilt = sd.load(path, backend=backend), build()
    rebuilt.resume_from(loaded)
    for graph in (loaded, rebuilt):
        assert graph.training_state.iteration == saved
        history = graph.fit(*arguments, validation=examples(5), resume=True)
        np.testing.assert_array_equal(weights(graph), weights(unbroken))
        assert history["loss"] == expected["loss"]


@pytest.mark.parametrize("iteration", [2, 6])
def test_a_resumed_epoch_records_the_metrics_of_all_of_it(iteration, tmp_path):
    def fit(graph, *listeners, resume=False):
        peak = sd.CustomEvaluation(lambda labels, predictions: predictions.max(), "peak")
        options = {"evaluations": [sd.RegressionEvaluation(), peak], "resume": resume}
        listeners = [sd.EarlyStopping("mse"), *listeners]
        history = graph.fit(examples(), 2, 4, listeners=listeners, **options)
        return history["mse"], history["peak"]

    checkpoints, stopped = sd.CheckpointListener(tmp_path / "run.samediff"), regression()
    with pytest.raises(KeyboardInterrupt):
        fit(stopped, checkpoints, At(iteration, press_ctrl_c))
    for graph in (sd.load(checkpoints.latest, backend="reference"), stopped):
        assert fit(graph, resume=True) == fit(regression())


def test_half_accumulated_gradients_are_saved(tmp_path):
    graph = regression(accumulation=2)
    graph.fit_batch(examples(5))
    graph.save(tmp_path / "run.samediff")
    loaded = sd.load(tmp_path / "run.samediff", backend="reference")
    for each in (graph, loaded):
        each.fit_batch(examples(9))
    assert loaded.training_state.iteration == 1
    np.testing.assert_array_equal(weights(loaded), weights(graph))


def test_checkpoints_are_thinned(tmp_path):
    listener = sd.CheckpointListener(tmp_path / "run", keep_last=2, keep_every=3)
    regression().fit(examples(), 8, listeners=listener)
    assert sorted(int(path.stem[-6:]) for path in (tmp_path / "run").iterdir()) == [3, 6, 7, 8]
    assert sd.load(listener.latest).training_state.epoch == 8


def test_a_tilde_in_a_path_is_the_home_folder(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    monkeypatch.chdir(tmp_path)
    listeners = [
        sd.CheckpointListener("~/run"),
        sd.TensorBoardListener("~/logs"),
        sd.ProfilingListener("~/trace.json"),
    ]
    regression("compiled").fit(examples(), listeners=listeners).save_picture("~/curves.png")
    assert {"run", "logs", "trace.json", "curves.png"} <= {path.name for path in tmp_path.iterdir()}
    assert listeners[0].latest.parent == tmp_path / "run"
    assert not (tmp_path / "~").exists()


def test_early_stopping_keeps_the_best_weights():
    graph = sd.SameDiff(backend="reference")
    w = graph.var("w", 0.0)
    graph.training_config = sd.TrainingConfig(abs(w - graph.placeholder("t", ())), sd.Sgd(1))
    stopping = sd.EarlyStopping(patience=2)
    history = graph.fit([{"t": 100}], 50, validation=[{"t": 3}], listeners=stopping)
    assert history["validation_loss"] == [2, 1, 0, 1, 2]
    assert w.value == 3


def test_listeners_are_told_in_order_and_see_what_they_ask_for():
    class Recorder(sd.Listener):
        def required_variables(self):
            return ["out"]

    calls, recorder = [], Recorder()
    hooks = "operation_start epoch_start iteration_start iteration_done validation_done epoch_end"
    for hook in [*hooks.split(), "operation_end"]:
        setattr(recorder, hook, lambda at, hook=hook: calls.append((hook, dict(at.values))))
    graph = regression()
    expected = graph.output(examples())["out"]
    graph.listeners.append(recorder)
    graph.fit([examples()], 9, validation=[examples()], listeners=At(2, lambda: sd.Listener.STOP))
    order = [*hooks.split(), "epoch_start", "iteration_start", "iteration_done", "operation_end"]
    assert [hook for hook, _ in calls] == order
    np.testing.assert_array_equal(calls[3][1]["out"], expected)


@pytest.mark.parametrize("accumulation", [1, 2])
def test_listeners_see_ops_and_updates(accumulation, backend):
    class Watcher(sd.Listener):
        def required_variables(self):
            return ["out"]

        def op_execution(self, at, node, outputs):
            seen[node.name] = outputs[0]

        def activation_available(self, at, variable, value):
            seen["compiled out"] = value

        def pre_update(self, at, variable, update):
            seen[variable.name] = variable.value - update

    seen, graph = {}, regression(backend, dropout=0.5, accumulation=accumulation)
    graph.fit([examples()] * accumulation, listeners=Watcher())
    np.testing.assert_allclose(seen["out"], seen["compiled out"], atol=1e-6)
    np.testing.assert_allclose(seen["w"], graph["w"].value, atol=1e-7)


@pytest.mark.parametrize(
    ("active", "sizes"),
    [("training", [7]), ("validation", [5]), ("evaluation", [2, 1]), ("inference", [4])],
)
def test_a_listener_sees_the_operations_that_it_is_active_in(active, sizes):
    class Watcher(sd.Listener):
        def is_active(self, operation):
            return operation == active

        def required_variables(self):
            return ["tanh"]

        def op_execution(self, at, node, outputs):
            traced[node.name] = outputs[0]

        def activation_available(self, at, variable, value):
            np.testing.assert_array_equal(value, traced["tanh"])
            calls.append(len(value))

        def operation_start(self, at):
            calls.append(at.operation)

        def operation_end(self, at):
            calls.append("end")

    calls, traced, graph = [], {}, regression(dropout=0.5)
    graph.listeners.append(Watcher())
    graph.fit(examples(7), validation=examples(5))
    graph.evaluate(examples(3), sd.RegressionEvaluation(), batch_size=2)
    results = graph.output(examples(4), "out")
    assert calls == [active, *sizes, "end"]
    np.testing.assert_equal(results, graph.dup().output(examples(4), "out"))


def test_a_history_listener_keeps_the_epochs_of_a_run_that_fails():
    graph, listener = regression(), sd.HistoryListener()
    with pytest.raises(MemoryError):
        graph.fit(examples(), 5, listeners=[listener, At(3, crash)])
    assert listener.history["loss"] == regression().fit(examples(), 2)["loss"]


def test_debugging_listeners_report_and_change_nothing(tmp_path, capsys):
    path, graph, unwatched = tmp_path / "trace.json", regression("compiled"), regression("compiled")
    listeners = [sd.ExecDebuggingListener(), sd.OpBenchmarkListener(), sd.ProfilingListener(path)]
    graph.fit(examples(), 2, 8, listeners=listeners)
    unwatched.fit(examples(), 2, 8)
    np.testing.assert_array_equal(weights(graph), weights(unwatched))
    printed = capsys.readouterr().err
    assert printed.count("out = matmul(tanh, v): float32[8, 2] from") == 1 and "kernels" in printed
    assert any("tanh" in e["args"]["ops"] for e in json.loads(path.read_text())["traceEvents"])


def test_tensorboard_reads_the_events_and_the_picture_has_both_curves(tmp_path, capsys):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    listeners = [sd.TensorBoardListener(tmp_path), sd.ScoreListener(2)]
    history = regression().fit(examples(), 3, 8, validation=examples(5), listeners=listeners)
    reader = events.EventAccumulator(str(tmp_path)).Reload()
    assert [event.step for event in reader.Scalars("iteration/loss")] == list(range(1, 10))
    values = [event.value for event in reader.Scalars("epoch/validation_loss")]
    assert values == pytest.approx(history["validation_loss"])
    assert "iteration 8: loss" in capsys.readouterr().err

    history.save_picture(tmp_path / "curves.png")
    with Image.open(tmp_path / "curves.png") as picture:
        assert {(0x1F, 0x6F, 0xB2), (0xD9, 0x69, 0x0F)} <= {c for _, c in picture.getcolors(2**16)}


def masked_softmax(graph, w, x):
    return graph.nn.softmax(w * x + graph.constant("mask", [0, -np.inf]))


FAULTS = [
    (lambda g, w, x: g.math.log(w * x, name="bad") * 2, -1, "log 'bad' of .* gave NaN"),
    (lambda g, w, x: g.math.sin(g.math.exp(w * x, name="bad")), 99, "exp 'bad' .* gave infinity"),
    (lambda g, w, x: w * x, np.nan, "the feed 'x' holds NaN"),
    (
        lambda g, w, x: g.math.sqrt(h := w * x, name="bad") + h * 3,
        0,
        "sqrt 'bad' .* whose gradient gave infinity",
    ),
    (
        lambda g, w, x: masked_softmax(g, w, x) * w + g.math.log(x, name="bad"),
        -1,
        "log 'bad' of .* gave NaN",
    ),
]


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize(("build", "poison", "words"), FAULTS)
def test_a_fault_is_named_and_changes_nothing(build, poison, words, accumulation, backend):
    graph = sd.SameDiff(backend=backend)
    w = graph.var("w", [1.0, 2.0])
    loss = build(graph, w, graph.placeholder("x", (2,))).sum()
    graph.training_config = sd.TrainingConfig(loss, accumulation=accumulation)
    graph.fit([{"x": [1, 1]}] * 2)
    state = graph.training_state
    before = w.value, state.updater_state(w), state.iteration, state.batches

    with pytest.raises(sd.NotFiniteError, match=words):
        graph.fit_batch({"x": [1, poison]})

    np.testing.assert_equal(
        (w.value, state.updater_state(w), state.iteration, state.batches), before
    )


def test_weights_that_no_gradient_reaches_are_named_once():
    graph = regression(regularization=sd.WeightDecay(0.5))
    spare = graph.var("spare", [1.0])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        graph.fit_batch(examples())
        graph.training_config = sd.TrainingConfig("loss", sd.Sgd())
        graph.fit(examples())
    assert [("'spare'" in str(w.message), w.filename) for w in caught] == [(True, __file__)]
    assert spare.value == 1


@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        (lambda g: sd.SameDiff().fit_batch({}), "no training configuration"),
        (lambda g: (g.convert_to_constants(list("wbv")), g.fit(examples())), "make_trainable"),
        (lambda g: g.fit_batch({"x": examples()["x"]}), "no value is fed for 'y'"),
        (lambda g: g.fit_batch(examples()["x"]), "feeds map names to arrays"),
        (lambda g: g.fit(examples()["x"]), "dict of arrays"),
        (lambda g: g.fit(examples() | {"y": np.ones((3, 2))}), "'x' has 22, 'y' has 3"),
        (lambda g: g.fit(examples(), batch_size=0), "batch_size cannot be 0"),
        (lambda g: g.fit([examples()], batch_size=4), "batches of its own"),
        (lambda g: g.fit(iter([examples()]), 2), "serves only once"),
        (lambda g: g.fit([]), "no batches"),
        (lambda g: g.fit([(1, 2, 3)]), "feature_mapping"),
        (lambda g: g.fit(examples(), listeners=sd.EarlyStopping()), "needs validation="),
        (lambda g: g.fit(examples(), listeners=sd.EarlyStopping("lose")), "no measure is named"),
        (lambda g: [g.fit(examples(), 2, n, resume=True) for n in (4, 5)], "batches of 4"),
    ],
)
def test_misuse_is_explained(misuse, words):
    with pytest.raises(sd.SameDiffError, match=words):
        misuse(regression())


def test_a_process_that_names_no_class_of_training_goes_on_from_an_archive(tmp_path):
    regression(updater=sd.Sgd(sd.CosineSchedule(0.1, 5))).save(path := tmp_path / "run.samediff")
    step = "fit_batch({'x': [[1, 2, 3]], 'y': [[0, 1]]})"
    script = f"import sys, samediff; samediff.load(sys.argv[1], backend='reference').{step}"
    subprocess.run([sys.executable, "-c", script, path], check=True)
