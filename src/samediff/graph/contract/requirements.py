"""The checks that ops share."""

from collections.abc import Callable, Sequence
from typing import ClassVar, NoReturn

from samediff.core.checks import shape_text
from samediff.core.dtypes import BOOL, STRING, DataType, as_dtype, dtype_name, is_float, is_integer
from samediff.core.errors import ArgumentError, DataTypeError, ShapeError


class Requirements:
    """The part of `DynamicCustomOp` that refuses bad properties and inputs."""

    op_name: ClassVar[str]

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
