"""`graph.to_jax()`"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from samediff.backends.feeds import checked_values
from samediff.core.dtypes import Array
from samediff.core.errors import ArgumentError, ShapeError
from samediff.core.types import TensorType
from samediff.facade.bridges.function import (
    Function,
    Variables,
    copy_fed,
    in_order,
    placeholders_for,
)
from samediff.graph.graph import nodes_needed_for
from samediff.ops.control.conditional import If
from samediff.ops.control.loop_draws import may_draw
from samediff.ops.math.randomness import RandomOp
from samediff.training.config import TrainingConfig
from samediff.training.step.batch_statistics import TrainingCopy
from samediff.transforms.walking import steps_within

if TYPE_CHECKING:
    from samediff.facade.samediff import SameDiff


class GraphFunction:
    """Runs `graph` on JAX's arrays."""

    def __init__(self, graph: SameDiff, outputs: Variables | None) -> None:
        self.graph, self._outputs = graph, graph.outputs if outputs is None else outputs
        self._inputs = placeholders_for(graph, self._outputs, all_of_them=outputs is None)
        self._key = object()

    def __call__(
        self,
        *inputs: Any,
        weights: Mapping[str, Any] | None = None,
        training: bool = False,
        seed: Any = None,
        **named: Any,
    ) -> Any:
        """`weights` take the place of stored values, and so have gradients.

        `seed`, a key or an integer, decides what is drawn. Otherwise each call draws anew, which
        a call under `jit` cannot.
        """
        runner, weights = self.graph._runner, weights or {}
        stored = self.graph.resolve(weights)
        if unstored := [x.name for x in stored if x.weight is None]:
            raise ArgumentError(f"{unstored[0]!r} stores no value, so it is none of the weights.")
        given = [*in_order(self._inputs, inputs, named), *weights.values()]
        arrays = tuple(x if isinstance(x, jax.Array) else np.asarray(x) for x in given)
        function = runner.programs.program(
            (self._key, training, *stored), lambda: self._function(stored, training)
        )
        if seed is None and _is_staged() and _draws(self.graph.resolve(self._outputs), training):
            raise ArgumentError(
                "the graph draws random values, and under `jit` or in a JAX loop each call would "
                "draw the same. Pass a new key to each call as seed=."
            )
        number = next(runner.run_numbers) if seed is None else _number_of(seed)
        if any(isinstance(x, jax.core.Tracer) for x in (number, *arrays)):
            results = _run(function, _output_shapes(function, arrays), number, arrays)
        else:
            found = function(list(map(np.asarray, arrays)), int(number))
            results = tuple(map(jax.numpy.asarray, found))
        return results[0] if len(results) == 1 else results

    def _function(self, stored: Variables, training: bool) -> Function:
        runner = self.graph._runner
        config = TrainingConfig(batch_statistics=runner.batch_statistics)
        copies = TrainingCopy(self._outputs, config, {}).copies
        fed = (copies.get(x, x) for x in (*self._inputs, *stored))
        kinds = {x: x.tensor_type.without_elements() for x in fed}
        outputs = [copies[y] for y in self._outputs]
        return Function(*copy_fed(kinds, outputs), training, runner.prepare)


def _is_staged() -> bool:
    """Whether JAX records this call, to repeat it. Only then is even a constant's copy traced."""
    return isinstance(jax.lax.neg(np.float32(0)), jax.core.Tracer)


def _draws(outputs: Variables, training: bool) -> bool:
    """Outside training, what draws in a branch is taken to be dropout, which then does not."""
    for node in nodes_needed_for(outputs):
        if may_draw(node.op, kinds := [x.type for x in node.inputs]):
            ops = [node.op, *(step.op for step in steps_within(node.op, kinds))]
            is_certain = any(isinstance(op, RandomOp) for op in ops)
            if training or (is_certain and not any(isinstance(op, If) for op in ops)):
                return True
    return False


def _number_of(seed: Any) -> Any:
    """`PRNGKey` gives a vector of integers, and `key` a scalar of a type of its own."""
    is_key = isinstance(seed, jax.Array) and (
        seed.ndim or jax.dtypes.issubdtype(seed.dtype, jax.dtypes.prng_key)
    )
    return jax.random.bits(seed, dtype="uint32") if is_key else seed


def _output_shapes(function: Function, arrays: Sequence[Any]) -> tuple[tuple[int, ...], ...]:
    """JAX needs them before the run. Those that inference cannot tell are found by a trial."""
    is_traced = [isinstance(x, jax.core.Tracer) for x in arrays]

    def samples() -> list[Array]:
        stand_ins = (np.zeros(x.shape, x.dtype) if t else x for x, t in zip(arrays, is_traced))
        return checked_values(function.inputs, list(map(np.asarray, stand_ins)))

    def inferred() -> list[tuple[int, ...] | None]:
        outputs = function.copy(TensorType(x.dtype, x.shape) for x in samples())[1]
        return [y.tensor_type.static_shape for y in outputs]

    shapes = function.derived(("shapes", *(x.shape for x in arrays)), inferred)
    if None in shapes:
        return tuple(y.shape for y in function(samples(), 0))
    return tuple(shape or () for shape in shapes)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _run(function: Function, shapes: Any, number: Any, arrays: tuple[Any, ...]) -> Any:
    dtypes = [jax.dtypes.canonicalize_dtype(y.dtype) for y in function.outputs]

    def on_host(number: Any, *arrays: Any) -> tuple[Array, ...]:
        results = function(list(map(np.asarray, arrays)), int(number))
        for y, result, shape in zip(function.outputs, results, shapes):
            if result.shape != shape:
                raise ShapeError(
                    f"the shape of {y.name!r} depends on the values of the inputs, which JAX does "
                    f"not allow under a transformation: it is {result.shape}, and was {shape}."
                )
        return tuple(y.astype(dtype, copy=False) for y, dtype in zip(results, dtypes))

    if not any(isinstance(x, jax.core.Tracer) for x in (number, *arrays)):
        return tuple(map(jax.numpy.asarray, on_host(number, *arrays)))
    # JAX compiles again for each callback that it has not seen.
    callback = function.derived(("callback", shapes), lambda: on_host)
    kinds = tuple(map(jax.ShapeDtypeStruct, shapes, dtypes))
    return jax.pure_callback(callback, kinds, number, *arrays, vmap_method="sequential")


def _forward(function: Function, shapes: Any, number: Any, primals: tuple[Any, ...]) -> Any:
    arrays = tuple(x.value for x in primals)
    # Residuals are traced, but their structure is not.
    marks = [() if x.perturbed else None for x in primals]
    return _run(function, shapes, number.value, arrays), (number.value, arrays, marks)


def _backward(function: Function, _: Any, residuals: Any, cotangents: Sequence[Any]) -> Any:
    number, arrays, marks = residuals
    wanted = tuple(m is not None and x.is_differentiable for m, x in zip(marks, function.inputs))
    seeded = tuple(
        y.is_differentiable and not isinstance(cotangent, jax.custom_derivatives.SymbolicZero)
        for y, cotangent in zip(function.outputs, cotangents)
    )
    if not any(wanted) or not any(seeded):
        return None, (None,) * len(arrays)
    flat = [cotangent.reshape(-1) for cotangent in compress(cotangents, seeded)]
    shapes = tuple(x.shape for x in compress(arrays, wanted))
    grads = iter(_run(function.pullback(wanted, seeded), shapes, number, (*arrays, *flat)))
    return None, tuple(next(grads).astype(x.dtype) if w else None for x, w in zip(arrays, wanted))


_run.defvjp(_forward, _backward, symbolic_zeros=True)
