"""Compares the compiler with the reference back end on random graphs.

The long mode, from the `tests` folder, prints each seed that fails and a shrunk graph for it:

    python -m compiler.fuzzing FIRST COUNT
"""

import collections
import contextlib
import gc
import multiprocessing
import os
import signal
import sys
import tempfile
import traceback
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from compiler.levels import LEVELS, use_level
from compiler.random_graphs import RandomGraph

import samediff
from samediff.backends.executable import prepare
from samediff.backends.options import Options
from samediff.compiler.cpu.runtime import calls
from samediff.compiler.cpu.winograd import lowering
from samediff.core.dtypes import is_float
from samediff.core.errors import GradientError, ShapeError, UnsupportedError
from samediff.graph import subgraph
from samediff.graph.evaluation import evaluate_op
from samediff.graph.graph import sources_of
from samediff.graph.subgraph import Subgraph
from samediff.graph.task import Task

# In units of the last place of the largest element. Winograd's transforms need most of it.
ULPS = {2: 4, 4: 400, 8: 4000}
# The modules whose primitives round, and those of their ops that are exact all the same.
ROUNDING = (
    "contraction",
    "reductions",
    "transcendental",
    "windows",
    "arithmetic",
    "gather_scatter",
)
EXACT = ("abs", "floor", "round", "neg", "maximum", "minimum", "reduce_max", "reduce_min")
EXACT += ("gather", "unfold", "floordiv")
# Their terms may cancel, and if they come to zero its sign is open.
SUMS = ("contract", "reduce_sum", "fold")


class Trial:
    """One graph, and all that its seed decides about how it is run."""

    def __init__(self, seed, skipped=()):
        self.case = case = RandomGraph(seed, skipped)
        rng = np.random.default_rng([seed, 101])
        self.level, self.checks = LEVELS[rng.integers(len(LEVELS))], rng.random() < 0.85
        self.threads = int(rng.choice([1, 1, 2, 3]))
        self.suffix = rng.choice(["", ".samediff", ".onnx"], p=[0.8, 0.1, 0.1])
        self.counts = collections.Counter(graphs=1, checked=self.checks, **{self.level: 1})
        self.outputs, self.updates = list(case.outputs), {}
        if rng.random() < 0.35:
            with contextlib.suppress(GradientError):
                gradients = case.gradients()
                self.outputs += gradients.values()
                self.counts["with gradients"] += bool(gradients)
                if not self.suffix and rng.random() < 0.3:
                    self.updates = {w: w - g for w, g in gradients.items() if w.weight}
        self.feeds = [case.feeds()]
        self.recomputes = self.outputs != case.outputs and seed % 3 == 0
        self.favours_winograd, self.is_cached = seed % 4 != 0, seed % 5 == 1
        if case.is_open:
            self.feeds += [case.other_feeds(), case.other_feeds()]
        first = case.values[0]
        if self.outputs == case.outputs and is_float(first.dtype) and rng.random() < 0.3:
            odd = case.arrays[first].copy()
            number = rng.choice([np.nan, np.inf, -np.inf])
            odd[rng.random(odd.shape) < 2 / max(odd.size, 4)] = number
            self.feeds.append(case.feeds() | {first.name: odd})

    def __str__(self):
        sources = sources_of(self.case.outputs)
        lines = [
            f"level {self.level}, {self.threads} threads, checks {self.checks}, "
            f"{len(self.outputs) - len(self.case.outputs)} gradients, {len(self.updates)} updates, "
            f"saved as {self.suffix or 'nothing'}",
            *(f"v{i} = {x.name}: {x.type}" for i, x in enumerate(sources)),
            *_listing(Subgraph.between(sources, self.case.outputs)),
        ]
        return "\n".join(lines)

    def check(self):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("SAMEDIFF_CHECK", str(int(self.checks)))
            use_level(self.level, patch)
            if self.favours_winograd:  # which would seldom pay on images this small
                for cost in ("_TRANSFORM_COST", "_WEIGHT_COST"):
                    patch.setattr(lowering, cost, 0)
                patch.setattr(lowering, "_MEMORY_COST", 1)
            updates = tuple({w: new} for w, new in self.updates.items())
            task = Task(
                tuple(self.outputs), updates, training=bool(updates), recompute=self.recomputes
            )
            reference = prepare(task, Options("reference"))
            compiled = prepare(self._reloaded() or task, Options(threads=self.threads))
            if self.is_cached:  # so that the program comes from the disk
                _attempt(prepare(compiled.task, Options(threads=self.threads)), self.feeds[0])
                self.counts["through the cache"] += 1
            for feeds in self.feeds:
                self._compare(reference, compiled, feeds)
            if self.threads == 3 and not updates and self.case.chance(0.3):
                alone = prepare(compiled.task, Options(threads=1))
                for a, b in zip(*(_run(run, self.feeds[0]) for run in (alone, compiled))):
                    assert not _distance(a, b).any(), "the number of threads shows"

    def _reloaded(self):
        # ONNX keeps how a random op is distributed, but not which numbers it draws.
        if not self.suffix or (self.suffix == ".onnx" and "Dropout" in str(self)):
            return None
        graph = self.case.graph
        graph.set_outputs(self.outputs)
        with tempfile.TemporaryDirectory() as folder:
            try:
                graph.save(path := Path(folder, "graph" + self.suffix))
                loaded = samediff.load(path)
            except UnsupportedError:
                assert self.suffix == ".onnx"
                assert not path.exists()
                return None
            except ShapeError:
                assert self._has_no_pads_in_onnx(self.feeds[0])
                return None
        self.counts[f"through {self.suffix}"] += 1
        return Task(tuple(loaded[y.name] for y in self.outputs))

    def _has_no_pads_in_onnx(self, feeds):
        """ONNX's explicit pads cannot say that "same" windows fit an empty image."""
        return self.suffix == ".onnx" and any(0 in x.shape for x in feeds.values())

    def _compare(self, reference, compiled, feeds):
        shapes = {x.name: feeds[x.name].shape for x in reference.task.inputs}
        # In this order, an output that is left unwritten cannot find the right values in memory.
        found, expected = _attempt(compiled, feeds), _attempt(reference, feeds)
        if isinstance(expected, Exception):
            if feeds is self.feeds[0]:
                raise expected
            self.counts["runs on feeds that do not fit"] += 1
            # Compiled code does not compute, and so need not refuse, what no result depends on.
            self.counts["runs that only the reference refuses"] += isinstance(found, list)
            return
        if isinstance(found, Exception):
            if not (isinstance(found, ShapeError) and self._has_no_pads_in_onnx(feeds)):
                raise found
            self.counts["runs on empty feeds that ONNX refuses"] += 1
            return
        self.counts["runs"] += 1
        names = [y.name for y in (*self.outputs, *self.updates)]
        noisy = None
        for number, (name, a, b) in enumerate(zip(names, found, expected, strict=True)):
            assert (a.dtype, a.shape) == (b.dtype, b.shape), f"{name} is {a.shape} on {shapes}"
            if (wrong := _distance(a, b) > _slack(b)).any():
                noisy = noisy or [_run_with_noise(reference, feeds, seed) for seed in range(6)]
                spread = max(_distance(run[number], b).max() for run in noisy)
                wrong &= _distance(a, b) > 4 * spread
                assert not wrong.any(), (
                    f"{name} on {shapes} differs in {wrong.sum()} of {wrong.size}, first at "
                    f"{np.argwhere(wrong)[0]}: {a[wrong][0]!r} should be {b[wrong][0]!r}"
                )
        self.counts["runs that rounding alone changes as much"] += noisy is not None


def _listing(body, indent=""):
    names = [f"v{i}" for i in range(body.input_count)]
    for step in body.steps:
        if not step.inputs:
            names.append(f"{step.op!r:.60}")
            continue
        yield f"{indent}v{len(names)} = {step.op!r}({', '.join(names[i] for i in step.inputs)})"
        for inner in getattr(step.op, "subgraphs", {}).values():
            yield from _listing(inner, indent + "  ")
        names += [f"v{len(names) + i}" for i in range(step.output_count)]
    yield f"{indent}return {', '.join(names[i] for i in body.outputs)}"


def _run(executable, feeds):
    """The outputs and the updated weights, which then get their old values back."""
    task = executable.task
    before = {w: w.weight.array.copy() for w in task.new_values}
    outputs = executable([feeds[x.name] for x in task.inputs], 0)
    for w, array in before.items():
        outputs.append(w.weight.array.copy())
        w.weight.array, w.weight.version = array, w.weight.version + 1
    return outputs


def _attempt(executable, feeds):
    try:
        return _run(executable, feeds)
    except samediff.SameDiffError as error:
        return error


def _run_with_noise(reference, feeds, seed):
    """Shows what rounding can do where a graph is ill-conditioned, or at a kink or a tie."""
    rng = np.random.default_rng(seed)

    def evaluate(op, inputs, name=None):
        outputs = evaluate_op(op, inputs, name)
        rounds = type(op).__module__.endswith(ROUNDING) and op.op_name not in EXACT
        if not rounds or hasattr(op, "decompose") or not is_float(outputs[0].dtype):
            return outputs
        y = outputs[0].astype(float)
        size = np.abs(y)
        if op.op_name in SUMS:
            (size,) = evaluate_op(op, [np.abs(x) if is_float(x.dtype) else x for x in inputs])
        noise = ml_dtypes.finfo(outputs[0].dtype).eps * size * rng.uniform(-2, 2, y.shape)
        y = np.where(np.isfinite(noise), y + noise, y)
        if op.op_name in SUMS:
            y = np.where(y == 0, np.copysign(0, noise), y)
        return [y.astype(outputs[0].dtype)]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(subgraph, "evaluate_op", evaluate)
        return _run(reference, feeds)


@np.errstate(all="ignore")
def _distance(a, b):
    if not is_float(a.dtype):
        return np.where(a == b, 0, np.abs(a.astype(float) - b.astype(float)).clip(1))
    a, b = a.astype(float), b.astype(float)
    is_same = (a == b) | (np.isnan(a) & np.isnan(b))
    return np.where(is_same, 0, np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf))


def _slack(expected):
    if not is_float(expected.dtype):
        return 0
    sizes = np.abs(expected.astype(float))
    largest = sizes.max(initial=0.1, where=np.isfinite(sizes))
    return ULPS[expected.itemsize] * float(ml_dtypes.finfo(expected.dtype).eps) * largest


# The long mode


def _work(jobs, pipe):
    calls._WORK_PER_THREAD = 64  # so that small kernels are shared out too
    gc.set_threshold(50_000)
    for seed, skipped in jobs:
        signal.setitimer(signal.ITIMER_PROF, 60)  # ends a process that hangs
        trial = None
        try:
            trial = Trial(seed, skipped)
            trial.check()
            pipe.send((None, trial.counts))
        except Exception:
            pipe.send((f"{trial}\n{traceback.format_exc(-4)}", {"graphs": 1}))


def _outcomes(jobs):
    """For each job, what went wrong or None, and its counts. A crash ends only a child process."""
    context = multiprocessing.get_context("fork")
    while jobs:
        batch, (reader, writer) = jobs[:300], context.Pipe(duplex=False)
        (child := context.Process(target=_work, args=(batch, writer), daemon=True)).start()
        writer.close()
        for job in batch:
            jobs = jobs[1:]
            try:
                yield job, *reader.recv()
            except EOFError:
                child.join()
                yield job, f"the process ended with status {child.exitcode}", {"graphs": 1}
                break


def _shrunk(seed, failure):
    skipped = ()
    for move in reversed(range(RandomGraph.MOST_MOVES)):
        ((_, smaller, _),) = _outcomes([(seed, (*skipped, move))])
        if smaller:
            skipped, failure = (*skipped, move), smaller
    return f"Trial({seed}, {skipped}) fails: {failure}"


def main(first, count):
    totals = collections.Counter()
    for (seed, _), failure, counts in _outcomes([(first + i, ()) for i in range(count)]):
        totals.update(counts, failed=bool(failure))
        if failure:
            print(_shrunk(seed, failure), flush=True)
        if totals["graphs"] % 100 == 0 or totals["graphs"] == count:
            print(f"up to seed {seed}: {dict(totals)}", flush=True)
    return totals["failed"] > 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["SAMEDIFF_CACHE_DIR"]:
        sys.exit(main(*map(int, sys.argv[1:])))
