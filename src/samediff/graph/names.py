"""A table of uniquely named things."""

from collections.abc import Container
from typing import TypeVar

from samediff.core.errors import GraphError

T = TypeVar("T")


class Names(dict[str, T]):
    """A dictionary that also generates names: `add`, `add_1`, `add_2`, ..."""

    def __init__(self, kind: str) -> None:
        super().__init__()
        self._kind = kind
        self._counts: dict[str, int] = {}
        self.reserved: set[str] = set()

    def unused(self, base: str, also_taken: Container[str] = (), outputs: int = 0) -> str:
        """A free name that also leaves `name:0`, `name:1`, ... free for so many `outputs`."""
        name = base
        while name in self or name in also_taken or self._is_spoken_for(name, outputs):
            count = self._counts[base] = self._counts.get(base, 0) + 1
            name = f"{base}_{count}"
        return name

    def _is_spoken_for(self, name: str, outputs: int) -> bool:
        for i in range(outputs):
            if (output := f"{name}:{i}") in self or output in self.reserved:
                return True
        return name in self.reserved

    def require_unused(self, name: str) -> None:
        if name in self:
            raise GraphError(f"a {self._kind} is already named {name!r}. Choose another name.")
