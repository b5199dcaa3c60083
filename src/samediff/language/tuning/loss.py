"""A decoder's graph as it is trained: without a past, and ending in the next token's loss.

The logits of a batch are larger than all else that a step keeps. So a loop takes the tokens that
count a tile at a time through the head, the loss and back, and only their gradients remain.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from samediff.core.dtypes import FLOAT32, is_float
from samediff.graph.graph import Graph, sources_of
from samediff.graph.reverse import backpropagate, or_zeros
from samediff.graph.subgraph import Subgraph, SubgraphStep
from samediff.graph.variable import SDVariable, VariableType
from samediff.language.signature import KEPT_LOGITS, Signature
from samediff.ops.control.conditional import If
from samediff.ops.control.loop import build_while
from samediff.ops.nn.losses import SparseSoftmaxCrossEntropy
from samediff.ops.primitives.arithmetic import minimum
from samediff.ops.primitives.gather_scatter import Gather, NonZero, Scatter
from samediff.ops.primitives.shapes import Identity, full_like, stop_gradient, zeros_like
from samediff.ops.primitives.slicing import narrow
from samediff.ops.tensors.creation import iota
from samediff.training.adapters.layers import add_step, quantized_use
from samediff.training.adapters.ops import LowRankUpdate
from samediff.training.layers import contraction_in
from samediff.transforms.copying import copy_into
from samediff.transforms.idioms import with_idioms_replaced

IDS, COUNTS, LOSS = "token_ids", "token_counts", "next_token_loss"

# Enough rows for the head's weights to be read at little cost beside its arithmetic.
_TILE_TOKENS = 128


def build_loss(target: Graph, model: Graph, signature: Signature) -> None:
    """Give an empty graph the inputs `IDS` and `COUNTS`, and `LOSS`. It shares the weights.

    Padding comes at the end, where a causal model never looks, so the mask is all ones.
    """
    sources = sources_of([model[signature.logits]])
    copies = copy_into(target, [x for x in sources if x.weight])
    ids = target.placeholder(IDS, ("batch", "tokens"), "int64")
    counts = target.placeholder(COUNTS, ("batch", "tokens"), "bool")[:, 1:]
    fed = _without_past(model, signature, ids[:, :-1])

    def apply(step: SubgraphStep, xs: list[SDVariable]) -> Sequence[SDVariable]:
        if isinstance(step.op, If) and (taken := xs[0].tensor_type.constant) is not None:
            return step.op.branch(bool(taken.item())).replay(xs[1:], apply)
        return add_step(target, step, xs)

    body = Subgraph.between(sources, [model[signature.logits]])
    (logits,) = body.replay([copies[x] if x.weight else fed[x.name] for x in sources], apply)
    total = _token_losses(logits, ids[:, 1:], counts).sum()
    target.outputs = [(total / counts.cast_to(FLOAT32).sum()).rename(LOSS)]


def head_input(logits: SDVariable) -> SDVariable:
    """The hidden states that the last layer turns into `logits`, or those if there is none."""
    x = logits
    while (node := x.producer) is not None and node.inputs:
        if isinstance(node.op, LowRankUpdate):
            x = node.inputs[0]
        elif (use := quantized_use(node)) or contraction_in(node):
            hidden = use.x if use else node.inputs[0]
            is_whole = all(y.weight or y is hidden for y in sources_of([logits], given=[hidden]))
            is_by_token = len(hidden.shape or "any") == 3 and is_float(hidden.dtype)
            return hidden if is_whole and is_by_token else logits
        else:
            x = next((y for y in node.inputs if y.producer and y.shape != ()), node.inputs[0])
    return logits


def head_weights(logits: SDVariable) -> list[SDVariable]:
    hidden = head_input(logits)
    return [x for x in sources_of([logits], given=[hidden]) if x.weight]


def _without_past(model: Graph, signature: Signature, ids: SDVariable) -> dict[str, SDVariable]:
    """What stands for each input, when the ids are the whole text."""
    graph = ids.graph
    fed: dict[str, SDVariable] = {}
    for name, (dtype, rank) in signature.inputs.items():
        if name == signature.ids:
            fed[name] = ids.cast_to(dtype)
        elif name == signature.mask:
            fed[name] = full_like(ids, 1).cast_to(dtype)
        elif name == signature.positions:
            fed[name] = iota(ids.dim(1), ids).broadcast_to(ids.sizes).cast_to(dtype)
        elif name == signature.cache_switch or name in KEPT_LOGITS:  # of which 0 keeps all
            fed[name] = graph.literal(np.zeros((1,) * rank, dtype))
        elif name in signature.zeros:
            fed[name] = zeros_like(ids).cast_to(dtype)
    for state in signature.states:
        sizes = [ids.dim(0) if size is None else size for size in state.empty_shape]
        fed[state.past] = graph.literal(0, state.dtype).broadcast_to(sizes)
    return fed


def _token_losses(logits: SDVariable, labels: SDVariable, counts: SDVariable) -> SDVariable:
    """[batch, length], and 0 where a token does not count."""
    graph, hidden, stored = logits.graph, head_input(logits), head_weights(logits)
    head = Subgraph.between(*with_idioms_replaced([hidden, *stored], [logits]))
    trained = [w for w in stored if w.variable_type is VariableType.VARIABLE]
    states = hidden.reshape([counts.dim(0) * counts.dim(1), hidden.dim(-1)])
    fixed = {x: stop_gradient(x) for x in (states, *trained)}
    places = NonZero()(counts.reshape(-1)).reshape(-1)
    count, labels = graph.literal(0) + places.dim(0), labels.reshape(-1)

    def tile(start: SDVariable, losses: SDVariable, *sums: SDVariable) -> list[SDVariable]:
        at = narrow(places, 0, start, minimum(count - start, _TILE_TOKENS))
        rows, copies = Gather()(fixed[states], at), {w: Identity()(fixed[w]) for w in trained}
        (scores,) = head.inline(graph, [rows.expand_dims(0), *(copies.get(w, w) for w in stored)])
        scores = scores.squeeze(0).cast_to(FLOAT32)
        found = SparseSoftmaxCrossEntropy()(Gather()(labels, at), scores)
        wrt = [rows, *copies.values()]
        grads = backpropagate([(found, full_like(found, 1))], wrt, given=wrt)
        of_rows, *of_weights = (or_zeros(g, x).cast_to(FLOAT32) for g, x in zip(grads, wrt))
        return [
            start + _TILE_TOKENS < count,
            start + _TILE_TOKENS,
            Scatter()(losses, at, found),
            Scatter()(sums[0], at, of_rows),
            *(total + grad for total, grad in zip(sums[1:], of_weights)),
        ]

    nothing = [full_like(x.cast_to(FLOAT32), 0) for x in (labels, *fixed.values())]
    _, losses, *grads = build_while(count > 0, [graph.literal(0), *nothing], tile)
    # Each of these is zero, and has the gradient that the loop found.
    of_states, *of_weights = (
        (x - fixed[x]).cast_to(FLOAT32) * stop_gradient(grad) for x, grad in zip(fixed, grads)
    )
    losses = (stop_gradient(losses) + of_states.sum(-1)).reshape(counts.sizes)
    for term in of_weights:
        losses += counts.cast_to(FLOAT32) * (term.sum() / count.cast_to(FLOAT32))
    return losses
