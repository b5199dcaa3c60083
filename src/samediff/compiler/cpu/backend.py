"""Hands each kind of product to its generator, with its operands and its epilogue."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

from samediff.compiler.cpu.depthwise.emitter import (
    DepthwiseConvolution,
    depthwise_gradient_kernel,
    depthwise_kernel,
)
from samediff.compiler.cpu.gemm.blocked import Contraction, can_read_in_place, contraction_kernel
from samediff.compiler.cpu.gemm.small_k import is_shallow, shallow_kernel
from samediff.compiler.cpu.images import Images
from samediff.compiler.cpu.kernel import Kernel
from samediff.compiler.cpu.loops.epilogue import Epilogue
from samediff.compiler.cpu.winograd.convolution import WinogradConvolution, winograd_kernel
from samediff.compiler.cpu.winograd.weight_gradient import (
    WinogradGradient,
    winograd_gradient_kernel,
)
from samediff.compiler.ir.buffers import Buffer, flat_index
from samediff.compiler.ir.expressions import Accumulated, Expr, Load, Store
from samediff.compiler.ir.ops import (
    Depthwise,
    DepthwiseSums,
    RowMajor,
    TiledContract,
    Winograd,
    WinogradSums,
)
from samediff.compiler.passes.elements import (
    Elements,
    Index,
    before_views,
    loop_index,
    loop_symbols,
    through_views,
)
from samediff.compiler.passes.layout import buffer_for
from samediff.compiler.passes.spec_builder import Filler
from samediff.core.sizes import coefficient_of
from samediff.graph.variable import Node, SDVariable


def anchored(filler: Filler, node: Node, anchor: Node, views: Sequence[Node]) -> Buffer:
    """The result of `node`, computed in the epilogue of the product that is its `anchor`."""
    y, product = node.outputs[0], anchor.outputs[0]
    index = filler.slab.index(product.dims)
    result = Accumulated(product.dtype, index)
    elements = Elements(filler.buffers, {product: result})

    def value_at(place: Index) -> Expr:
        return elements.at(y, place) if node is anchor else elements.computed(node, place)

    probe, place = loop_index(y.dims), through_views(index, views)
    order = flat_index(before_views(probe, views), product.dims)
    buffer = buffer_for(y, probe, None if isinstance(node.op, RowMajor) else order)
    buffer = filler.room.holding(buffer)
    statement = Store(y.dtype, buffer, buffer.offset(place), (value_at(place),))
    generate = {Winograd: _winograd, Depthwise: _depthwise, TiledContract: _contraction}
    filler.kernels.append(generate[type(anchor.op)](filler, anchor, Epilogue(result, statement)))
    return buffer


def partial_sums(filler: Filler, node: Node) -> Buffer:
    op, (y,) = node.op, node.outputs
    images, gradients = (_images(filler, x) for x in node.inputs)
    operands = images, gradients, (sums := Buffer.row_major(y.dtype, y.dims))
    if isinstance(op, WinogradSums):
        c = WinogradGradient(op.tile, op.patches, *operands)
        kernel = filler.once(winograd_gradient_kernel, c)
    else:
        strips = cast(DepthwiseSums, op).strips
        kernel = filler.once(depthwise_gradient_kernel, filler.target, strips, *operands)
    filler.kernels.append(kernel)
    return sums


def _images(filler: Filler, x: SDVariable) -> Images:
    index = loop_index(x.dims)
    element, (channel,) = Elements(filler.buffers).at(x, index), loop_symbols(index[-1:])
    if not isinstance(element, Load) or coefficient_of(element.offset, channel) != 1:
        element = Load(x.dtype, filler.row_major(x), flat_index(index, x.dims))
    return Images(element, index, x.dims)


def _winograd(filler: Filler, anchor: Node, epilogue: Epilogue) -> Kernel:
    op, (x, weights, taps) = cast(Winograd, anchor.op), anchor.inputs
    operands = _images(filler, x), filler.row_major(weights), filler.row_major(taps), op.columns
    c = WinogradConvolution(op.tile, op.patches, *operands, epilogue)
    return filler.once(winograd_kernel, c)


def _depthwise(filler: Filler, anchor: Node, epilogue: Epilogue) -> Kernel:
    op, (x, weights) = cast(Depthwise, anchor.op), anchor.inputs
    operands = _images(filler, x), filler.row_major(weights), epilogue
    return filler.once(depthwise_kernel, DepthwiseConvolution(filler.target, op.strips, *operands))


def _contraction(filler: Filler, anchor: Node, epilogue: Epilogue) -> Kernel:
    op, (a, packed) = cast(TiledContract, anchor.op), anchor.inputs
    index = epilogue.result.index
    terms = loop_index(a.dims[a.ndim - op.summed_axes :])
    left = Elements(filler.buffers).at(a, index[:-1] + terms)
    if not can_read_in_place(left, loop_symbols(terms)):
        copy = filler.slab.holding(Buffer.row_major(a.dtype, a.dims))
        filler.fill(copy, filler.slab.index(a.dims), filler.reader(a))
        left = Load(a.dtype, copy, copy.offset(index[:-1] + terms))
    batch, rows = loop_symbols(index[: op.batch_axes]), loop_symbols(index[op.batch_axes : -1])
    (column,) = loop_symbols(index[-1:])
    corner = index[: op.batch_axes] + (0,) * (packed.ndim - op.batch_axes)
    operands = cast(Load, left), cast(Load, Elements(filler.buffers).at(packed, corner))
    c = Contraction(op.tile, batch, rows, loop_symbols(terms), column, *operands, epilogue)
    return filler.once(shallow_kernel if is_shallow(c) else contraction_kernel, c)
