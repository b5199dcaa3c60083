"""Interleaves the rows of codes, scales and zero points that a file has into panels."""

from __future__ import annotations

from collections.abc import Sequence

from samediff.compiler.cpu.kernel import Kernel, KernelWriter
from samediff.compiler.cpu.packed.formats import Layout
from samediff.compiler.ir.buffers import BYTE, Buffer
from samediff.compiler.ir.ops import Standalone
from samediff.compiler.ir.specs import KernelSpec, Operands
from samediff.compiler.llvm.target import Target
from samediff.core.frozen import frozen
from samediff.core.sizes import Size, ceildiv
from samediff.core.types import TensorType, ValueType
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.variable import SDVariable


@op_dataclass
class Pack(Standalone):
    """[column, byte] codes and [column, block] scales and zero points as [panel, block, byte]."""

    layout: Layout

    def infer(self, codes: TensorType, scales: TensorType, *_: TensorType) -> Sequence[ValueType]:
        columns, blocks = scales.dims
        shape = ceildiv(columns, self.layout.nr), blocks, self.layout.block_bytes
        return [TensorType(BYTE, shape)]

    def spec(self, operands: Operands, result: Buffer, *inputs: SDVariable) -> KernelSpec:
        return PackSpec(self.layout, inputs[0].dims[0], [*map(operands.row_major, inputs)], result)


@frozen(eq=False)
class PackSpec(KernelSpec):
    kind = "packing"

    layout: Layout
    columns: Size
    sources: Sequence[Buffer]
    result: Buffer

    @property
    def work(self) -> Size:
        return self.result.bytes


def emit_pack(target: Target, c: PackSpec) -> Kernel:
    """The last panel is filled up with copies of the last column."""
    k, layout = KernelWriter(target), c.layout
    (panels, blocks, _), (codes, *parameters) = c.result.shape, map(k.pointer, c.sources)
    count = k.size(blocks)
    with k.loop(k.begin, k.end) as panel, k.loop(layout.nr) as lane, k.loop(count) as number:
        source = (panel * layout.nr + lane).min(k.size(c.columns) - 1) * count + number
        block = k.pointer(c.result) + (panel * count + number) * layout.block_bytes
        words = layout.words_in(block)
        with k.loop(layout.words) as word:
            words[word * layout.nr + lane] = codes.of(words.dtype)[source * layout.words + word]
        for rows, place in zip(parameters, (layout.scales_in, layout.zeros_in)):
            place(block)[lane] = rows[source]
    return k.kernel(c, panels)
