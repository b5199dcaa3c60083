"""How a graph is to be run."""

import typing
from dataclasses import dataclass
from typing import Literal, TypeAlias

from samediff.core.errors import ArgumentError, UnsupportedError, quoted

BackendName: TypeAlias = Literal["compiled", "reference"]
Precision: TypeAlias = Literal["float32", "bfloat16_3x", "bfloat16"]


@dataclass(frozen=True)
class Options:
    """`precision` is a permission: without the hardware for a lower one, float32 runs."""

    backend: BackendName = "compiled"
    threads: int | None = None
    precision: Precision = "float32"
    device: str = "cpu"

    def __post_init__(self) -> None:
        for name, choices in (("backend", BackendName), ("precision", Precision)):
            if (value := getattr(self, name)) not in typing.get_args(choices):
                raise ArgumentError(
                    f"{name} cannot be {value!r}. Use {quoted(typing.get_args(choices))}."
                )
        if self.threads is not None and not (isinstance(self.threads, int) and self.threads > 0):
            raise ArgumentError(
                f"threads cannot be {self.threads!r}. Use 1 or more, or None for all."
            )
        if self.device != "cpu":
            raise UnsupportedError(f"device {self.device!r} is not supported. Use device='cpu'.")
