"""The contract that every op keeps."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Self, TypeAlias, overload

import numpy as np

from samediff.core.checks import shape_text
from samediff.core.dtypes import (
    BOOL,
    INT64,
    STRING,
    Array,
    DataType,
    as_dtype,
    dtype_name,
    is_float,
    is_integer,
)
from samediff.core.errors import (
    ArgumentError,
    DataTypeError,
    GradientError,
    NotKnownYetError,
    ShapeError,
    UnknownNameError,
    UnsupportedError,
)
from samediff.core.sizes import Shape
from samediff.core.types import TensorType, ValueType
from samediff.graph import arguments, calling, registry
from samediff.graph.variable import Node, SDVariable

if TYPE_CHECKING:
    from samediff.graph.calling import Operand

Gradients: TypeAlias = Sequence[SDVariable | None]


@dataclass(frozen=True)
class DynamicCustomOp:
    """An op: an immutable value, whose dataclass fields are its properties.

    Calling it on arrays computes a result; calling it on variables adds a node to their graph.

    A *primitive* subclass gives `reference` and `do_diff`, and says what its outputs are through
    `calculate_output_data_types` and either `calculate_output_shape` or `output_shapes`. Most ops
    are better written as a `CompositeOp`, which needs none of these.
    """

    op_name: ClassVar[str]

    # The inputs that share a data type, to which a Python scalar or an array among them is cast.
    # None means all of them.
    same_type_inputs: ClassVar[tuple[int, ...] | None] = None
    # The inputs whose elements are sizes, on which the shape of an output depends.
    size_inputs: ClassVar[tuple[int, ...]] = ()
    # False if the same inputs may give another result on another run.
    is_pure: ClassVar[bool] = True

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "op_name" in vars(cls):
            registry.register(cls)

    def __post_init__(self) -> None:
        kind: type = type(self)
        for field in arguments.properties_of(kind):
            value = getattr(self, field.name)
            try:
                object.__setattr__(self, field.name, field.codec.check(value))
            except (TypeError, ValueError) as error:
                reason = f"{field.name} cannot be {value!r}: {str(error).rstrip('.')}."
                raise ArgumentError(reason, self.op_name) from None
        self.validate()

    def validate(self) -> None:
        """Refuse properties that make no sense, whatever the inputs."""

    # Properties

    @classmethod
    def from_arguments(cls, *lists: Sequence[Any]) -> DynamicCustomOp:
        """The op that `i_args`, `t_args`, `b_args` and `d_args` describe."""
        properties: dict[str, Any] = {}
        for list_name, values in zip(arguments.LIST_NAMES, lists):
            properties |= arguments.read_list(cls, list_name, values)
        return cls(**properties)

    @property
    def i_args(self) -> tuple[int, ...]:
        return arguments.write_list(self, "i_args")

    @property
    def t_args(self) -> tuple[float, ...]:
        return arguments.write_list(self, "t_args")

    @property
    def b_args(self) -> tuple[bool, ...]:
        return arguments.write_list(self, "b_args")

    @property
    def d_args(self) -> tuple[DataType, ...]:
        return arguments.write_list(self, "d_args")

    def properties_for_function(self) -> dict[str, Any]:
        """The properties by name, in the order in which the class declares them."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def replace(self, **properties: Any) -> Self:
        """The same op with some properties changed."""
        known = self.properties_for_function()
        for name in properties.keys() - known.keys():
            raise UnknownNameError.among(f"property of {self.op_name}", name, known)
        return dataclasses.replace(self, **properties)

    # Use

    @overload
    def __call__(self, *inputs: Array, out: Array | None = None) -> Any: ...
    @overload
    def __call__(self, *inputs: Operand, name: str | None = None) -> SDVariable: ...
    def __call__(self, *inputs: Any, name: str | None = None, out: Any = None) -> Any:
        """Apply the op to variables or to arrays. Several outputs come back as a tuple."""
        outputs = calling.call(self, inputs, name=name, out=out)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def outputs(self, *inputs: Operand, name: str | None = None) -> list[SDVariable]:
        """Add a node, and return its outputs as a list however many they are."""
        return calling.call(self, inputs, name=name)

    # Inference

    def infer(self, *inputs: Any, **_: Any) -> Sequence[ValueType]:
        """The types of the outputs, from those of the inputs."""
        for position, kind in enumerate(inputs):
            if not isinstance(kind, TensorType):
                raise DataTypeError(f"input {position} must be a tensor, not {kind}.")
        dtypes = self.calculate_output_data_types(*(kind.dtype for kind in inputs))
        try:
            shapes = self.output_shapes(*inputs)
        except NotKnownYetError:
            return [TensorType(as_dtype(dtype), None) for dtype in dtypes]
        return [TensorType(as_dtype(d), tuple(shape)) for d, shape in zip(dtypes, shapes)]

    def calculate_output_data_types(self, *inputs: Any, **_: Any) -> list[DataType]:
        """The data types of the outputs. By default there is one, like the first input."""
        return [as_dtype(inputs[0])]

    def calculate_output_shape(self, *inputs: Any, **_: Any) -> list[Shape]:
        """The shapes of the outputs. By default there is one, like the first input."""
        if type(self).output_shapes is DynamicCustomOp.output_shapes:
            return [tuple(inputs[0])]
        return self.output_shapes(*(TensorType(INT64, tuple(shape)) for shape in inputs))

    def output_shapes(self, *inputs: Any, **_: Any) -> list[Shape]:
        """`calculate_output_shape` for an op that reads sizes from an input: it gets the types."""
        return self.calculate_output_shape(*(kind.dims for kind in inputs))

    def known_elements(self, *inputs: Any, **_: Any) -> Array | None:
        """An object array of what is known of a small integer result whose inputs are symbolic."""
        return None

    def check_input_count(self, count: int) -> None:
        kind: type = type(self)
        least, most = input_counts(kind)
        if not least <= count <= most:
            wanted = f"at least {least}" if most == np.inf else f"{least} to {most}"
            raise ArgumentError(
                f"it takes {least if least == most else wanted} inputs, not {count}."
            )

    # Meaning

    def reference(self, *inputs: Any, **_: Any) -> Sequence[Any]:
        """The outputs, computed with NumPy from inputs that passed inference."""
        raise UnsupportedError("it has neither a `reference` nor a `decompose` method. Add one.")

    def do_diff(self, node: Node, *grads: Any, **_: Any) -> Gradients:
        """One gradient per input (None for zero), given one per output.

        Trailing inputs that have none, such as shapes and indices, may be left out.
        """
        raise GradientError("it has no gradient. Give it a `do_diff` method, or use stop_gradient.")

    def pull_back(self, node: Node, grads: Gradients, wanted: Sequence[bool]) -> Gradients:
        """`do_diff` as the reverse sweep calls it: None is zero, and only `wanted` ones count."""
        zeros_like = registry.op_named("zeros_like")
        filled = (zeros_like(y) if grad is None else grad for y, grad in zip(node.outputs, grads))
        return self.do_diff(node, *filled)

    # Checks that ops share

    def refuse(self, reason: str) -> NoReturn:
        raise ArgumentError(reason, self.op_name)

    def require_at_least(self, least: float, *names: str) -> None:
        """For `validate`: these properties, or each of their items, are `least` or more."""
        for name in names:
            value = getattr(self, name)
            if any(item < least for item in (value if isinstance(value, tuple) else [value])):
                self.refuse(f"{name} must be at least {least}, not {value}.")

    def require_axis(self, axis: int, shape: Sequence[object]) -> int:
        """`axis` counted from the front."""
        if not -len(shape) <= axis < len(shape):
            advice = f"Use {-len(shape)} to {len(shape) - 1}." if shape else "A scalar has no axes."
            raise ShapeError(f"shape {shape_text(shape)} has no axis {axis}. {advice}")
        return axis % len(shape)

    def require_axes(self, axes: Sequence[int] | None, shape: Sequence[object]) -> tuple[int, ...]:
        """Distinct `axes` counted from the front. None stands for all."""
        if axes is None:
            return tuple(range(len(shape)))
        result = tuple(self.require_axis(axis, shape) for axis in axes)
        if len(set(result)) < len(result):
            raise ShapeError(f"axes {list(axes)} name one axis twice.")
        return result

    def require_rank(self, shape: Sequence[object], layout: str) -> None:
        """`shape` has one axis for each name in `layout`, such as "N, C, H, W"."""
        if len(shape) != (rank := layout.count(",") + 1):
            raise ShapeError(f"it needs rank {rank}, [{layout}], but found {shape_text(shape)}.")

    def require_same_type(self, *dtypes: DataType) -> DataType:
        if any(dtype != dtypes[0] for dtype in dtypes):
            names = " and ".join(dict.fromkeys(dtype_name(as_dtype(dtype)) for dtype in dtypes))
            raise DataTypeError(f"the inputs mix {names}. Convert to one type with cast_to.")
        return as_dtype(dtypes[0])

    def require_float(self, *dtypes: DataType) -> DataType:
        return self._require_kind(dtypes, is_float, "floats")

    def require_integer(self, *dtypes: DataType) -> DataType:
        return self._require_kind(dtypes, is_integer, "integers")

    def require_bool(self, *dtypes: DataType) -> DataType:
        return self._require_kind(dtypes, lambda dtype: dtype == BOOL, "booleans")

    def require_numeric(self, *dtypes: DataType) -> DataType:
        return self._require_kind(dtypes, lambda dtype: dtype not in (BOOL, STRING), "numbers")

    def _require_kind(
        self, dtypes: Sequence[DataType], accepts: Callable[[DataType], bool], kind: str
    ) -> DataType:
        dtype = self.require_same_type(*dtypes)
        if not accepts(dtype):
            raise DataTypeError(f"it needs {kind}, not {dtype_name(dtype)}. Convert with cast_to.")
        return dtype


@functools.cache
def input_counts(op_class: type[DynamicCustomOp]) -> tuple[int, float]:
    """The least and the most inputs, read off the method that gives the op its meaning."""
    method = getattr(op_class, "decompose", op_class.reference)
    parameters = list(inspect.signature(method).parameters.values())[1:]
    named = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    variadic = any(p.kind is p.VAR_POSITIONAL for p in parameters)
    return sum(p.default is p.empty for p in named), np.inf if variadic else len(named)
