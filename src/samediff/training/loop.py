"""The training loop: epochs, validation, listeners and Ctrl-C."""

from __future__ import annotations

import functools
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import numpy as np

from samediff.backends.feeds import Feeds
from samediff.backends.plan import Plan
from samediff.core.dtypes import Array
from samediff.core.errors import ArgumentError, FeedError
from samediff.core.locks import Lock
from samediff.graph.graph import Graph, Reference
from samediff.graph.variable import SDVariable
from samediff.training.config import TrainingConfig
from samediff.training.data import Batches, leading_size
from samediff.training.evaluation.evaluator import Judge
from samediff.training.history import History
from samediff.training.listeners.base import Listener, Progress, active_in, relay
from samediff.training.listeners.checkpoints import CheckpointListener
from samediff.training.listeners.early_stopping import EarlyStopping
from samediff.training.listeners.forward_passes import Observing
from samediff.training.state import TrainingState
from samediff.training.step.data_parallel import Ranks
from samediff.training.step.loss_formula import LossFormulas
from samediff.training.step.stepper import Stepper
from samediff.training.updaters.schedules import value_at

_TALLY = "tally/"  # begins the names of the loss's terms among the epoch's totals


@functools.cache
def _tally_names(size: int) -> list[str]:
    return [f"{_TALLY}{i} of {size}" for i in range(size)]


class _Stopped(Exception):
    """A listener has asked for the end of training."""


@dataclass
class Fitting:
    """One call of `fit`. `stepper` is asked on each step, since a listener may edit the graph."""

    graph: Graph
    config: Callable[[], TrainingConfig]
    state: TrainingState
    stepper: Callable[[tuple[SDVariable, ...], Feeds], Stepper]
    losses: Sequence[SDVariable]
    batches: Batches
    validation: Batches | None
    validation_frequency: int
    judge: Judge
    listeners: list[Listener]
    ranks: Ranks | None
    observing: Observing
    take_run_number: Callable[[], int]
    # Held while the weights and the counters move, so that another thread sees them agree.
    lock: Lock

    def __post_init__(self) -> None:
        self._validating = active_in("validation", self.listeners)
        self.listeners = active_in("training", self.listeners)
        for listener in self.listeners:
            monitor = listener.monitor if isinstance(listener, EarlyStopping) else ""
            if monitor.startswith("validation_") and self.validation is None:
                raise ArgumentError(f"EarlyStopping watches {monitor!r}, so fit needs validation=.")
        wishes = [(e, self.graph[x]) for e in self.listeners for x in e.required_variables()]
        self._watched = tuple(dict.fromkeys([*self.judge.outputs, *(x for _, x in wishes)]))
        if self.ranks is not None and self.ranks.rank:
            self.listeners = [each for each in self.listeners if not each.first_rank_only]
            self._validating = [each for each in self._validating if not each.first_rank_only]
        self._required = [(each, x) for each, x in wishes if each in self.listeners]
        # A checkpoint holds what the other listeners have done at the same point.
        self.listeners.sort(key=lambda each: isinstance(each, CheckpointListener))
        self._is_interrupted = False
        self._feeds: Feeds = {}

    def run(self, epochs: int, resume: bool) -> History:
        state = self.state
        if epochs > 1 and any(x and x.is_one_pass for x in (self.batches, self.validation)):
            raise FeedError(
                f"an iterator serves only once, not for {epochs} epochs. Use a list, or an object "
                "whose __iter__ starts afresh."
            )
        if resume and state.order not in ("", self.batches.description):
            raise ArgumentError(
                f"the run to resume had {state.order}, but this has {self.batches.description}."
            )
        with self.lock.held():
            self.stepper(self._watched, self._feeds)
        if not resume:
            state.begin_run()
        state.order = self.batches.description
        history = History([r for r in state.history.records if r["epoch"] >= state.first_epoch])
        span = range(state.first_epoch, state.first_epoch + epochs)
        self._at = Progress(
            self.graph, state, "training", span, self.batches.count, history, self._explain
        )
        self._at.config = self.config()
        is_previewed = any(each.overrides("pre_update") for each in self.listeners)
        self._preview = relay("pre_update", self.listeners, self._at) if is_previewed else None
        with ExitStack() as stack:
            # Both lead back here, and a cycle would keep the graph after its user had dropped it.
            for name in ("_at", "_preview"):
                stack.callback(delattr, self, name)
            stack.enter_context(self._deferring_interrupts())
            for listener in self.listeners:
                stack.callback(listener.close)
                listener.operation_start(self._at)
            try:
                while state.epoch < span.stop:
                    self._epoch()
            except _Stopped:
                pass
            self._honour_interrupt()
            self._tell("operation_end")
        return history

    def _epoch(self) -> None:
        state, start = self.state, time.perf_counter()
        self._tell("epoch_start")
        judge = self.judge.fresh()
        # Evaluations that join a resumed epoch would speak for only part of it.
        is_whole = state.position == 0 or judge.adopt(state.tallies)
        state.tallies = judge.tallies if is_whole else {}
        for batch in self.batches.of_epoch(state.epoch, state.position):
            self._step(batch, judge)
        if not state.position:
            raise FeedError("the data gave no batches.")
        if state.pending:
            with self.lock.held_after_others():
                self.stepper(self._watched, self._feeds).flush(self._preview)
            self._tell("iteration_done")
        record = {
            "epoch": state.epoch,
            **self._epoch_scores(),
            **(judge.metrics() if is_whole else {}),
        }
        is_due = (len(self._at.history) + 1) % self.validation_frequency == 0
        if self.validation is not None and is_due:
            record |= self._validate(self.validation)
        record |= {"seconds": time.perf_counter() - start}
        state.end_epoch(record)
        self._at.history.records.append(record)
        self._tell(*(["validation_done"] if "validation_loss" in record else []), "epoch_end")
        self._honour_interrupt()

    def _epoch_scores(self) -> dict[str, float]:
        """Means over the batches, but each loss is that of all the epoch's examples together."""
        totals, count = self.state.totals, self.state.position
        scores = {name: x / count for name, x in totals.items() if not name.startswith(_TALLY)}
        with self.lock.held():
            stepper = self.stepper(self._watched, self._feeds)
        names = _tally_names(stepper.formulas.tally_size)
        if names[0] in totals:  # unless the loss was changed after the last batch
            losses = stepper.formulas.values(np.array([totals[name] for name in names]))
            scores |= zip(stepper.score_names, losses if len(losses) > 1 else ())
            scores["loss"] = sum(losses)
        return scores

    def _step(self, batch: Feeds, judge: Judge) -> None:
        state, at = self.state, self._at
        if not state.pending:
            self._tell("iteration_start")
        with self.lock.held_after_others():
            self._feeds = judge.feeds_in(batch)
            stepper = self.stepper(self._watched, self._feeds)
            rate = value_at(stepper.config.updaters[0].learning_rate, state.iteration, state.epoch)
            if watchers := [each for each in self.listeners if each.watches_ops(at)]:
                hooks = (relay(hook, watchers, at) for hook in ("pre_op_execution", "op_execution"))
                stepper.trace(self._feeds, *hooks)
            results = stepper.take(self._feeds, self._preview)
            names = ["loss", *stepper.score_names]
            for name, value in (*zip(names, map(float, results)), ("learning_rate", rate)):
                state.totals[name] = state.totals.get(name, 0.0) + value
            tally = stepper.formulas.tally(results[-1], leading_size(self._feeds))
            for name, value in zip(_tally_names(len(tally)), tally):
                state.totals[name] = state.totals.get(name, 0.0) + value
            state.position += 1
        at.loss, at.learning_rate, at.config = float(results[0]), rate, stepper.config
        at.values = {x.name: value for x, value in zip(self._watched, results[len(names) :])}
        judge.see(batch, at.values)
        for listener, x in self._required:
            listener.activation_available(at, x, at.values[x.name])
        if not state.pending:
            self._tell("iteration_done")
        self._honour_interrupt()

    def _validate(self, batches: Batches) -> dict[str, float]:
        def until_interrupted() -> Iterator[Feeds]:
            for batch in batches.of_epoch():
                yield batch
                self._honour_interrupt()

        def tallying(feeds: Feeds, wanted: Sequence[Reference]) -> dict[str, Array]:
            with self.lock.held():
                run = self.stepper(self._watched, feeds).validation(
                    tuple(self.graph.resolve(wanted))
                )
            terms, values = run(feeds, self.take_run_number())
            tally = run.formulas.tally(terms, leading_size(feeds))
            tallies[run.formulas] = np.add(tallies.get(run.formulas, 0), tally)
            return values

        tallies: dict[LossFormulas, Array] = {}
        judge, at = self.judge.fresh(), replace(self._at, operation="validation")
        with replace(self.observing, compute=tallying).operation(self._validating, at) as compute:
            judge.run(compute, until_interrupted(), self.losses)
        formulas, tally = tallies.popitem()  # the only one, unless a listener edited the graph
        loss = sum(formulas.values(tally))
        measures = {"loss": loss, **judge.metrics()}
        return {f"validation_{name}": value for name, value in measures.items()}

    def _explain(self) -> Plan:
        return self.stepper(self._watched, self._feeds).explain(self._feeds)

    def _tell(self, *hooks: str) -> None:
        answers = [getattr(each, hook)(self._at) for hook in hooks for each in self.listeners]
        if any(answer is Listener.STOP for answer in answers):
            raise _Stopped

    def _honour_interrupt(self) -> None:
        if self.ranks is None:
            is_due = self._is_interrupted
        else:  # one rank's checkpoint cannot hold the sums that the others have pending
            is_due = not self.state.pending and any(self.ranks.exchange(self._is_interrupted))
        if is_due:
            self._tell("interrupted")
            if self.ranks is not None:
                self.ranks.exchange(None)  # no rank ends the job while the first is still saving
            raise KeyboardInterrupt

    @contextmanager
    def _deferring_interrupts(self) -> Iterator[None]:
        """Ctrl-C waits for the end of the step, where the state is whole. A second one does not."""

        def note(*_: object) -> None:
            if self._is_interrupted:
                raise KeyboardInterrupt
            self._is_interrupted = True

        is_ours = threading.current_thread() is threading.main_thread()
        if not is_ours or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            yield
            return
        signal.signal(signal.SIGINT, note)
        try:
            yield
        except Exception:
            # Ctrl-C also kills a DataLoader's workers, and it is their error that arrives.
            if self._is_interrupted and self.ranks is None:
                self._honour_interrupt()
            raise
        finally:
            signal.signal(signal.SIGINT, signal.default_int_handler)
