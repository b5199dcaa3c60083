"""The kernel that overwrites weights: with all their new values, or with none."""

from __future__ import annotations

from collections.abc import Sequence

from samediff.compiler.ir.buffers import Buffer
from samediff.compiler.ir.expressions import (
    Constant,
    Expr,
    Guarded,
    Indexed,
    Load,
    Store,
    extent,
    walk,
)
from samediff.compiler.ir.indexing import Index, loop_index, loop_symbols
from samediff.compiler.ir.specs import LoopSpec
from samediff.compiler.passes.elements import Elements
from samediff.compiler.passes.spec_builder import SpecBuilder
from samediff.core.dtypes import BOOL
from samediff.graph.variable import SDVariable


def commit_spec(
    builder: SpecBuilder, pairs: Sequence[tuple[SDVariable, SDVariable]], changing: set[Buffer]
) -> LoopSpec:
    """The kernel that overwrites stored values, once the builder's have run."""
    index, elements = loop_index(pairs[0][0].dims), Elements(builder.buffers)
    stores = []
    own = {builder.buffers[stored]: builder.buffers[stored].offset(index) for stored, _ in pairs}
    can_fail = not _tried_first(builder, [elements.at(new, index) for _, new in pairs], index)
    for stored, new in pairs:
        buffer, value = builder.buffers[stored], elements.at(new, index)
        loads = [x for x in walk([value]) if isinstance(x, Load) and x.buffer.owner in changing]
        if can_fail or any(own.get(load.buffer.owner) != load.offset for load in loads):
            # It reads what may be overwritten by then, so it is computed beforehand.
            builder.fill(copy := Buffer.row_major(new.dtype, new.dims), index, builder.reader(new))
            value = Load(new.dtype, copy, copy.offset(index))
        stores.append(Store(stored.dtype, buffer, own[buffer], (value,)))
    return LoopSpec(loop_symbols(index), stores)


def _tried_first(builder: SpecBuilder, values: Sequence[Expr], index: Index) -> bool:
    """Add kernels that fail if an index from data in `values` would, if that is easily done."""
    parts = list(walk(values))
    lookups = [x for x in parts if isinstance(x, Indexed)]
    inner = {symbol for x in parts for symbol in x.binds}
    is_guarded = any(isinstance(x, Guarded) for x in parts)
    if any(is_guarded or inner & (x.index.symbols | x.size.symbols) for x in lookups):
        return False
    for x in lookups:
        trial = Indexed(BOOL, x.symbol, x.index, x.size, Constant(BOOL, True))
        axes = [s for s in loop_symbols(index) if s in trial.symbols]
        flags = Buffer.row_major(BOOL, tuple(map(extent, axes)))
        store = Store(BOOL, flags, flags.offset([s.size for s in axes]), (trial,))
        builder.specs.append(LoopSpec(axes, [store]))
    return True
