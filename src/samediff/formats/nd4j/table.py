"""Which function translates each of ND4J's ops, and what such a function is given."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

from samediff.core.dtypes import INT64, DataType, as_array
from samediff.core.errors import FileError, UnsupportedError
from samediff.formats.dynamic_dimensions.building import Adapt
from samediff.formats.importers import Importer, translating
from samediff.formats.nd4j.schema import FlatNode, OpType
from samediff.graph.contract.arguments import LIST_NAMES, ListName
from samediff.graph.contract.identity import name_hash
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.contract.op_values import is_built_in
from samediff.graph.contract.registry import REGISTRY
from samediff.graph.graph import Graph
from samediff.graph.variable import SDVariable

# Takes a `OpContext` and then the node's inputs, and gives its output or a sequence of them.
Translation: TypeAlias = Callable[..., Any]
F = TypeVar("F", bound=Translation)

# Reading a function's annotations is slow, and a user's op gets a new function each time.
_importer_of = functools.lru_cache(1024)(Importer)

CUSTOM: dict[str, Translation] = {}
LEGACY: dict[tuple[OpType, int], Translation] = {}

_REQUIRED: Any = object()
_ALL_AXES = 2**31 - 1


@dataclass
class OpContext:
    """A node being translated. It notes which arguments are read, so that none is overlooked."""

    node: FlatNode
    graph: Graph
    # What the file says of the first output.
    dtype: DataType
    # Lets a reshape follow the dimensions that `shapes=` changes.
    adapt: Adapt = lambda name, op, inputs: op
    _read: set[tuple[ListName, int]] = field(default_factory=set)

    def i(self, slot: int, default: Any = _REQUIRED) -> Any:
        return self._argument("i_args", slot, default)

    def t(self, slot: int, default: Any = _REQUIRED) -> Any:
        return self._argument("t_args", slot, default)

    def b(self, slot: int, default: Any = _REQUIRED) -> Any:
        return self._argument("b_args", slot, default)

    def choice(self, slot: int, choices: Sequence[Any], default: Any = _REQUIRED) -> Any:
        """What an integer argument stands for."""
        if not 0 <= (number := self.i(slot, default)) < len(choices):
            raise UnsupportedError(f"i_args[{slot}] is {number}, and so none of {list(choices)}.")
        return choices[number]

    def ints(self, start: int = 0, stop: int | None = None) -> tuple[int, ...]:
        """The integer arguments from `start`, to `stop` or else to the last."""
        return tuple(map(self.i, range(start, len(self.node.i_args) if stop is None else stop)))

    def all_of(self, *list_names: ListName) -> list[Sequence[Any]]:
        """Whole argument lists. Calling this for its effect says that they only repeat inputs."""
        lists = [getattr(self.node, name) for name in list_names]
        self._read.update((n, k) for n, found in zip(list_names, lists) for k in range(len(found)))
        return lists

    def given(self, vector: SDVariable | None, start: int = 0) -> tuple[int, ...]:
        """Integers that come as a constant input or else, from `start` on, as arguments."""
        arguments = self.ints(start)
        if vector is None:
            return arguments
        if (constant := vector.tensor_type.constant) is None:
            raise UnsupportedError(f"its input {vector.name!r} must be a small constant.")
        return tuple(map(int, as_array(constant, INT64).flat))

    def axis(self, scalar: SDVariable | None, slot: int = 0, default: int = 0) -> int:
        return next(iter(self.given(scalar, slot)), default)

    def axes(self, vector: SDVariable | None, start: int = 0) -> tuple[int, ...] | None:
        """The axes to reduce, or None for all."""
        axes = self.given(vector, start)
        if vector is None and not axes:
            axes = tuple(self.node.dimensions)
        if self.node.properties.get("isEmptyReduce"):
            return ()
        return None if axes in ((), (_ALL_AXES,)) else axes

    def run(self, translation: Translation, inputs: Sequence[Any]) -> list[Any]:
        importer = _importer_of(translation)
        try:
            _, *arguments = importer.signature.bind(self, *inputs).arguments.items()
        except TypeError:
            raise UnsupportedError(f"its form with {len(inputs)} inputs is not known.") from None
        importer.require_kinds(dict(arguments))
        with translating():
            result = translation(self, *inputs)
        for name in ("i_args", "t_args", "b_args"):
            values = getattr(self.node, name)
            if any(value and (name, slot) not in self._read for slot, value in enumerate(values)):
                raise UnsupportedError(
                    f"not all of its {name} {values} are understood, and ignoring one could give "
                    "wrong results."
                )
        return list(result) if isinstance(result, list | tuple) else [result]

    def _argument(self, list_name: ListName, slot: int, default: Any) -> Any:
        values = getattr(self.node, list_name)
        if slot >= len(values) and default is _REQUIRED:
            raise FileError(f"it needs at least {slot + 1} {list_name}, but has {values}.")
        self._read.add((list_name, slot))
        return values[slot] if slot < len(values) else default


def translates(*names: str) -> Callable[[F], F]:
    """Register a function for the custom ops of these names."""

    def register(function: F) -> F:
        CUSTOM.update(dict.fromkeys(names, function))
        return function

    return register


def plain(op: DynamicCustomOp) -> Translation:
    """The translation of an op that has no arguments."""
    return lambda context, *inputs: op.outputs(*inputs)


def alike(op_class: type[DynamicCustomOp]) -> Translation:
    """The translation of an op whose arguments and inputs are in ND4J's order here too."""
    return lambda context, *inputs: op_class.from_arguments(*context.all_of(*LIST_NAMES)).outputs(
        *inputs
    )


def translation_of(node: FlatNode) -> Translation | None:
    """A custom op's name may be an alias, so its hash is tried next. A user's op comes last."""
    if node.op_type is not OpType.CUSTOM:
        return LEGACY.get((node.op_type, node.op_number))
    if found := CUSTOM.get(node.op_name) or _by_hash().get(node.op_number):
        return found
    own = REGISTRY.get(node.op_name)
    return None if own is None or is_built_in(own) else alike(own)


@functools.cache
def _by_hash() -> dict[int, Translation]:
    return {name_hash(name): translation for name, translation in CUSTOM.items()}
