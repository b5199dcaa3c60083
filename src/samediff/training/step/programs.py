"""Builds the tasks that train, on a private copy of the graph.

A step is one task: gradients, then an update that commits only if all of them are finite. When
batches are accumulated or shared among ranks it is two: one adds gradients to sums, and one
applies those. Every number that may change between steps is fed, so that nothing compiles again.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from samediff.core.dtypes import FLOAT32, FLOAT64, Array, working_type
from samediff.core.errors import GradientError, quoted
from samediff.core.types import TensorType
from samediff.graph.reverse import backpropagate
from samediff.graph.task import Task
from samediff.graph.variable import SDVariable, VariableType, Weight
from samediff.ops.primitives.logic import where
from samediff.ops.primitives.shapes import ZerosLike, full_like
from samediff.training.config import TrainingConfig
from samediff.training.state import SUM, TrainingState
from samediff.training.step.batch_statistics import TrainingCopy
from samediff.training.step.embedding_gradients import WeightGradient, weight_gradient
from samediff.training.step.loss_formula import LossFormulas
from samediff.training.updaters.clipping import clipping_factors
from samediff.training.updaters.schedules import value_at
from samediff.transforms.reach import describe_unreached, reached_weights

Group: TypeAlias = dict[SDVariable, SDVariable]
Gradients: TypeAlias = dict[SDVariable, WeightGradient]

EXACT = "exact"  # the slot of a 16-bit weight's float32 value


class _Cohort(NamedTuple):
    """Weights of one group that began training together, and so share their bias corrections."""

    group: int
    first_iteration: int


class Programs:
    """The tasks for one graph, loss and form of configuration.

    Those that read a batch give the total loss, which is NaN or infinite if nothing was committed;
    then the `score_names`; then the `watched` values; and last the terms of `formulas`.
    """

    def __init__(
        self,
        config: TrainingConfig,
        state: TrainingState,
        weights: Sequence[SDVariable],
        losses: Sequence[SDVariable],
        watched: Sequence[SDVariable],
        fed_ranks: Mapping[SDVariable, int],
    ) -> None:
        for loss in losses:
            if not loss.is_differentiable:
                raise GradientError(f"the loss {loss.name!r} is {loss.type}, but must be a float.")
        copy = TrainingCopy([*losses, *watched], config, fed_ranks)
        self._config, self._graph, copies = config, copy.graph, copy.copies
        self.statistics, self.new_statistics = copy.statistics, copy.new_statistics
        self.losses = [copies[loss] for loss in losses]
        self._watched = [copies[x] for x in watched]
        trained = set(weights)
        self.gradients = self._gradients(
            x for own, x in copies.items() if own in trained and x not in self.statistics
        )
        self.formulas = LossFormulas(self.losses, config.loss_is_sum)
        stored = [x.name for x in losses[0].graph.variables if x.weight]
        groups = config.groups_of(stored, [w.name for w in self.gradients])
        self.slots = {
            w: state.slots_for(w.weight, config.updaters[groups[w.name]])
            for w in self.gradients
            if w.weight
        }
        self._cohort_of = {
            w: _Cohort(groups[w.name], slots.first_iteration) for w, slots in self.slots.items()
        }
        self._cohorts = sorted(set(self._cohort_of.values()))
        is_wide = any(x.dtype == FLOAT64 for x in (*self.losses, *self.gradients))
        self.dtype = FLOAT64 if is_wide else FLOAT32
        count = len(self.controls(config, state))
        self.control_input = self._graph.add_input(TensorType(self.dtype, (count,)))
        self.score_names = [f"loss/{loss.name}" for loss in losses if len(losses) > 1]
        self.score_names += [regularizer.score_name for regularizer in config.regularizers]

        fed = (self.control_input[i] for i in range(count))
        self._share, self._clip_norm = next(fed), next(fed)
        self._regularizers = [(each, next(fed)) for each in config.regularizers]
        # For each cohort: how hard each regulariser pulls, and then its updater's factors.
        self._factors: dict[_Cohort, tuple[list[SDVariable], list[SDVariable]]] = {}
        for cohort in self._cohorts:
            factors = config.updaters[cohort.group].factors(1, 1, state.iteration, state.epoch)
            strengths = [next(fed) for _ in config.regularizers]
            self._factors[cohort] = strengths, [next(fed) for _ in factors]

    def controls(self, config: TrainingConfig, state: TrainingState, share: float = 1) -> Array:
        """What is fed to `control_input` now. `share` scales what goes into or out of the sums."""
        iteration, epoch = state.iteration, state.epoch
        numbers = [share, value_at(config.clip_norm, iteration, epoch) if config.clip_norm else 0]
        regularizers = config.regularizers if config.regularization else ()
        for each in regularizers:
            numbers.append(value_at(each.coefficient, iteration, epoch))
        for group, first in self._cohorts:
            updater = config.updaters[group]
            rate = value_at(updater.learning_rate, iteration, epoch)
            for each in regularizers:
                numbers.append(value_at(each.coefficient, iteration, epoch) * each.scale(rate))
            numbers += updater.factors(rate, max(iteration - first, 0) + 1, iteration, epoch)
        return np.array(numbers, self.dtype)

    def whole_step(self) -> Task:
        return self._batch_task(self._updates(self.gradients))

    def accumulation(self) -> Task:
        sums = [(self._slot(w, SUM), g.whole) for w, g in self.gradients.items()]
        share = self._share if self.formulas.divisor is None else self.formulas.divisor.reshape(())
        groups = [{s: s + g * share.cast_to(g.dtype)} for s, g in sums]
        # Packed forms are kept of any weight that a task leaves out, and these would not last.
        return self._batch_task([*groups, *({w: w} for w in self.gradients)])

    def application(self) -> Task:
        sums = {w: self._slot(w, SUM) for w in self.gradients}
        means = {w: WeightGradient(s * self._share.cast_to(s.dtype)) for w, s in sums.items()}
        groups = self._updates(means)
        for group, total in zip(groups, sums.values()):
            group[total] = ZerosLike()(total)
        return Task((), tuple(groups), training=True)

    def gradients_alone(self) -> Task:
        values = tuple(g.values for g in self.gradients.values())
        return Task(values, training=True, recompute=self._config.recompute)

    def preview(self, task: Task) -> Task:
        """Gives what `task` would subtract from each weight, and changes nothing."""
        changes = tuple(w - task.new_values[w] for w in self.gradients)
        return Task(changes, training=True, recompute=task.recompute)

    def _gradients(self, variables: Iterable[SDVariable]) -> Gradients:
        weights = list(variables)
        # A composite gives zeros for what it stops, and on those a weight would still decay.
        reached = reached_weights(self.losses, weights)
        found = backpropagate([(loss, full_like(loss, 1)) for loss in self.losses], reached)
        gradients = {w: weight_gradient(w, g) for w, g in zip(reached, found) if g is not None}
        if weights and not gradients:
            raise GradientError(
                f"no trainable weight has a gradient for {quoted(x.name for x in self.losses)}: "
                f"none reaches {describe_unreached(self.losses, weights)}. Take the loss from a "
                "value before that, or train other weights."
            )
        if not gradients:
            raise GradientError(
                f"no trainable weight has a gradient for {quoted(x.name for x in self.losses)}. "
                "Call make_trainable() on a loaded model, or add weights with var()."
            )
        return {w: g._replace(values=_widened(g.values)) for w, g in gradients.items()}

    def _batch_task(self, groups: list[Group]) -> Task:
        parts = [loss.cast_to(self.dtype).sum() for loss in self.losses]
        loss = self._total(parts)
        # Zero times a finite number is zero; times anything else it is NaN, which spreads.
        checked = [
            loss,
            *(g.values for g in self.gradients.values()),
            *self.new_statistics.values(),
        ]
        fault = self._total((x * 0).sum() for x in checked)
        scores = parts if len(parts) > 1 else []
        for regularizer, coefficient in self._regularizers:
            weights = [w for w in self.gradients if w.ndim >= regularizer.least_rank]
            penalties = (regularizer.penalty(_widened(w)) for w in weights)
            scores.append(coefficient * self._total(penalties))
        groups += [{stored: new} for stored, new in self.new_statistics.items()]
        outputs = (where(fault.eq(0), loss, fault), *scores, *self._watched, self.formulas.terms)
        recompute = self._config.recompute
        return Task(outputs, tuple(groups), fault.eq(0), training=True, recompute=recompute)

    def _updates(self, gradients: Gradients) -> list[Group]:
        whole = {w: g.whole for w, g in gradients.items()}
        if self._config.clip_norm is not None:
            for factor in clipping_factors([g.values for g in gradients.values()], self._clip_norm):
                whole = {w: g * factor.cast_to(g.dtype) for w, g in whole.items()}
        return [self._update(w, g) for w, g in whole.items()]

    def _update(self, stored: SDVariable, g: SDVariable) -> Group:
        cohort = self._cohort_of[stored]
        updater, w = self._config.updaters[cohort.group], _widened(stored)
        strengths, factors = ([x.cast_to(g.dtype) for x in xs] for xs in self._factors[cohort])
        before = {k: self._slot(stored, k, fill) for k, fill in updater.initial_state().items()}
        if w is not stored:
            # Small updates would vanish in 16 bits. A value assigned since then takes over.
            exact = before[EXACT] = self._slot(stored, EXACT)
            w = where(exact.cast_to(stored.dtype).eq(stored), exact, w)
        pulls = [
            (each.joins_gradient, each.pull(w) * strength)
            for each, strength in zip(self._config.regularizers, strengths)
            if w.ndim >= each.least_rank
        ]
        # To maximise, PyTorch negates the gradient and ND4J the update, regularisation and all.
        ascends = not self._config.minimize
        g = -g if ascends and not updater.nd4j else g
        g = sum((pull for is_early, pull in pulls if is_early), g)
        after = dict(before)
        update = updater.update(w, g, after, *factors)
        update = sum((pull for is_early, pull in pulls if not is_early), update)
        after[EXACT] = w + update if ascends and updater.nd4j else w - update
        return {stored: after[EXACT].cast_to(stored.dtype)} | {
            slot: after[key] for key, slot in before.items()
        }

    def _slot(self, w: SDVariable, key: str, fill: float = 0) -> SDVariable:
        slots = self.slots[w]
        if key not in slots.arrays:
            shape = w.tensor_type.static_shape or ()
            slots.arrays[key] = Weight(np.full(shape, fill, working_type(w.dtype)))
        return self._graph.add_stored(slots.arrays[key], VariableType.VARIABLE, None)

    def _total(self, scalars: Iterable[SDVariable]) -> SDVariable:
        terms = [x.cast_to(self.dtype) for x in scalars] or [self._graph.literal(0, self.dtype)]
        return functools.reduce(operator.add, terms)


def regularization_score(
    config: TrainingConfig, state: TrainingState, weights: Sequence[SDVariable]
) -> float:
    return sum(
        value_at(each.coefficient, state.iteration, state.epoch)
        * float(each.penalty(w.value.astype(np.float64)))
        for each in config.regularizers
        for w in weights
        if w.ndim >= each.least_rank
    )


def _widened(x: SDVariable) -> SDVariable:
    return x.cast_to(working_type(x.dtype))
