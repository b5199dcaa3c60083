"""The primitives that move, pick and sum elements."""

import numpy as np
from ops.harness import case, checks, integers, normal

from samediff.ops.primitives.contraction import Contract
from samediff.ops.primitives.gather_scatter import Gather, NonZero
from samediff.ops.primitives.slicing import Slice

CASES = [
    case(Slice((1, 1)), [normal(4, 6), (1, 2), (2, 3)], lambda x, *_: x[1:3, 2:5]),
    case(Slice((-2, 3)), [normal(4, 6), (3, 1), (2, 2)], lambda x, *_: x[::-2, 1::3]),
    case(
        Gather(2, 1),
        [normal(2, 3, 5), integers(-5, 5, 2, 4)],
        lambda x, i: np.take_along_axis(x, i[:, None], 2),
    ),
    case(
        Contract(1, 2),
        [normal(2, 3, 4, 5), normal(2, 4, 5, 7)],
        lambda a, b: np.einsum("bijk,bjkl->bil", a, b),
    ),
    case(NonZero(), [integers(0, 2, 3, 5)], np.argwhere),
]
TestCases = checks(CASES)
