"""Conditionals, loops, and the tensor arrays that loops fill."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from samediff.core.dtypes import INT64, DataTypeLike, as_dtype
from samediff.core.errors import ArgumentError, DataTypeError, GraphError
from samediff.graph.contract.calling import Operand, as_variable
from samediff.graph.declarations import fixed_shape
from samediff.graph.graph import Graph
from samediff.graph.inference import located_within
from samediff.graph.variable import SDVariable
from samediff.ops.control import tensor_arrays
from samediff.ops.control.conditional import build_if
from samediff.ops.control.loop import build_tested_while
from samediff.ops.namespaces.tensor_array import TensorArray

Value: TypeAlias = SDVariable | TensorArray


class ControlFlow(Graph):
    """The part of `Builder` that branches and loops."""

    def if_cond(
        self,
        condition: Operand,
        true_body: Callable[[], Any],
        false_body: Callable[[], Any],
        name: str | None = None,
    ) -> Any:
        """What `true_body` builds if the condition holds, else what `false_body` does.

        Each returns a variable or a sequence of them, and may read outer variables.
        """
        results: list[list[Value]] = []

        def branch(body: Callable[[], Any]) -> list[SDVariable]:
            results.append(self._as_values(body(), results[0] if results else ()))
            _require_alike(results[0], results[-1], "the true branch", "the false branch")
            return _parts(results[-1])

        with self.undoing_on_error(), located_within("if_cond", name):
            _require_functions(true_body=true_body, false_body=false_body)
            test = as_variable(self, condition)
            parts = build_if(test, lambda: branch(true_body), lambda: branch(false_body), name)
        outputs = _with_parts(results[0], parts)
        return outputs[0] if len(outputs) == 1 else outputs

    def while_loop(
        self,
        loop_vars: Sequence[Operand | TensorArray],
        cond: Callable[..., SDVariable],
        body: Callable[..., Any],
        name: str | None = None,
    ) -> tuple[Any, ...]:
        """The loop variables after `body` has replaced them for as long as `cond` of them holds.

        Shapes may change from step to step; `body` is then called again, with those sizes dynamic.
        """

        def test(*parts: SDVariable) -> list[SDVariable]:
            return _parts(self._as_values([cond(*_with_parts(start, parts))]))

        def step(*parts: SDVariable) -> list[SDVariable]:
            results = self._as_values(body(*_with_parts(start, parts)), start)
            _require_alike(start, results, "the loop", "its body")
            return _parts(results)

        with self.undoing_on_error(), located_within("while_loop", name):
            _require_functions(cond=cond, body=body)
            start = self._as_values(loop_vars)
            if not start:
                raise GraphError("a loop needs at least one variable.")
            return _with_parts(start, build_tested_while(_parts(start), test, step, name))

    def tensor_array(
        self,
        dtype: DataTypeLike = "float32",
        size: int | SDVariable | None = None,
        element_shape: Sequence[int] | None = None,
    ) -> TensorArray:
        """An array of `size` tensors; without a size, it grows as it is written.

        `element_shape` is needed only if it may be read when nothing has been written.
        """
        count = size if isinstance(size, SDVariable) else self.literal(fixed_shape([size or 0])[0])
        shape = None if element_shape is None else fixed_shape(element_shape)
        contents = tensor_arrays.TensorArray(
            as_dtype(dtype), count.cast_to(INT64), shape, grows=size is None
        )
        return TensorArray(contents)

    def _as_values(self, returned: Any, like: Sequence[Value] = ()) -> list[Value]:
        """Numbers and arrays take the data types of the values that they are `like`."""
        values: list[Value] = []
        for position, x in enumerate(
            returned if isinstance(returned, list | tuple) else [returned]
        ):
            if x is None:
                raise GraphError("found None where a variable is needed. Is a `return` missing?")
            if isinstance(x, Value):
                values.append(x)
            else:
                values.append(
                    self.literal(x, like[position].dtype if position < len(like) else None)
                )
        return values


def _require_functions(**arguments: object) -> None:
    for name, argument in arguments.items():
        if not callable(argument):
            raise ArgumentError(f"{name} is {argument!r}, but must be a function that builds that.")


def _require_alike(a: Sequence[Value], b: Sequence[Value], a_name: str, b_name: str) -> None:
    if len(a) != len(b):
        raise GraphError(f"{a_name} has {len(a)} values, but {b_name} gives {len(b)}.")
    for position, (x, y) in enumerate(zip(a, b)):
        if type(x) is not type(y) or x.dtype != y.dtype:
            found = [getattr(value, "type", value) for value in (x, y)]
            raise DataTypeError(
                f"value {position} of {a_name} is {found[0]}, but {b_name} gives {found[1]}. "
                "Convert one with cast_to."
            )


def _parts(values: Sequence[Value]) -> list[SDVariable]:
    return [part for x in values for part in (x._parts() if isinstance(x, TensorArray) else [x])]


def _with_parts(values: Sequence[Value], parts: Sequence[SDVariable]) -> tuple[Value, ...]:
    supply = iter(parts)
    return tuple(
        x._with_parts(supply) if isinstance(x, TensorArray) else next(supply) for x in values
    )
