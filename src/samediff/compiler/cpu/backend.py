"""The CPU back end: the rules that choose its kernels, and the emitter of each kind of spec."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from samediff.compiler.cpu.attention.few_queries import (
    FewQueriesSpec,
    JoinPartsSpec,
    emit_few_queries,
    emit_join_parts,
)
from samediff.compiler.cpu.attention.lowering import lower_attention
from samediff.compiler.cpu.attention.many_queries import ManyQueriesSpec, emit_many_queries
from samediff.compiler.cpu.attention.recognition import ATTENTION_ENDS
from samediff.compiler.cpu.attention.tiled import emit_tiled
from samediff.compiler.cpu.depthwise.emitter import (
    DepthwiseGradientSpec,
    DepthwiseSpec,
    emit_depthwise,
    emit_depthwise_gradient,
)
from samediff.compiler.cpu.depthwise.lowering import (
    lower_depthwise,
    lower_to_few_channels,
    lower_transposed_depthwise,
)
from samediff.compiler.cpu.depthwise.narrow import NarrowSpec, emit_narrow
from samediff.compiler.cpu.gemm.blocked import emit_blocked_gemm
from samediff.compiler.cpu.gemm.convolutions import lower_narrow_convolution, lower_to_implicit_gemm
from samediff.compiler.cpu.gemm.inner_loop import micro_kernel
from samediff.compiler.cpu.gemm.lowering import lower_contraction
from samediff.compiler.cpu.gemm.micro_kernels import MicroTile, micro_kernels_for
from samediff.compiler.cpu.gemm.small_k import emit_small_k_gemm
from samediff.compiler.cpu.gemm.spec import BlockedGemmSpec, SmallKGemmSpec
from samediff.compiler.cpu.integer.gemm import IntegerGemmSpec, emit_integer_gemm
from samediff.compiler.cpu.integer.lowering import lower_integer_convolution, lower_integer_matmul
from samediff.compiler.cpu.integer.winograd import IntegerWinogradSpec, emit_integer_winograd
from samediff.compiler.cpu.kernel import Kernel, Launch
from samediff.compiler.cpu.loops.copying import emit_plain_copy
from samediff.compiler.cpu.loops.emitter import emit_loops
from samediff.compiler.cpu.loops.lowering import reduce_in_blocks, share_out_reduction
from samediff.compiler.cpu.loops.operations import has_machine_code
from samediff.compiler.cpu.packed.lowering import PackedProducts
from samediff.compiler.cpu.packed.packing import PackSpec, emit_pack
from samediff.compiler.cpu.packed.products import (
    PackedGemmSpec,
    PackedGemvSpec,
    emit_packed_gemm,
    emit_packed_gemv,
)
from samediff.compiler.cpu.packed.rounding import RoundRowsSpec, emit_round_rows
from samediff.compiler.cpu.trees.emitter import TreesSpec, emit_trees
from samediff.compiler.cpu.trees.lowering import lower_trees
from samediff.compiler.cpu.winograd.convolution import WinogradSpec, emit_winograd
from samediff.compiler.cpu.winograd.lowering import lower_to_winograd
from samediff.compiler.cpu.winograd.weight_gradient import (
    WinogradGradientSpec,
    emit_winograd_gradient,
)
from samediff.compiler.ir.buffers import Buffer
from samediff.compiler.ir.specs import InTurn, KernelSpec, LoopSpec, TiledSpec, Variants
from samediff.compiler.ir.steps import Compute, Step
from samediff.compiler.llvm.builder import Function
from samediff.compiler.llvm.storage import is_native
from samediff.compiler.llvm.target import Target
from samediff.core.dtypes import FLOAT32, DataType
from samediff.core.frozen import frozen
from samediff.core.sizes import bounds
from samediff.ops.nn.convolution import Convolve, ConvolveStridedTransposed, ConvolveWeightGradient
from samediff.ops.nn.quantization import IntegerConvolution, IntegerMatMul
from samediff.ops.primitives.contraction import Contract
from samediff.ops.primitives.elementwise import Elementwise
from samediff.transforms.rewriting import Rule

# Such a kernel of the preparation runs for less time than optimising it would take.
_MOST_BRIEF_WORK = 2**19

EMITTERS: dict[type[KernelSpec], Callable[[Target, Any], Kernel]] = {
    LoopSpec: emit_loops,
    BlockedGemmSpec: emit_blocked_gemm,
    SmallKGemmSpec: emit_small_k_gemm,
    PackSpec: emit_pack,
    RoundRowsSpec: emit_round_rows,
    PackedGemvSpec: emit_packed_gemv,
    PackedGemmSpec: emit_packed_gemm,
    WinogradSpec: emit_winograd,
    WinogradGradientSpec: emit_winograd_gradient,
    IntegerGemmSpec: emit_integer_gemm,
    IntegerWinogradSpec: emit_integer_winograd,
    DepthwiseSpec: emit_depthwise,
    NarrowSpec: emit_narrow,
    DepthwiseGradientSpec: emit_depthwise_gradient,
    ManyQueriesSpec: emit_many_queries,
    FewQueriesSpec: emit_few_queries,
    JoinPartsSpec: emit_join_parts,
    TreesSpec: emit_trees,
}


@frozen
class CpuBackend:
    target: Target

    def rules(self, training: bool) -> Sequence[Rule]:
        """For each op, the first that accepts it chooses the kernel."""
        target, convolutions = self.target, (Convolve, ConvolveWeightGradient)
        return [
            share_out_reduction,
            reduce_in_blocks,
            Rule(ATTENTION_ENDS, functools.partial(lower_attention, target, training)),
            lower_trees,
            Rule((IntegerMatMul,), functools.partial(lower_integer_matmul, target)),
            Rule((IntegerConvolution,), functools.partial(lower_integer_convolution, target)),
            Rule(convolutions, functools.partial(lower_to_winograd, target, training)),
            Rule(convolutions, functools.partial(lower_depthwise, target)),
            Rule(
                (ConvolveStridedTransposed,), functools.partial(lower_transposed_depthwise, target)
            ),
            Rule(convolutions, functools.partial(lower_to_few_channels, target)),
            Rule((Convolve,), functools.partial(lower_narrow_convolution, target)),
            Rule(convolutions, functools.partial(lower_to_implicit_gemm, target)),
            *PackedProducts(target, training).rules,
            Rule((Contract,), functools.partial(lower_contraction, target)),
        ]

    def holds(self, dtype: DataType) -> bool:
        return is_native(dtype)

    def computes(self, op: Elementwise, dtype: DataType) -> bool:
        return has_machine_code(op, dtype)

    def usual_micro_kernel(self) -> Function:
        """Nearly every network calls it, so it is known before one is lowered."""
        micro = MicroTile(self.target, micro_kernels_for(self.target, FLOAT32)[0], vectors=2)
        return micro_kernel(micro, "adjacent", micro.vectors)

    def emitter(self) -> Callable[[Compute], Sequence[Step]]:
        return _Emitter(self.target).launches


class _Emitter:
    """Writes a kernel once, however many layers of a network repeat it."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._written: dict[Hashable, tuple[list[Kernel], list[Buffer]]] = {}

    def launches(self, step: Compute) -> list[Launch]:
        substitutes = dict(zip(step.spec.buffers, step.buffers))
        is_brief = step.prepares and bounds(step.spec.work)[1] <= _MOST_BRIEF_WORK
        written = self._quickly_compiled(step.spec) if is_brief else self._kernels(step.spec)
        kernels = (_on(kernel, substitutes) for kernel in written)
        return [Launch(x, step.origin, step.continues or i > 0) for i, x in enumerate(kernels)]

    def _quickly_compiled(self, spec: KernelSpec) -> list[Kernel]:
        if (copy := emit_plain_copy(self._target, spec)) is not None:
            return [copy]
        kernels = self._kernels(spec)
        return [replace(x, function=replace(x.function, optimise=False)) for x in kernels]

    def _kernels(self, spec: KernelSpec) -> list[Kernel]:
        key, buffers = spec.outline
        if key not in self._written:
            self._written[key] = self._emitted(spec), buffers
        kernels, earlier = self._written[key]
        return [_on(kernel, dict(zip(earlier, buffers)), renews=True) for kernel in kernels]

    def _emitted(self, spec: KernelSpec) -> list[Kernel]:
        if isinstance(spec, Variants):
            return [x.times(taken) for each, taken in spec.choices for x in self._kernels(each)]
        if isinstance(spec, InTurn):
            return [kernel for stage in spec.stages for kernel in self._kernels(stage)]
        if isinstance(spec, TiledSpec):
            stages = [kernel for stage in spec.stages for kernel in self._kernels(stage)]
            return [emit_tiled(self._target, spec, stages)]
        return [EMITTERS[type(spec)](self._target, spec)]


def _on(kernel: Kernel, others: Mapping[Buffer, Buffer], renews: bool = False) -> Kernel:
    """The same code on other buffers. The rest are scratch, which it `renews` for each launch."""

    def counterpart(x: Buffer) -> Buffer:
        return others.get(x) or (replace(x) if renews else x)

    arguments = (counterpart(x) if isinstance(x, Buffer) else x for x in kernel.arguments)
    return replace(kernel, arguments=tuple(arguments))
