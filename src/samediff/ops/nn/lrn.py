"""Local response normalisation."""

from __future__ import annotations

import numpy as np

from samediff.graph.contract.arguments import b_arg, i_arg, t_arg
from samediff.graph.contract.foreign import Onnx, TensorFlow
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.variable import SDVariable
from samediff.ops.primitives.logic import where
from samediff.ops.primitives.shapes import full_like
from samediff.ops.primitives.windows import place_windows
from samediff.ops.widening import FloatLayer


@op_dataclass(kw_only=True)
class LocalResponseNormalization(FloatLayer):
    """x / (bias + alpha * s) ** beta, where s sums the squares of the channels within `depth`.

    Channels lie along `axis`. With `even`, the window takes one more channel above, as ONNX's
    even sizes do.
    """

    op_name = "lrn"
    onnx_name = "LRN"
    tensorflow_name = "LRN"
    least_arguments = (1, 3)
    runs_in_place = True

    alpha: float = t_arg(1, default=1.0)
    beta: float = t_arg(2, default=0.5)
    bias: float = t_arg(0, default=1.0)
    depth: int = i_arg(0)
    axis: int = i_arg(1, default=-1)
    even: bool = b_arg(0, default=False)

    mappings_for_function = (
        TensorFlow(depth=lambda attrs: attrs.get("depth_radius", 5)),
        Onnx(
            depth=lambda attrs: (attrs.size - 1) // 2,
            even=lambda attrs: attrs.size % 2 == 0,
            alpha=lambda attrs: attrs.get("alpha", 1e-4) / max(attrs.size, 1),
            beta=lambda attrs: attrs.get("beta", 0.75),
            axis=1,
        ),
    )

    def validate(self) -> None:
        self.require_at_least(0, "depth")

    def decompose(self, x: SDVariable) -> SDVariable:
        axis = self.require_axis(self.axis, x.dims)
        below, above = self.depth, self.depth + self.even
        if isinstance(channels := x.dims[axis], int):  # a wider window would add only padding
            below, above = min(below, channels), min(above, channels)
        taps = place_windows(x, [axis], [below + 1 + above], pads=[below, above]).unfold(x)
        if self.alpha <= 0 or not 0 < self.beta <= 1:
            return x * (self.bias + self.alpha * (taps * taps).sum(-1)) ** -self.beta
        # A huge element's window is scaled down by a power of two, so that its squares fit. Those
        # of any other overflow only beside one that is millions of times larger.
        bits = np.finfo(x.dtype).maxexp
        is_huge, small = abs(x) > 2.0 ** (bits // 2 - 24), 2.0 ** -(bits // 2 + 8)
        scale, back = (where(is_huge, full_like(x, small**n), 1) for n in (1, self.beta))
        scaled = taps * scale.expand_dims(-1)
        base = self.bias * scale * scale + self.alpha * (scaled * scaled).sum(-1)
        return x * back * base**-self.beta * back
