"""Makes whole a group norm that was exported as an instance norm of [batch, groups, rest].

Left like that, it would merge channels with positions, and so undo the channels-last layout.
"""

from __future__ import annotations

from samediff.graph.reverse import Gradient
from samediff.graph.variable import SDVariable
from samediff.ops.nn.normalization import GroupNorm, InstanceNorm
from samediff.ops.nn.upsampling import repeat_elements
from samediff.transforms.group_norms import group_norm_input
from samediff.transforms.rewriting import Replacement, rewrite


class _SharedGainGroupNorm(GroupNorm):
    """Its gain and bias have one element for each group."""

    def decompose(
        self, x: SDVariable, gain: SDVariable | None = None, bias: SDVariable | None = None
    ) -> SDVariable:
        factors = {0: x.dim(1) // self.groups}
        gain, bias = (None if p is None else repeat_elements(p, factors) for p in (gain, bias))
        return super().decompose(x, gain, bias)


def _ungrouped(
    op: InstanceNorm, x: SDVariable, *parameters: SDVariable
) -> tuple[GroupNorm, SDVariable] | None:
    """The equivalent op, and the images that `x` was reshaped from."""
    if (images := group_norm_input(op, x)) is None:
        return None
    batch, groups, _ = x.dims
    if (
        isinstance(groups, int)
        and groups
        and images.ndim >= 3
        and images.dims[0] == batch
        and images.dims[1] % groups == 0
        and all(getattr(p.type, "shape", None) == (groups,) for p in parameters)
    ):
        return _SharedGainGroupNorm(groups=groups, epsilon=op.epsilon), images
    return None


@rewrite(InstanceNorm)
def _normalise_images(op: InstanceNorm, x: SDVariable, *parameters: SDVariable) -> Replacement:
    if (found := _ungrouped(op, x, *parameters)) is None:
        return None
    norm, images = found
    return norm(images, *parameters).reshape(x.sizes)


@rewrite(Gradient)
def _differentiate_on_images(op: Gradient, *inputs: SDVariable) -> Replacement:
    if not isinstance(op.op, InstanceNorm) or (found := _ungrouped(op.op, *inputs[:-1])) is None:
        return None
    (norm, images), (x, *parameters, grad) = found, inputs
    first, *others = op.replace(op=norm).outputs(images, *parameters, grad.reshape(images.sizes))
    return [first.reshape(x.sizes) if op.wanted[0] else first, *others]


GROUP_NORM_RULES = (_normalise_images, _differentiate_on_images)
