"""`graph.to_torch()`"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from samediff.core.dtypes import Array
from samediff.core.errors import ArgumentError, SameDiffError
from samediff.facade.bridges.function import (
    Flags,
    Function,
    Variables,
    copy_fed,
    in_order,
    placeholders_for,
)
from samediff.facade.bridges.residuals import Passes
from samediff.facade.bridges.torch_tensors import LentWeight, array_of, tensor_of
from samediff.graph.variable import SDVariable, VariableType
from samediff.training.config import TrainingConfig
from samediff.training.step.batch_statistics import TrainingCopy, store_statistics

if TYPE_CHECKING:
    from samediff.facade.samediff import SameDiff


class GraphModule(torch.nn.Module):  # type: ignore[misc]
    """Runs `graph`. Its parameters are the graph's variables, and its buffers their statistics."""

    def __init__(self, graph: SameDiff, outputs: Variables | None) -> None:
        super().__init__()
        self.graph, self._outputs = graph, graph.outputs if outputs is None else outputs
        self._inputs = placeholders_for(graph, self._outputs, all_of_them=outputs is None)
        self._config = _statistics_config(graph.training_config)
        with suppress(ArgumentError):  # these outputs may read none of the graph's batch norms
            store_statistics(self._outputs, self._config)
        copy = TrainingCopy(self._outputs, self._config, {})
        # Where each stored value is registered: the names of submodules, and then its own.
        self._paths: dict[SDVariable, list[str]] = {}
        for x in graph.variables:
            if x.weight and x.variable_type is VariableType.VARIABLE and x in copy.copies:
                is_statistic = copy.copies[x] in copy.statistics
                blank = torch.empty(0) if is_statistic else torch.nn.Parameter()
                self._paths[x] = _register(self, x.name, LentWeight.tensor_for(x.weight, blank))
        self._tracked = [x for x in self._paths if copy.copies[x] in copy.new_statistics]

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy of the module has a copy of the graph, and shares its weights with that."""
        super().__setstate__(state)
        for x in self._paths:
            assert x.weight is not None
            LentWeight.tensor_for(x.weight, self._tensor(x))

    def _tensor(self, x: SDVariable) -> Any:
        return functools.reduce(getattr, self._paths[x], self)

    def forward(self, *inputs: Any, **named: Any) -> Any:
        tensors = [*map(_as_tensor, in_order(self._inputs, inputs, named))]
        ranks = tuple(tensor.ndim for x, tensor in zip(self._inputs, tensors) if x.shape is None)
        tensors += map(self._tensor, self._paths)
        runner = self.graph._runner
        key = (self._key, self.training, ranks)
        function = runner.programs.shortcut(
            key, lambda: runner.programs.program(key, lambda: self._function(ranks))
        )
        number = _drawn_number() if function.draws else next(runner.run_numbers)
        results = _applied(function, number, tensors, len(self._outputs))
        for x, statistic in zip(self._tracked, results[len(self._outputs) :]):
            self._tensor(x).data.copy_(statistic.detach())
        return results[0] if len(self._outputs) == 1 else results[: len(self._outputs)]

    @functools.cached_property
    def _key(self) -> object:
        return object()

    def _function(self, ranks: Sequence[int]) -> Function:
        unranked = (x for x in self._inputs if x.shape is None)
        copy = TrainingCopy(self._outputs, self._config, dict(zip(unranked, ranks)))
        fed = [copy.copies.get(x, x) for x in (*self._inputs, *self._paths)]
        outputs = [copy.copies[y] for y in self._outputs]
        if self.training:
            outputs += [copy.new_statistics[copy.copies[x]] for x in self._tracked]
        kinds = {x: x.tensor_type.without_elements() for x in fed}
        return Function(*copy_fed(kinds, outputs), self.training, self.graph._runner.prepare)

    def extra_repr(self) -> str:
        return repr(self.graph)


def _statistics_config(config: TrainingConfig | None) -> TrainingConfig:
    if config is None:
        return TrainingConfig()
    return TrainingConfig(
        batch_statistics=config.batch_statistics, statistics_momentum=config.statistics_momentum
    )


def _drawn_number() -> int:
    """From PyTorch's generator, which a checkpoint rewinds when it repeats a forward pass."""
    with torch._C._DisableFuncTorch():  # `vmap` refuses every draw, even if dropout is off
        return int(torch.randint(2**53, (), device="cpu"))


def _as_tensor(value: Any) -> Any:
    return value if isinstance(value, torch.Tensor) else tensor_of(np.array(value))


def _register(module: Any, name: str, tensor: Any) -> list[str]:
    """Dots make submodules, so that the tensor keeps its name. One that is taken gains a `_`."""
    *scopes, own = (part or "_" for part in name.split("."))
    path = []
    for scope in scopes:
        while scope not in module._modules:
            if hasattr(module, scope):
                scope += "_"
            else:
                module.add_module(scope, torch.nn.Module())
        module = module._modules[scope]
        path.append(scope)
    while hasattr(module, own):
        own += "_"
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    (module.register_parameter if is_parameter else module.register_buffer)(own, tensor)
    return [*path, own]


@dataclass
class _Call:
    """One run. If a backward pass is likely, it has `passes`, and keeps their `residuals`."""

    function: Function
    number: int
    expected: tuple[Flags, Flags] | None = None
    residuals: list[Array] = field(default_factory=list)

    @property
    def passes(self) -> Passes:
        assert self.expected is not None
        make = functools.partial(Passes, self.function, *self.expected)
        return self.function.derived(("passes", self.expected), make)


def _applied(function: Function, number: int, tensors: Sequence[Any], count: int = 0) -> Any:
    """The function's outputs. Gradients are expected to come back for the first `count`."""
    call = _Call(function, number)
    wanted = tuple(tensor.requires_grad for tensor in tensors)
    seeded = tuple(i < count and y.is_differentiable for i, y in enumerate(function.outputs))
    if torch.is_grad_enabled() and any(wanted) and any(seeded):
        call.expected = wanted, seeded
    return _Run.apply(call, *tensors)


class _Run(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(call: _Call, *tensors: Any) -> tuple[Any, ...]:
        arrays, count = list(map(array_of, tensors)), len(call.function.outputs)
        if call.expected:
            # The plain run says in the model's own names what is wrong, if anything is.
            with suppress(SameDiffError):
                results = call.passes.forward(arrays, call.number)
                call.residuals = results[count:]
                return tuple(map(tensor_of, results[:count]))
            call.expected = None
        return tuple(map(tensor_of, call.function(arrays, call.number)))

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], outputs: tuple[Any, ...]) -> None:
        call, *tensors = inputs
        # PyTorch frees saved tensors after the backward pass.
        context.call, context.count = replace(call, residuals=[]), len(tensors)
        context.save_for_backward(*tensors, *(tensor_of(x.view(np.uint8)) for x in call.residuals))
        context.save_for_forward(*tensors)
        context.set_materialize_grads(False)
        context.sizes = [y.numel() for y in outputs]

    @staticmethod
    def backward(context: Any, *grads: Any) -> tuple[Any, ...]:
        call, wanted, saved = context.call, context.needs_input_grad[1:], context.saved_tensors
        tensors, residuals = saved[: context.count], saved[context.count :]
        seeded = tuple(grad is not None for grad in grads)
        if not any(seeded):
            return (None,) * (1 + len(tensors))
        is_plain = not torch.is_grad_enabled() and not torch._C._are_functorch_transforms_active()
        if is_plain and call.expected and call.expected[0] == wanted:
            outputs = call.passes.forward.outputs
            arrays = list(map(array_of, tensors)) + [
                np.zeros(size, y.dtype) if grad is None else array_of(grad).reshape(-1)
                for y, grad, size in compress(zip(outputs, grads, context.sizes), call.expected[1])
            ]
            arrays += [array_of(x).view(y.dtype) for x, y in zip(residuals, outputs[len(grads) :])]
            found = map(tensor_of, call.passes.backward(arrays, call.number))
        else:
            flat = [grad.reshape(-1) for grad in compress(grads, seeded)]
            pullback = call.function.pullback(wanted, seeded)
            found = iter(_applied(pullback, call.number, [*tensors, *flat]))
        return None, *(next(found) if is_wanted else None for is_wanted in wanted)

    @staticmethod
    def jvp(context: Any, _: None, *tangents: Any) -> tuple[Any, ...]:
        function, moved = context.call.function, tuple(t is not None for t in tangents)
        flat = [tangent.reshape(-1) for tangent in compress(tangents, moved)]
        tensors = [*context.saved_tensors, *flat]
        found = iter(_applied(function.pushforward(moved), context.call.number, tensors))
        return tuple(next(found) if y.is_differentiable else None for y in function.outputs)

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], call: _Call, *tensors: Any) -> Any:
        def run(index: int) -> Any:
            parts = [x if at is None else x.select(at, index) for x, at in zip(tensors, axes[1:])]
            return _applied(call.function, call.number, parts)

        results = tuple(map(torch.stack, zip(*map(run, range(info.batch_size)))))
        return results, (0,) * len(results)
