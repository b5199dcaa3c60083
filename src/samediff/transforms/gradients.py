"""Gradients as users ask for them: of losses, or of outputs with cotangents."""

from collections.abc import Iterable, Sequence

from samediff.core.errors import GradientError
from samediff.graph.reverse import backpropagate, or_zeros
from samediff.graph.variable import SDVariable
from samediff.ops.primitives.shapes import full_like, shape_of


def gradients(
    losses: Iterable[SDVariable],
    wrt: Sequence[SDVariable],
    cotangents: Iterable[tuple[SDVariable, SDVariable]] = (),
) -> list[SDVariable]:
    """For each of `wrt`, the gradient of the `losses` plus each output times its cotangent.

    The nodes that compute them are added to the graph. Where nothing depends on one, it is zeros.
    """
    losses, cotangents = list(losses), list(cotangents)
    require_floats([*losses, *wrt, *(output for output, _ in cotangents)])
    seeds = [(loss, full_like(loss, 1)) for loss in losses]
    seeds += [(y, g if g.shape == y.shape else g.broadcast_to(shape_of(y))) for y, g in cotangents]
    return list(map(or_zeros, backpropagate(seeds, wrt), wrt))


def require_floats(variables: Iterable[SDVariable]) -> None:
    for variable in variables:
        if not variable.is_differentiable:
            raise GradientError(
                f"{variable.name!r} is {variable.type}, and only floats have gradients. "
                "Leave it out, or use a float that it is computed from."
            )
