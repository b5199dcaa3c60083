"""The one way into composites, branches and loops, for every analysis that looks inside ops."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from samediff.core.errors import SameDiffError
from samediff.core.types import ValueType
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.contract.op_values import is_built_in
from samediff.graph.inference import infer_types
from samediff.graph.subgraph import Subgraph, SubgraphStep
from samediff.ops.control.conditional import If
from samediff.ops.control.loop import While

T = TypeVar("T")


class TypedStep(NamedTuple):
    """A step of a body, with the types that it takes and gives there."""

    step: SubgraphStep
    inputs: tuple[ValueType, ...]
    outputs: Sequence[ValueType]

    @property
    def op(self) -> DynamicCustomOp:
        return self.step.op


class Body(NamedTuple):
    """A subgraph inside an op, and the types of its inputs: the op's own, after any condition."""

    subgraph: Subgraph
    inputs: tuple[ValueType, ...]

    def propagate(
        self, facts: Sequence[T], rule: Callable[[TypedStep, list[T]], Sequence[T]]
    ) -> list[T]:
        """From a fact about each input to one about each output, by `rule` for each step."""

        def apply(
            step: SubgraphStep, known: list[tuple[ValueType, T]]
        ) -> list[tuple[ValueType, T]]:
            kinds = tuple(kind for kind, _ in known)
            typed = TypedStep(step, kinds, infer_types(step.op, kinds))
            return list(zip(typed.outputs, rule(typed, [fact for _, fact in known])))

        return [fact for _, fact in self.subgraph.replay([*zip(self.inputs, facts)], apply)]

    def steps(self) -> list[TypedStep]:
        found = []

        def note(step: TypedStep, _: object) -> Sequence[ValueType]:
            found.append(step)
            return step.outputs

        self.propagate(self.inputs, note)
        return found


def is_container(value: object) -> bool:
    """Whether an op holds steps that a user or a file wrote, whose casts and literals count."""
    if isinstance(value, CompositeOp) and not is_built_in(type(value)):
        return True
    if isinstance(value, DynamicCustomOp):
        value = tuple(value.properties_for_function().values())
    return any(map(is_container, value)) if type(value) is tuple else isinstance(value, Subgraph)


def bodies_of(op: DynamicCustomOp, kinds: Sequence[ValueType]) -> list[Body]:
    """A composite's definition, the two branches of an `If`, or a loop's body; else nothing.

    Here or in a body's steps, a `SameDiffError` means that ranks are missing, or that a branch does
    not fit these sizes.
    """
    match op:
        case CompositeOp():
            return [Body(op.definition(kinds), tuple(kinds))]
        case If():
            return [Body(op.branch(taken), tuple(kinds[1:])) for taken in (True, False)]
        case While():
            return [Body(op.body, (*infer_types(op, kinds), *kinds[1 + op.state_count :]))]
    return []


def steps_within(op: DynamicCustomOp, kinds: Sequence[ValueType]) -> Iterator[TypedStep]:
    """Each step inside an op, followed by those inside it, as far as they can be known."""
    bodies: list[Body] = []
    with contextlib.suppress(SameDiffError):
        bodies = bodies_of(op, kinds)
    for body in bodies:
        with contextlib.suppress(SameDiffError):
            for step in body.steps():
                yield step
                yield from steps_within(step.op, step.inputs)
