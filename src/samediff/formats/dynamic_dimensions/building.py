"""Builds a model for other shapes than its file declares, or refuses where that could go wrong."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias, TypeVar

from samediff.core.errors import ShapeError, UnsupportedError
from samediff.core.sizes import Symbol
from samediff.core.types import TensorType
from samediff.formats.dynamic_dimensions.batches import require_examples_apart
from samediff.formats.dynamic_dimensions.bodies import SizesInBodies
from samediff.formats.dynamic_dimensions.change import ShapeChange, Types
from samediff.formats.dynamic_dimensions.constants import require_no_derived_constants
from samediff.formats.dynamic_dimensions.reshapes import SizeFollower
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.graph import Graph
from samediff.graph.variable import SDVariable

T = TypeVar("T")

# Gives the op to apply in place of the file's: from its first output's name, itself and its inputs.
Adapt: TypeAlias = Callable[[str, DynamicCustomOp, Sequence[SDVariable]], DynamicCustomOp]
# Fills an empty graph with the model, outputs included, for inputs of these types.
Build: TypeAlias = Callable[[Graph, Types, Adapt], T]


def build_with_shapes(
    graph: Graph, build: Build[T], declared: Types, wanted: Types, is_trusted: bool
) -> T:
    """Build `graph` for the `wanted` inputs. A change that `is_trusted` is not checked."""
    change, ops = ShapeChange(declared, wanted), {}
    with _explaining(is_trusted):
        if not is_trusted:
            _require_ranks_kept(declared, wanted)
        if change.old_sizes and (original := _original(build, declared, wanted)) is not None:
            ops = _adapted_ops(build, original, change, is_trusted)
    return build(graph, wanted, _replacing(ops))


def _require_ranks_kept(declared: Types, wanted: Types) -> None:
    for name, new in wanted.items():
        if isinstance(old := declared[name], TensorType) and isinstance(new, TensorType):
            is_fixed = any(isinstance(size, int) for size in old.shape or ())
            if is_fixed and (new.shape is None or new.rank != old.rank):
                raise ShapeError(f"it is {old}, so it needs {old.rank} sizes.", f"input {name!r}")


def _original(build: Build[object], declared: Types, wanted: Types) -> Graph | None:
    """The model as the file has it. None if it does not fit the sizes that it declares itself."""
    ranked = {
        name: wanted[name] if isinstance(kind, TensorType) and kind.shape is None else kind
        for name, kind in declared.items()
    }
    try:
        return _built(build, ranked, _replacing({}))
    except ShapeError:
        return None
    except UnsupportedError:  # it needs a size that only `wanted` fixes
        return Graph.scratch()


def _adapted_ops(
    build: Build[object], original: Graph, change: ShapeChange, is_trusted: bool
) -> dict[str, DynamicCustomOp]:
    """The ops that let the model follow `change`, or an error at the node that cannot."""
    follower = SizeFollower(original, change.old_sizes.keys())
    model = _built(build, change.symbolic, follower.adapted)
    if is_trusted:
        return follower.ops
    SizesInBodies(change.old_sizes).require_none(model)
    _try_other_sizes(build, change, _replacing(follower.ops))
    compared: set[Symbol] = set()
    for axes in change.batches(with_units=bool(follower.guesses)):
        compared |= require_examples_apart(model, change, axes, follower.guesses)
    require_no_derived_constants(model, change, compared)
    return follower.ops


def _try_other_sizes(build: Build[object], change: ShapeChange, adapt: Adapt) -> None:
    """A symbol passes for any size, so only another number shows what still insists on one."""
    try:
        _built(build, change.grown(), adapt)
    except ShapeError as error:
        try:  # a size may have been at its limit, as a length is by a table of positions
            _built(build, change.shrunk(), adapt)
        except ShapeError:
            raise error from None


def _built(build: Build[object], inputs: Types, adapt: Adapt) -> Graph:
    build(graph := Graph.scratch(), inputs, adapt)
    return graph


def _replacing(ops: dict[str, DynamicCustomOp]) -> Adapt:
    return lambda name, op, _: ops.get(name, op)


@contextmanager
def _explaining(is_trusted: bool) -> Iterator[None]:
    try:
        yield
    except ShapeError as error:
        vouching = (
            " If you know that the new shapes give the results that you want, pass "
            "trust_shapes=True, or --trust-shapes on the command line."
        )
        raise ShapeError(
            f"this ties the model to the sizes in the file: {error.reason} Leave those sizes as "
            f"they are, or export the model with dynamic axes.{'' if is_trusted else vouching}",
            error.where,
        ) from None
