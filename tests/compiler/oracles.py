"""What the kernels should give, worked out plainly."""

import numpy as np


def convolved(x, w, strides, dilations, pads, groups):
    """A convolution in float64, tap by tap."""
    rank = x.ndim - 2
    x = np.pad(x.astype(np.float64), [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:])])
    reach = [(k - 1) * d for k, d in zip(w.shape[2:], dilations)]
    total = 0
    for tap in np.ndindex(w.shape[2:]):
        spans = zip(tap, dilations, x.shape[2:], reach, strides)
        part = x[(..., *(slice(t * d, t * d + n - r, s) for t, d, n, r, s in spans))]
        pieces = zip(np.split(part, groups, 1), np.split(w[(..., *tap)], groups))
        total = total + np.concatenate(
            [np.einsum("nc...,kc->nk...", *p, optimize=True) for p in pieces], 1
        )
    return total
