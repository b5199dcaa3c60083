"""Rounds activations to integers, in short groups that share a scale."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from samediff.compiler.cpu.kernel import Kernel, KernelWriter
from samediff.compiler.ir.buffers import Buffer
from samediff.compiler.ir.ops import Standalone
from samediff.compiler.ir.specs import KernelSpec, Operands
from samediff.compiler.llvm.bounds_checks import CheckedBuilder
from samediff.compiler.llvm.builder import Function
from samediff.compiler.llvm.target import Target
from samediff.compiler.llvm.values import POINTER, Pointer, Value
from samediff.core.dtypes import FLOAT32, INT32, INT64, DataType
from samediff.core.frozen import frozen
from samediff.core.sizes import Size, product
from samediff.core.types import TensorType, ValueType
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.variable import SDVariable

# Adding this to a small float32 rounds it, and leaves the integer in the low bits.
_ROUNDER = np.float32(1.5 * 2**23)


class Rounding(NamedTuple):
    """A group is `length` codes up to `largest`, their scale, and their scaled sum times `factor`.

    The codes are in the order in which masks take weights out of words with `planes` to a byte.
    """

    length: int
    dtype: DataType
    largest: int
    planes: int = 1
    factor: int = 0

    @property
    def words(self) -> int:
        return self.length * self.dtype.itemsize // 4 + 2

    def scale_and_sum(self, group: Pointer) -> Pointer:
        return (group + (self.words - 2)).of(FLOAT32)


def rounded_shares(x: Value, largest: int) -> tuple[Value, Value]:
    """The lanes as int32 of which the largest has this size, and the size that it had."""
    # As bits, a NaN is the largest. It then spreads through the scale, as an infinity does.
    size = (x.bits_as(INT32) & 0x7FFFFFFF).reduced(Value.max).bits_as(FLOAT32)
    shifted = (x / size.eq(0).select(1, size)).multiply_add(largest, float(_ROUNDER))
    return shifted.bits_as(INT32) - int(_ROUNDER.view(INT32)), size


@op_dataclass
class RoundRows(Standalone):
    """[*rows, K] floats as [row, group, word]."""

    rounding: Rounding

    def infer(self, x: TensorType) -> Sequence[ValueType]:
        shape = product(x.dims[:-1]), x.dims[-1] // self.rounding.length, self.rounding.words
        return [TensorType(INT32, shape)]

    def spec(self, operands: Operands, result: Buffer, x: SDVariable) -> KernelSpec:
        return RoundRowsSpec(self, operands.row_major(x), result)


@frozen(eq=False)
class RoundRowsSpec(KernelSpec):
    kind = "rounding"

    op: RoundRows
    x: Buffer
    result: Buffer

    @property
    def work(self) -> Size:
        return 4 * product(self.x.shape)


def emit_round_rows(target: Target, c: RoundRowsSpec) -> Kernel:
    k, (rows, groups, _), rounding = KernelWriter(target), c.result.shape, c.op.rounding
    first, count = k.begin * k.size(groups), (k.end - k.begin) * k.size(groups)
    places = k.pointer(c.x) + first * rounding.length, k.pointer(c.result) + first * rounding.words
    k.call(_round_groups(target, rounding), [*places, count])
    return k.kernel(c, rows)


@functools.cache
def _round_groups(target: Target, rounding: Rounding) -> Function:
    k, (length, dtype, largest, planes, factor) = (
        CheckedBuilder(target, POINTER, POINTER, INT64),
        rounding,
    )
    floats, groups = map(Pointer, k.parameters, (FLOAT32, INT32))
    order = np.arange(length).reshape(-1, 4, planes).transpose(0, 2, 1).ravel().tolist()
    with k.loop(k.parameters[2]) as number:
        codes, size = rounded_shares((floats + number * length).load(length), largest)
        group, scale = groups + number * rounding.words, size * (1 / largest)
        group.of(dtype).store(codes.convert(dtype).shuffle(order))
        tail = rounding.scale_and_sum(group)
        tail[0], tail[1] = scale, (codes.reduced(Value.__add__) * factor).convert(FLOAT32) * scale
    return k.finish()
