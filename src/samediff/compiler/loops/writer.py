"""What the code of an expression needs from the kernel that it is part of."""

from __future__ import annotations

from collections.abc import Mapping

from samediff.compiler.ir.buffers import Buffer
from samediff.compiler.llvm.bounds_checks import CheckedBuilder
from samediff.compiler.llvm.sizes import size_value
from samediff.compiler.llvm.values import Pointer, Value
from samediff.core.dtypes import INT64, DataType
from samediff.core.sizes import Atom, Size, Symbol


class SpecWriter(CheckedBuilder):
    """Buffers and sizes become arguments as they are first used.

    No name or address gets into the text, so equal kernels are compiled once.
    """

    def size(self, size: Size, bindings: Mapping[Symbol, Value] | None = None) -> Value:
        return size_value(self, size, bindings or {}, lambda atom: self._argument(atom, INT64))

    def pointer(self, buffer: Buffer) -> Pointer:
        raise NotImplementedError

    def fail(self) -> None:
        """End the run once this kernel is done."""
        raise NotImplementedError

    def _argument(self, key: Buffer | Atom, dtype: DataType) -> Value:
        raise NotImplementedError
