"""Recurrent layers and attention."""

from __future__ import annotations

import typing

from samediff.core.dtypes import BOOL, FLOAT64
from samediff.core.errors import FileError
from samediff.formats.nd4j.table import CUSTOM, OpContext, Translation, alike, translates
from samediff.graph.variable import SDVariable
from samediff.ops.nn.attention import DotProductAttention, MultiHeadAttention
from samediff.ops.nn.recurrent import Activation
from samediff.ops.nn.recurrent_cells import Direction, GruCell, LstmBlockCell, LstmLayer
from samediff.ops.primitives.logic import where

_LAYOUTS = ("TNS", "NTS", "NST", "TNS")
_WITH_ALPHA = {"affine", "leaky_relu", "thresholded_relu", "scaled_tanh", "elu"}
_WITH_BETA = {"affine", "scaled_tanh"}


def _attending(
    op_class: type[DotProductAttention | MultiHeadAttention], mask_slot: int
) -> Translation:
    """ND4J masks by taking 1e9 off a score, so a query that may look nowhere looks everywhere."""

    def translation(context: OpContext, *inputs: SDVariable) -> SDVariable:
        op = op_class(context.i(0))
        if len(inputs) != mask_slot + 1:
            return op(*inputs)
        queries, *others, mask = inputs
        blind = ~mask.cast_to(BOOL).max(-1, keepdims=True)
        if queries.dtype != FLOAT64:  # the scores are then lost in the rounding, and all are equal
            queries = where(blind.expand_dims(range(2, queries.ndim)), 0, queries)
        return op(queries, *others, mask.cast_to(BOOL) | blind)

    return translation


CUSTOM.update(
    dot_product_attention=_attending(DotProductAttention, mask_slot=3),
    gruCell=alike(GruCell),
    lstmBlockCell=alike(LstmBlockCell),
    multi_head_dot_product_attention=_attending(MultiHeadAttention, mask_slot=7),
)


@translates("lstmLayer")
def lstm_layer(
    context: OpContext, x: SDVariable, w: SDVariable, r: SDVariable, *optional: SDVariable
) -> list[SDVariable]:
    present = [context.b(slot) for slot in range(5)]  # bias, lengths, h0, c0, peepholes
    if sum(present) != len(optional):
        raise FileError(f"it names {sum(present)} optional inputs, but has {len(optional)}.")
    kinds = tuple(context.choice(slot, typing.get_args(Activation)) for slot in (2, 3, 4))
    # After the cell's clip come only those parameters that the activations take.
    parameters = (context.t(slot) for slot in range(1, 7))
    alphas, betas = [], []
    for kind in kinds:
        alphas.append(next(parameters) if kind in _WITH_ALPHA else None)
        betas.append(next(parameters) if kind in _WITH_BETA else None)
    layout, direction = context.choice(0, _LAYOUTS), context.choice(1, typing.get_args(Direction))
    op = LstmLayer(layout, direction, kinds, context.t(0, 0) or None, tuple(alphas), tuple(betas))
    supply = iter(optional)
    results = op.outputs(x, w, r, *(next(supply) if is_given else None for is_given in present))
    return [result for slot, result in enumerate(results, 5) if context.b(slot)]
