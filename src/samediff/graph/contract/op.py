"""The contract that every op keeps."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeAlias, overload

import numpy as np

from samediff.core.dtypes import (
    BOOL,
    FLOAT32,
    INT64,
    Array,
    DataType,
    as_dtype,
)
from samediff.core.errors import (
    ArgumentError,
    DataTypeError,
    GradientError,
    NotKnownYetError,
    SameDiffError,
    UnknownNameError,
    UnsupportedError,
    quoted,
)
from samediff.core.frozen import are_equal
from samediff.core.sizes import Shape, Size, SizeExpr, fresh_size
from samediff.core.types import TensorType, ValueType
from samediff.graph.contract import arguments, calling, records, registry
from samediff.graph.contract.foreign import Attributes, FormatMapping, mapped_properties
from samediff.graph.contract.identity import Descriptor, OpType, name_hash, signed
from samediff.graph.contract.op_values import Immutable, op_dataclass
from samediff.graph.contract.requirements import Requirements
from samediff.graph.declarations import symbolic_shapes
from samediff.graph.plumbing import HidesPlumbing
from samediff.graph.variable import Node, SDVariable

if TYPE_CHECKING:
    from samediff.graph.contract.calling import Operand

Gradients: TypeAlias = Sequence[SDVariable | None]


@op_dataclass
class DynamicCustomOp(Immutable, Requirements, HidesPlumbing):
    """An op: an immutable value, whose dataclass fields are its properties.

    Calling it on arrays computes a result; calling it on variables adds a node to their graph.

    A *primitive* subclass gives `reference` and `do_diff`, and says what its outputs are through
    `calculate_output_data_types` and either `calculate_output_shape` or `output_shapes`. Most ops
    are better written as a `CompositeOp`, which needs none of these.
    """

    op_name: ClassVar[str]

    # The foreign op types that import as this op. A class gives either the singular or the plural.
    onnx_name: ClassVar[str | None] = None
    onnx_names: ClassVar[tuple[str, ...]] = ()
    tensorflow_name: ClassVar[str | None] = None
    tensorflow_names: ClassVar[tuple[str, ...]] = ()
    mappings_for_function: ClassVar[tuple[FormatMapping, ...]] = ()

    # ND4J's number for a legacy op; None for a custom one.
    legacy_number: ClassVar[int | None] = None
    # How many integer and float arguments ND4J asks for, if more than the fields without defaults.
    least_arguments: ClassVar[tuple[int, int]] = (0, 0)
    # Whether `out=` may be the first input even though the op is not elementwise.
    runs_in_place: ClassVar[bool] = False
    # Whether calling the op in a graph makes its first output one of the graph's loss variables.
    is_loss: ClassVar[bool] = False

    # The inputs that share a data type, to which a Python scalar or an array among them is cast.
    # None means all of them.
    same_type_inputs: ClassVar[tuple[int, ...] | None] = None
    # The inputs whose elements are sizes, on which the shape of an output depends.
    size_inputs: ClassVar[tuple[int, ...]] = ()
    # The inputs that are never weights, however the op computes with them: tables, statistics.
    setting_inputs: ClassVar[tuple[int, ...]] = ()
    # False if the same inputs may give another result on another run.
    is_pure: ClassVar[bool] = True
    # True if the op means something else once its 16-bit inputs have been widened to float32.
    needs_declared_types: ClassVar[bool] = False

    _plumbing = (
        *("check_input_count", "definition", "expand", "for_one_use", "from_arguments", "infer"),
        *("infer_unexpanded", "infers_from_types", "known_elements", "least_arguments"),
        *("legacy_number", "likely_definition", "needs_declared_types", "output_shapes"),
        *("pull_back", "size_inputs"),
    )

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if getattr(cls, "__eq__") is are_equal:  # noqa: B009
            setattr(cls, "__eq__", are_equal)  # noqa: B010  (which `dataclass` then leaves alone)
        if (method := vars(cls).get("calculate_output_data_types")) is not None:
            setattr(cls, "calculate_output_data_types", _counting_inputs(method))  # noqa: B010
        if (method := vars(cls).get("calculate_output_shape")) is not None:
            setattr(cls, "calculate_output_shape", _taking_dynamic_dims(method))  # noqa: B010
        if "op_name" not in vars(cls):
            return
        for singular in ("onnx_name", "tensorflow_name"):  # an override is not inherited
            one, many = vars(cls).get(singular), vars(cls).get(singular + "s", ())
            names = tuple(dict.fromkeys([one, *many] if one else many))
            setattr(cls, singular, names[0] if names else None)
            setattr(cls, singular + "s", names)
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

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def validate(self) -> None:
        """Refuse properties that make no sense, whatever the inputs."""

    # Identity

    @property
    def op_type(self) -> OpType:
        return OpType.CUSTOM if self.legacy_number is None else OpType.TRANSFORM

    @property
    def op_hash(self) -> int | None:
        """ND4J's hash of the name. A legacy op has none."""
        return name_hash(self.op_name) if self.legacy_number is None else None

    @property
    def op_num(self) -> int:
        """A legacy op's number, or the low half of a custom op's hash."""
        number = self.legacy_number
        return signed(name_hash(self.op_name), 32) if number is None else number

    @property
    def descriptor(self) -> Descriptor:
        kind: type = type(self)
        i_args, t_args = self._least_arguments()
        in_place = self.runs_in_place or not self.is_exec_special
        inputs = input_counts(kind)[0]
        return Descriptor(self.op_hash, inputs, self._least_outputs(), i_args, t_args, in_place)

    @property
    def is_exec_special(self) -> bool:
        """False if the op is elementwise."""
        return True

    def to_custom_op(self) -> DynamicCustomOp:
        """The custom op that does the same. A legacy op names its successor here."""
        return self

    @classmethod
    def _least_arguments(cls) -> tuple[int, int]:
        i_args, t_args = cls.least_arguments
        kind: type = cls
        return (
            max(i_args, arguments.least_length(kind, "i_args")),
            max(t_args, arguments.least_length(kind, "t_args")),
        )

    def _least_outputs(self) -> int:
        kind: type = type(self)
        for dtype in (FLOAT32, INT64, BOOL):
            with contextlib.suppress(SameDiffError):
                return len(self.infer(*self._typical(dtype, [None] * input_counts(kind)[0])))
        return -1

    def _typical(self, dtype: DataType, shapes: Sequence[Shape | None]) -> list[TensorType]:
        """Inputs of these shapes: of `dtype` where they share a type, and elsewhere indices."""
        peers = range(len(shapes)) if self.same_type_inputs is None else self.same_type_inputs
        return [TensorType(dtype if i in peers else INT64, s) for i, s in enumerate(shapes)]

    # Properties

    @classmethod
    def from_arguments(cls, *lists: Sequence[Any]) -> DynamicCustomOp:
        """The op that `i_args`, `t_args`, `b_args` and `d_args` describe."""
        properties: dict[str, Any] = {}
        for list_name, values, least in zip(
            arguments.LIST_NAMES, lists, (*cls.least_arguments, 0, 0)
        ):
            properties |= arguments.read_list(cls, list_name, values, least)
        return cls._from_properties(properties)

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> DynamicCustomOp:
        """The op, of whichever class, that `to_dict` describes."""
        return records.op_from_record(record)

    @classmethod
    def init_from_onnx(cls, attrs: Attributes) -> DynamicCustomOp:
        """The op for an ONNX node. Override this where `mappings_for_function` is not enough."""
        return cls._from_properties(
            mapped_properties(cls, cls.mappings_for_function, "onnx", attrs)
        )

    @classmethod
    def init_from_tensorflow(cls, attrs: Attributes) -> DynamicCustomOp:
        """The op for a TensorFlow node, as `init_from_onnx`."""
        return cls._from_properties(
            mapped_properties(cls, cls.mappings_for_function, "tensorflow", attrs)
        )

    @classmethod
    def _from_properties(cls, properties: Mapping[str, Any]) -> DynamicCustomOp:
        kind: type = cls
        fields = {field.name: field for field in arguments.properties_of(kind)}
        for name in properties.keys() - fields.keys():
            raise UnknownNameError.among(f"property of {cls.op_name}", name, fields)
        if missing := [n for n, field in fields.items() if field.required and n not in properties]:
            raise ArgumentError(
                f"nothing gives {quoted(missing)}. Pass every property: {cls.__name__}(...).",
                cls.op_name,
            )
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

    @property
    def extra_args(self) -> tuple[float, ...]:
        """A legacy op's one untyped argument list. A custom op has none."""
        return () if self.legacy_number is None else (*self.i_args, *self.t_args)

    def to_dict(self) -> dict[str, Any]:
        """The name, the properties and the argument lists, as data that JSON can hold."""
        lists = {name: records.encoded(getattr(self, name)) for name in arguments.LIST_NAMES}
        return records.op_to_record(self) | lists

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

    def for_one_use(self, inputs: Iterable[ValueType]) -> DynamicCustomOp:
        """What a call of this op applies to inputs of these types."""
        return self

    def assert_valid_for_execution(self, *inputs: Operand) -> None:
        """Raise what a call on these variables or arrays would, short of computing anything."""
        calling.check(self, inputs)

    # Inference

    def infer(self, *inputs: Any, **_: Any) -> Sequence[ValueType]:
        """The types of the outputs, from those of the inputs."""
        for position, kind in enumerate(inputs):
            if not isinstance(kind, TensorType):
                raise DataTypeError(f"input {position} must be a tensor, not {kind}.")
        dtypes = [kind.dtype for kind in inputs]
        is_declared = self._overrides("calculate_output_data_types")
        dtypes = self.calculate_output_data_types(*dtypes) if is_declared else dtypes[:1]
        try:
            shapes = self.output_shapes(*inputs)
        except NotKnownYetError:
            return [TensorType(as_dtype(dtype), None) for dtype in dtypes]
        if len(dtypes) != len(shapes):
            raise ArgumentError(
                f"`calculate_output_data_types` gives {len(dtypes)} outputs, but "
                f"`calculate_output_shape` gives {len(shapes)}. They must agree."
            )
        return [TensorType(as_dtype(d), tuple(map(_size, s))) for d, s in zip(dtypes, shapes)]

    def calculate_output_data_types(self, *inputs: Any, **_: Any) -> list[DataType]:
        """The data types of the outputs. By default there is one, like the first input."""
        if self._overrides("calculate_output_data_types"):  # so this is a call through super()
            return [as_dtype(inputs[0])]
        self.check_input_count(len(inputs))
        return [kind.dtype for kind in self.infer(*(TensorType(as_dtype(d), None) for d in inputs))]

    def calculate_output_shape(self, *inputs: Any, **_: Any) -> list[Shape]:
        """The shapes of the outputs. By default there is one, like the first input."""
        if self._overrides("calculate_output_shape"):
            return [tuple(inputs[0])]
        self.check_input_count(len(inputs))
        return self._shapes_from_inference(symbolic_shapes(inputs))

    def _shapes_from_inference(self, inputs: Sequence[Shape]) -> list[Shape]:
        def shapes(dtype: DataType) -> list[Shape]:
            kinds = self.infer(*self._typical(dtype, [tuple(shape) for shape in inputs]))
            return [kind.dims for kind in kinds if isinstance(kind, TensorType)]

        for dtype in (FLOAT32, INT64):
            with contextlib.suppress(DataTypeError):
                return shapes(dtype)
        return shapes(BOOL)

    def output_shapes(self, *inputs: Any, **_: Any) -> list[Shape]:
        """`calculate_output_shape` for an op that reads sizes from an input: it gets the types."""
        if not self._overrides("calculate_output_shape"):
            return [inputs[0].dims]
        return self.calculate_output_shape(*(kind.dims for kind in inputs))

    @classmethod
    def infers_from_types(cls) -> bool:
        """Whether inference sees whole types, elements included, and not just shapes."""
        return cls._overrides("infer") or cls._overrides("output_shapes")

    @classmethod
    def _overrides(cls, method: str) -> bool:
        return getattr(cls, method) is not getattr(DynamicCustomOp, method)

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


def _counting_inputs(method: Callable[..., Sequence[Any]]) -> Callable[..., list[DataType]]:
    """`calculate_output_data_types` checks the count of inputs, so that no op has to."""

    @functools.wraps(method)
    def counting(op: DynamicCustomOp, *dtypes: Any) -> list[DataType]:
        if type(op).calculate_output_data_types is counting:  # and not reached through super()
            op.check_input_count(len(dtypes))
        return list(map(as_dtype, method(op, *map(as_dtype, dtypes))))

    return counting


def _taking_dynamic_dims(method: Callable[..., list[Shape]]) -> Callable[..., list[Shape]]:
    """`calculate_output_shape` takes shapes as placeholders do, and an op sees only sizes."""

    @functools.wraps(method)
    def taking(op: DynamicCustomOp, *shapes: Any, **named: Any) -> list[Shape]:
        return method(op, *symbolic_shapes(shapes), **named)

    return taking


def _size(size: Size | None) -> Size:
    """An op may answer None for a size that depends on data."""
    return size if isinstance(size, SizeExpr) else fresh_size() if size is None else int(size)


@functools.cache
def input_counts(op_class: type[DynamicCustomOp]) -> tuple[int, float]:
    """The least and the most inputs, read off the method that gives the op its meaning."""
    method = getattr(op_class, "decompose", op_class.reference)
    parameters = list(inspect.signature(method).parameters.values())[1:]
    named = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    variadic = any(p.kind is p.VAR_POSITIONAL for p in parameters)
    return sum(p.default is p.empty for p in named), np.inf if variadic else len(named)
