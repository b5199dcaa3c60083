"""Rewrites of a `Contract` that serve every back end."""

from __future__ import annotations

from samediff.compiler.ir.ops import RowMajor
from samediff.core.sizes import product
from samediff.graph.variable import Node, SDVariable
from samediff.ops.primitives.contraction import Contract
from samediff.ops.primitives.shapes import Permute, Reshape


def is_vector_product(op: Contract, b: SDVariable) -> bool:
    """With one column, or a K of 1, no GEMM pays, and a loop nest does better."""
    shared = op.batch_axes + op.summed_axes
    return 1 in (product(b.dims[shared:]), product(b.dims[op.batch_axes : shared]))


def as_reduction(op: Contract, a: SDVariable, b: SDVariable) -> SDVariable:
    batch, shared = op.batch_axes, op.batch_axes + op.summed_axes
    rows = a.ndim - shared
    left = a.reshape([*a.sizes, *[1] * (b.ndim - shared)])
    right = b.reshape([*b.sizes[:batch], *[1] * rows, *b.sizes[batch:]])
    return (left * right).sum(range(batch + rows, a.ndim))


def with_even_k(a: SDVariable) -> SDVariable:
    """Axes that were merged out of order need a copy. Asked for here, it joins their producer."""
    match a.producer:
        case Node(op=Permute() as permute, inputs=[x]):
            return permute(with_even_k(x))
        case Node(op=Reshape(), inputs=[SDVariable(producer=Node(op=Permute())) as x, _]):
            merges = a.ndim - a.dims.count(1) < x.ndim - x.dims.count(1)
            return RowMajor()(a) if merges else a
    return a
