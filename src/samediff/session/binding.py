"""Inputs and outputs that are named once, and then read and written by run after run."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from samediff.backends.feeds import handed_over
from samediff.core.dtypes import Array
from samediff.core.errors import ArgumentError, ShapeError, UnknownNameError
from samediff.session.errors import misuse
from samediff.session.values import (
    OrtValue,
    array_text,
    held_by,
    require_cpu,
    tensor_at,
    tensor_in,
    writable,
)

if TYPE_CHECKING:
    from samediff.session.inference import InferenceSession


class IOBinding:
    """What `run_with_iobinding` reads and writes."""

    def __init__(self, session: InferenceSession) -> None:
        self._session = session
        self._input_names = [
            x.name for x in (*session.get_inputs(), *session.get_overridable_initializers())
        ]
        self._feeds: dict[str, Any] = {}
        # The bound outputs, in order, with their latest values.
        self._outputs: dict[str, OrtValue] = {}
        # The memory of those that were given some.
        self._destinations: dict[str, Array] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        """Each run reads what the array holds at the time."""
        if name not in self._input_names:
            raise misuse(UnknownNameError.among("input", name, self._input_names))
        self._feeds[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        """Each run reads what the value holds at the time."""
        self.bind_cpu_input(name, held_by(ortvalue))

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        """Each run reads the memory at this address, which the caller must keep alive."""
        require_cpu(device_type)
        self.bind_cpu_input(name, tensor_at(buffer_ptr, shape, element_type))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Each run writes to the memory at this address, or else makes a new array."""
        require_cpu(device_type)
        if buffer_ptr is None:
            self._outputs[name] = OrtValue(None)
            self._destinations.pop(name, None)
        elif element_type is None or shape is None:
            raise ArgumentError(f"the memory for {name!r} needs an element_type and a shape.")
        else:
            self.bind_ortvalue_output(name, OrtValue(tensor_at(buffer_ptr, shape, element_type)))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        """Each run writes to this value, which may also be bound as an input."""
        self._destinations[name] = array = writable(tensor_in(ortvalue))
        self._outputs[name] = OrtValue(array)

    def get_outputs(self) -> list[OrtValue]:
        """In the order in which they were bound."""
        return list(self._outputs.values())

    def copy_outputs_to_cpu(self) -> list[Any]:
        """Copies, which later runs leave alone."""
        held = map(held_by, self._outputs.values())
        return [handed_over(y) if isinstance(y, np.ndarray) else y for y in held]

    def clear_binding_inputs(self) -> None:
        """Forget the bound inputs."""
        self._feeds.clear()

    def clear_binding_outputs(self) -> None:
        """Forget the bound outputs."""
        self._outputs.clear()
        self._destinations.clear()

    def synchronize_inputs(self) -> None:
        """On the CPU there is nothing to wait for."""

    def synchronize_outputs(self) -> None:
        """On the CPU there is nothing to wait for."""

    def _run(
        self, compute: Callable[[list[str], dict[str, Any], Mapping[str, Array]], list[Any]]
    ) -> None:
        if not self._outputs:
            raise ArgumentError("no output is bound. Call bind_output for each that is wanted.")
        names = list(self._outputs)
        results = dict(zip(names, compute(names, self._feeds, self._destinations)))
        for name, array in self._destinations.items():
            y = OrtValue(results[name]).numpy()
            if (y.dtype, y.shape) != (array.dtype, array.shape):
                found = f"it is {array_text(y)}, but is bound to {array_text(array)}."
                raise ShapeError(found, f"output {name!r}")
        for name, y in results.items():
            if name not in self._destinations:
                self._outputs[name] = OrtValue(y)
            elif y is not self._destinations[name]:
                self._destinations[name][...] = y
