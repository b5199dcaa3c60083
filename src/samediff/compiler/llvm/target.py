"""The machine that code is written for, as data."""

from __future__ import annotations

from dataclasses import replace

from samediff.core.dtypes import DataType
from samediff.core.frozen import frozen
from samediff.core.lazy import lazy

CACHE_LINE = 64


@frozen
class Target:
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int
    # Those of LLVM's features by which micro-kernels are chosen.
    extensions: tuple[str, ...] = ()
    # A core's data caches. These are the smallest in use, and blocks sized for them do well on all.
    l1_bytes: int = 32 * 1024
    l2_bytes: int = 512 * 1024
    # Whether kernels check their loads and stores.
    checks: bool = False

    @lazy
    def unchecked(self) -> Target:
        return replace(self, checks=False)

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    def lanes(self, dtype: DataType) -> int:
        """How many of these fill a register. Narrow types are widened to 32 bits in most uses."""
        return self.vector_bytes // max(dtype.itemsize, 4)
