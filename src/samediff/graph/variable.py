"""The two handles into a graph: a value, and the use of an op that produces values."""

from __future__ import annotations

import enum
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import numpy as np

from samediff.core.dtypes import (
    STRING,
    Array,
    DataType,
    DataTypeLike,
    as_dtype,
    is_float,
    is_integer,
)
from samediff.core.errors import DataTypeError, GraphError, NotKnownYetError
from samediff.core.sizes import Shape
from samediff.core.types import MapType, OptionalType, TensorType, ValueType
from samediff.graph.contract.registry import op_named
from samediff.graph.equality import Sameness, SamenessOfData
from samediff.graph.handle import ItsGraph
from samediff.graph.plumbing import HidesPlumbing

if TYPE_CHECKING:
    from samediff.graph.contract.calling import Operand
    from samediff.graph.contract.op import DynamicCustomOp
    from samediff.graph.graph import Graph

Axes: TypeAlias = int | Sequence[int] | None
# A size while a graph is being built: an integer if it is fixed, else a scalar int64 variable.
Dim: TypeAlias = "int | SDVariable"


def searching(search: DynamicCustomOp, axis: Axes, keepdims: bool) -> DynamicCustomOp:
    """An op that finds an index, such as argmax, set to work along one axis, several or all."""
    if isinstance(axis, Sequence):
        return op_named("index_over_axes", axes=axis, keepdims=keepdims, search=search)
    return search.replace(axis=axis, keepdims=keepdims)


class VariableType(enum.Enum):
    """Where a variable's value comes from."""

    VARIABLE = 0  # stored, and trained
    CONSTANT = 1  # stored
    ARRAY = 2  # computed by a node
    PLACEHOLDER = 3  # fed on each run


class Weight:
    """A stored array. Private copies of a graph share it; `version` dates the forms made of it."""

    def __init__(self, array: Array) -> None:
        self.array = array
        self.version = 0
        # Whether it is a small constant that programs read from memory, since it gets new values.
        self.varies = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Weight, (self.array,)


@dataclass(eq=False, repr=False)
class Node(HidesPlumbing):
    """One use of an op in a graph."""

    _plumbing = ("position", "source")

    op: DynamicCustomOp
    inputs: tuple[SDVariable, ...]
    outputs: tuple[SDVariable, ...]
    name: str
    graph: ItsGraph = ItsGraph()
    # Producers come before their consumers in this order.
    position: int = 0
    # What an importer made this node from, so that an exporter can write it back as it came.
    source: object = None

    @property
    def has_placeholder_inputs(self) -> bool:
        return any(x.variable_type is VariableType.PLACEHOLDER for x in self.inputs)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.graph._nodes.get(self.name) is not self:
            return Node, (self.op, self.inputs, self.outputs, self.name, self.graph, self.position)
        return operator.call, (operator.methodcaller("get_op_by_id", self.name), self.graph)

    def __repr__(self) -> str:
        inputs = ", ".join(repr(x.name) for x in self.inputs)
        return f"<Node {self.name!r} = {self.op!r}({inputs})>"


class SDVariable(HidesPlumbing):
    """A value in a graph. It takes NumPy's operators, but compare two variables with `eq`."""

    _plumbing = ("dims", "is_differentiable", "tensor_type", "type", "weight")
    __array_ufunc__ = None  # so that `array + variable` comes here
    graph = ItsGraph()

    def __init__(self, graph: Graph, name: str, kind: ValueType, origin: VariableType) -> None:
        self.graph = graph
        self.name = name
        self.type = kind
        self.variable_type = origin
        self.producer: Node | None = None
        self.consumers: dict[Node, None] = {}
        self.weight: Weight | None = None

    # What is known about it

    @property
    def dtype(self) -> DataType:
        return self.type.dtype

    @property
    def is_differentiable(self) -> bool:
        return is_float(self.dtype) and not isinstance(self.type, OptionalType | MapType)

    @property
    def tensor_type(self) -> TensorType:
        if not isinstance(self.type, TensorType):
            raise DataTypeError(f"{self.name!r} must be a tensor, not {self.type}.")
        return self.type

    @property
    def shape(self) -> Shape | None:
        """Integers and symbolic sizes; None if even the rank is unknown."""
        return self.type.shape if isinstance(self.type, TensorType) else None

    @property
    def dims(self) -> Shape:
        """`shape`, for an op that must wait until the rank is known."""
        return self.tensor_type.dims

    @property
    def ndim(self) -> int:
        return len(self.dims)

    def dim(self, axis: int) -> Dim:
        """The size of an axis, to compute with: an integer if fixed, else a scalar variable."""
        size_at, dims = op_named("size_at", dimension=axis), self.dims
        size = dims[size_at.require_axis(axis, dims)]
        return size if isinstance(size, int) else size_at(self)

    @property
    def sizes(self) -> tuple[Dim, ...]:
        """`dim` of every axis."""
        return tuple([n if type(n) is int else self.dim(i) for i, n in enumerate(self.dims)])

    def fixed_dim(self, axis: int) -> int:
        """The size of an axis, for an op that must wait until it is an integer."""
        size = self.dims[op_named("identity").require_axis(axis, self.dims)]
        if not isinstance(size, int):
            raise NotKnownYetError(f"axis {axis} of {self.name!r} has no fixed size.")
        return size

    @property
    def fixed_value(self) -> Array:
        """The elements, for an op that must wait until they are known, as axes must be."""
        if (constant := self.tensor_type.constant) is None:
            raise NotKnownYetError(f"the value of {self.name!r} is not known until the graph runs.")
        return constant

    @property
    def value(self) -> Array:
        """A copy of the stored value. Assigning to it replaces that."""
        if self.weight is None:
            raise GraphError(
                f"{self.name!r} is {self.variable_type.name.lower()}-type and stores no value. "
                "To compute it, use eval(feeds)."
            )
        return self.weight.array.copy()

    @value.setter
    def value(self, array: Any) -> None:
        self.graph.assign_array(self, array)

    def eval(self, feeds: Mapping[Any, Any] | None = None) -> Array:
        """Run the graph as far as this variable."""
        return self.graph.output(feeds, [self])[self.name]

    def rename(self, name: str) -> SDVariable:
        self.graph.rename_variable(self, name)
        return self

    def mark_as_loss(self) -> SDVariable:
        self.graph.add_loss_variable(self)
        return self

    def gradient(self) -> SDVariable:
        """The gradient of the graph's own loss for this variable, as a new variable."""
        return self.graph.grad(None, [self])[0]

    def add_control_dependency(self, other: SDVariable | str) -> None:
        """Compute `other` before this variable, in every run that computes this one."""
        if self.producer is None or not self.producer.inputs:
            raise GraphError(f"{self.name!r} is not computed from anything, so it cannot wait.")
        with self.graph.undoing_on_error():
            gate = op_named("after")(self.producer.inputs[0], self.graph[other])
            self.graph.replace_input(self.producer, 0, gate)

    def dup(self, name: str | None = None) -> SDVariable:
        """A second variable with this one's value. A stored value is copied."""
        if self.weight is None:
            return op_named("identity")(self, name=name)
        return self.graph.add_stored(Weight(self.value), self.variable_type, name)

    def __reduce__(self) -> tuple[Any, ...]:
        if self not in self.graph:  # an edit took it out, so its copy belongs nowhere either
            return SDVariable, (self.graph, self.name, self.type, self.variable_type)
        return operator.getitem, (self.graph, self.name)

    def __repr__(self) -> str:
        return f"<SDVariable {self.name!r} {self.type}>"

    def __bool__(self) -> NoReturn:
        raise GraphError(
            f"{self.name!r} has no truth value until the graph runs. "
            "To branch on it, use if_cond or where."
        )

    def __iter__(self) -> Iterator[SDVariable]:
        return (self[i] for i in range(self.fixed_dim(0)))

    # ND4J's names for `dtype`, `shape` and `value`

    def data_type(self) -> DataType:
        return self.dtype

    def get_shape(self) -> Shape | None:
        return self.shape

    def get_arr(self) -> Array:
        return self.value

    def set_array(self, array: Any) -> None:
        self.value = array

    # Arithmetic

    def add(self, other: Operand, name: str | None = None) -> SDVariable:
        return op_named("add")(self, other, name=name)

    def sub(self, other: Operand, name: str | None = None) -> SDVariable:
        return op_named("subtract")(self, other, name=name)

    def mul(self, other: Operand, name: str | None = None) -> SDVariable:
        return op_named("multiply")(self, other, name=name)

    def div(self, other: Operand, name: str | None = None) -> SDVariable:
        return op_named("true_divide")(self, other, name=name)

    def rsub(self, other: Operand, name: str | None = None) -> SDVariable:
        return op_named("subtract")(other, self, name=name)

    def rdiv(self, other: Operand, name: str | None = None) -> SDVariable:
        return op_named("true_divide")(other, self, name=name)

    def fdiv(self, other: Operand, name: str | None = None) -> SDVariable:
        return op_named("floordiv")(self, other, name=name)

    def mod(self, other: Operand, name: str | None = None) -> SDVariable:
        return op_named("floormod")(self, other, name=name)

    def pow(self, other: Operand, name: str | None = None) -> SDVariable:
        return op_named("pow")(self, other, name=name)

    def mmul(self, other: Operand, name: str | None = None) -> SDVariable:
        return op_named("matmul")(self, other, name=name)

    def dot(self, other: Operand, axis: Axes = None, name: str | None = None) -> SDVariable:
        """The sum of the products of the elements, along `axis`."""
        return self.mul(other).sum(axis, name=name)

    def squared_difference(self, other: Operand, name: str | None = None) -> SDVariable:
        difference = self.sub(other)
        return difference.mul(difference, name)

    def neg(self, name: str | None = None) -> SDVariable:
        return op_named("neg")(self, name=name)

    __add__, __sub__, __rsub__, __mul__, __truediv__, __rtruediv__ = add, sub, rsub, mul, div, rdiv
    __floordiv__, __mod__, __pow__, __matmul__, __neg__ = fdiv, mod, pow, mmul, neg

    def __radd__(self, other: Operand) -> SDVariable:
        return op_named("add")(other, self)

    def __rmul__(self, other: Operand) -> SDVariable:
        return op_named("multiply")(other, self)

    def __rfloordiv__(self, other: Operand) -> SDVariable:
        return op_named("floordiv")(other, self)

    def __rmod__(self, other: Operand) -> SDVariable:
        return op_named("floormod")(other, self)

    def __rpow__(self, other: Operand) -> SDVariable:
        return op_named("pow")(other, self)

    def __rmatmul__(self, other: Operand) -> SDVariable:
        return op_named("matmul")(other, self)

    def __pos__(self) -> SDVariable:
        return self

    def __abs__(self) -> SDVariable:
        return op_named("abs")(self)

    # Comparison and logic

    def eq(self, other: Operand, name: str | None = None) -> SDVariable:
        return op_named("equals")(self, other, name=name)

    def neq(self, other: Operand, name: str | None = None) -> SDVariable:
        return op_named("not_equals")(self, other, name=name)

    def lt(self, other: Operand, name: str | None = None) -> SDVariable:
        return op_named("less")(self, other, name=name)

    def lte(self, other: Operand, name: str | None = None) -> SDVariable:
        return op_named("less_equal")(self, other, name=name)

    def gt(self, other: Operand, name: str | None = None) -> SDVariable:
        return op_named("less")(other, self, name=name)

    def gte(self, other: Operand, name: str | None = None) -> SDVariable:
        return op_named("less_equal")(other, self, name=name)

    __lt__, __le__, __gt__, __ge__ = lt, lte, gt, gte

    def __eq__(self, other: Any) -> Any:
        return self._compared(other, "eq", self is other)

    def __ne__(self, other: Any) -> Any:
        return self._compared(other, "neq", self is not other)

    __hash__ = object.__hash__

    def _compared(self, other: Any, method: str, as_objects: bool) -> Any:
        """Elementwise with numbers, unless this may be a `Dim`, which Python has to branch on."""
        if isinstance(other, int | float | np.generic | np.ndarray):
            if not (is_integer(self.dtype) and self.shape in ((), None)):
                return getattr(self, method)(other)
            if not self.type.symbols or self.shape is None:
                return SamenessOfData(as_objects, self.name, method)
        elif not isinstance(other, SDVariable | list | tuple) and self.dtype != STRING:
            return NotImplemented
        return Sameness(as_objects, self.name, method)

    def __and__(self, other: Operand) -> SDVariable:
        return op_named("and")(self, other)

    def __or__(self, other: Operand) -> SDVariable:
        return op_named("or")(self, other)

    def __xor__(self, other: Operand) -> SDVariable:
        return op_named("xor")(self, other)

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __invert__(self) -> SDVariable:
        return op_named("not")(self)

    def __lshift__(self, other: Operand) -> SDVariable:
        return op_named("shift_bits")(self, other)

    def __rshift__(self, other: Operand) -> SDVariable:
        return op_named("rshift_bits")(self, other)

    # Types and shapes

    def cast_to(self, dtype: DataTypeLike, name: str | None = None) -> SDVariable:
        if name is None and as_dtype(dtype) == self.dtype:
            return self
        return op_named("cast", dtype=dtype)(self, name=name)

    astype = cast_to

    def shape_of(self, name: str | None = None) -> SDVariable:
        """The run-time shape, as an int64 vector."""
        return op_named("shape_of")(self, name=name)

    def rank(self, name: str | None = None) -> SDVariable:
        """The run-time rank, as an int64 scalar."""
        return op_named("size_at", dimension=0)(self.shape_of(), name=name)

    def assign(self, value: Operand, name: str | None = None) -> SDVariable:
        """A new variable of this type and shape, filled with `value`."""
        if not isinstance(value, SDVariable):
            value = self.graph.literal(value, self.dtype)
        return value.cast_to(self.dtype).broadcast_to(self.shape_of(), name=name)

    def reshape(self, *shape: Dim | Sequence[Dim], name: str | None = None) -> SDVariable:
        """Takes sizes, one of which may be -1, as arguments, a sequence or an integer vector."""
        return op_named("reshape")(self, _packed(shape), name=name)

    def broadcast_to(self, *shape: Dim | Sequence[Dim], name: str | None = None) -> SDVariable:
        return op_named("broadcast_to")(self, _packed(shape), name=name)

    def permute(self, *axes: int | Sequence[int], name: str | None = None) -> SDVariable:
        """Axis i of the result is axis `axes[i]` of this variable."""
        return op_named("permute", axes=_packed(axes))(self, name=name)

    def transpose(self, *axes: int | Sequence[int], name: str | None = None) -> SDVariable:
        """`permute` or, without axes, `T`."""
        return self.permute(*axes, name=name) if axes else op_named("transpose")(self, name=name)

    def flatten(self, name: str | None = None) -> SDVariable:
        """All the elements as one vector."""
        return self.reshape(-1, name=name)

    @property
    def T(self) -> SDVariable:
        """The axes in reverse order."""
        return op_named("transpose")(self)

    def expand_dims(self, axis: int | Sequence[int], name: str | None = None) -> SDVariable:
        return op_named("expand_dims", axes=axis)(self, name=name)

    def squeeze(self, axis: Axes = None, name: str | None = None) -> SDVariable:
        return op_named("squeeze", axes=axis)(self, name=name)

    def __getitem__(self, key: Any) -> SDVariable:
        """NumPy's indexing."""
        pattern, steps, operands = [], [], []
        for item in key if isinstance(key, tuple) else [key]:
            if isinstance(item, slice):
                pattern.append("slice")
                steps.append(1 if item.step is None else item.step)
                operands += [item.start, item.stop]
            elif item is None or item is Ellipsis:
                pattern.append("new" if item is None else "ellipsis")
            else:
                pattern.append("take")
                operands.append(item)
        return op_named("index", pattern=pattern, steps=steps)(self, *operands)

    def get(self, *key: Any) -> SDVariable:
        """`self[key]`."""
        return self[key]

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise GraphError(
            f"{self.name!r} cannot be changed in place. Make a new variable with scatter_update "
            "or where, or assign a whole array to a stored variable's `value`."
        )

    # Reductions

    def sum(self, axis: Axes = None, keepdims: bool = False, name: str | None = None) -> SDVariable:
        return op_named("reduce_sum", axes=axis, keepdims=keepdims)(self, name=name)

    def mean(
        self, axis: Axes = None, keepdims: bool = False, name: str | None = None
    ) -> SDVariable:
        return op_named("reduce_mean", axes=axis, keepdims=keepdims)(self, name=name)

    def prod(
        self, axis: Axes = None, keepdims: bool = False, name: str | None = None
    ) -> SDVariable:
        return op_named("reduce_prod", axes=axis, keepdims=keepdims)(self, name=name)

    def max(self, axis: Axes = None, keepdims: bool = False, name: str | None = None) -> SDVariable:
        return op_named("reduce_max", axes=axis, keepdims=keepdims)(self, name=name)

    def min(self, axis: Axes = None, keepdims: bool = False, name: str | None = None) -> SDVariable:
        return op_named("reduce_min", axes=axis, keepdims=keepdims)(self, name=name)

    def std(
        self, axis: Axes = None, keepdims: bool = False, name: str | None = None, *, ddof: int = 0
    ) -> SDVariable:
        return op_named("reduce_stdev", axes=axis, keepdims=keepdims, ddof=ddof)(self, name=name)

    def norm1(
        self, axis: Axes = None, keepdims: bool = False, name: str | None = None
    ) -> SDVariable:
        return op_named("reduce_norm1", axes=axis, keepdims=keepdims)(self, name=name)

    def norm2(
        self, axis: Axes = None, keepdims: bool = False, name: str | None = None
    ) -> SDVariable:
        return op_named("reduce_norm2", axes=axis, keepdims=keepdims)(self, name=name)

    def normmax(
        self, axis: Axes = None, keepdims: bool = False, name: str | None = None
    ) -> SDVariable:
        return op_named("reduce_norm_max", axes=axis, keepdims=keepdims)(self, name=name)

    def argmax(
        self, axis: Axes = None, keepdims: bool = False, name: str | None = None
    ) -> SDVariable:
        return searching(op_named("argmax"), axis, keepdims)(self, name=name)

    def argmin(
        self, axis: Axes = None, keepdims: bool = False, name: str | None = None
    ) -> SDVariable:
        return searching(op_named("argmin"), axis, keepdims)(self, name=name)


def _packed(arguments: tuple[Any, ...]) -> Any:
    """Reads `f(2, 3)`, `f((2, 3))` and `f(vector)` alike."""
    if len(arguments) != 1:
        return list(arguments)
    only = arguments[0]
    is_scalar = only.shape == () if hasattr(only, "shape") else isinstance(only, int)
    return [only] if is_scalar else only
