"""The table of each TensorFlow op's importer. `formats.importers` describes the functions in it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from samediff.core.dtypes import DataType, as_dtype
from samediff.formats.importers import Importer, translating
from samediff.graph.variable import SDVariable
from samediff.ops.control.tensor_arrays import TensorArray

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class TensorFlowImporter(Importer):
    """A function, and the op's outputs, each written `name[:type][*count]`.

    Functions in a file refer to an output by its name. The type is that of the input or attribute
    so named, or else a data type's name; by default it is the first input's. A count makes it a
    list, as long as that attribute or that variadic input says.
    """

    outputs: tuple[str, ...]

    @cached_property
    def attribute_names(self) -> set[str]:
        return {p.name for p in self.signature.parameters.values() if p.kind is p.KEYWORD_ONLY}

    @cached_property
    def output_names(self) -> list[str]:
        return [output.partition("*")[0].partition(":")[0] for output in self.outputs]

    def output_types(self, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> list[DataType]:
        bound = self.bound(inputs, attributes)
        bound.apply_defaults()
        dtypes = []
        for output in self.outputs:
            single, _, counted = output.partition("*")
            kind, count = single.partition(":")[2], bound.arguments.get(counted, 1)
            source = bound.arguments.get(kind, kind) if kind else inputs[0]
            dtype = as_dtype(getattr(source, "dtype", source))
            dtypes += [dtype] * (len(count) if isinstance(count, tuple) else count)
        return dtypes

    def apply(self, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> list[Any]:
        self.require_kinds(self.bound(inputs, attributes).arguments)
        with translating():
            result = self.function(*inputs, **attributes)
        results = [result] if isinstance(result, SDVariable | TensorArray) else list(result)
        # One function may serve versions of an op that differ in their last outputs.
        return results[: len(self.outputs)] if len(self.outputs) > 1 else results


IMPORTERS: dict[str, TensorFlowImporter] = {}


def translation(*op_types: str, outputs: str = "output") -> Callable[[F], F]:
    """A decorator that enters a function in the table."""

    def enter(function: F) -> F:
        IMPORTERS.update(
            dict.fromkeys(op_types, TensorFlowImporter(function, tuple(outputs.split())))
        )
        return function

    return enter


def enter_unary(functions: Mapping[str, Callable[[SDVariable], SDVariable]]) -> None:
    """Enter, by their types, ops that take one tensor and have no attributes."""

    def importer(function: Callable[..., SDVariable]) -> Callable[..., SDVariable]:
        def unary(x: SDVariable) -> SDVariable:
            return function(x)

        return unary

    for op_type, function in functions.items():
        translation(op_type)(importer(function))


def enter_binary(functions: Mapping[str, Callable[[SDVariable, SDVariable], SDVariable]]) -> None:
    """As `enter_unary`, for two tensors."""

    def importer(function: Callable[..., SDVariable]) -> Callable[..., SDVariable]:
        def binary(x: SDVariable, y: SDVariable) -> SDVariable:
            return function(x, y)

        return binary

    for op_type, function in functions.items():
        translation(op_type)(importer(function))
