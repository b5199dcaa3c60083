"""The logarithm of the gamma function, and its derivatives. ONNX has none, so they are series.

Stirling's series is exact to float64 for large arguments. The recurrence carries that to all
positive ones, and the reflection formula to the others.
"""

from __future__ import annotations

import math

from numpy.polynomial import Polynomial

from samediff.core.dtypes import FLOAT64
from samediff.formats.onnx.export.exporters.elementwise import polynomial
from samediff.formats.onnx.export.native import Exported, NotExportableError, exporter
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.variable import SDVariable
from samediff.ops.math.special import Digamma, LogGamma, Polygamma
from samediff.ops.primitives.arithmetic import Round
from samediff.ops.primitives.logic import where
from samediff.ops.primitives.transcendental import Cos, Sin, log

_SHIFT = 12
_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730, 14: 7 / 6}
_HIGHEST_ORDER = 20


@exporter(LogGamma)
def log_gamma(op: DynamicCustomOp, x: SDVariable) -> Exported:
    z, angle = _reflected(x)
    large = z + _SHIFT
    series = polynomial([b / (k * (k - 1)) for k, b in _BERNOULLI.items()], 1 / (large * large))
    y = (large - 0.5) * log(large) - large + series / large + math.log(2 * math.pi) / 2
    y -= sum(log(z + step) for step in range(_SHIFT))
    y = where(x < 0, log(math.pi / abs(Sin()(angle))) - y, y)
    y = where(x.eq(1) | x.eq(2), 0, y)
    return where(z.eq(math.inf), x.cast_to(FLOAT64), y).cast_to(x.dtype)


@exporter(Digamma)
def digamma(op: DynamicCustomOp, x: SDVariable) -> Exported:
    return _polygamma(0, x)


@exporter(Polygamma)
def polygamma(op: DynamicCustomOp, n: SDVariable, x: SDVariable) -> Exported:
    order = n.tensor_type.constant
    if order is None or order.ndim or order.item() not in range(_HIGHEST_ORDER + 1):
        raise NotExportableError(f"its order must be one constant, from 0 to {_HIGHEST_ORDER}")
    return _polygamma(int(order.item()), x)


def _polygamma(n: int, x: SDVariable) -> SDVariable:
    z, angle = _reflected(x)
    inverse, factorial = 1 / (z + _SHIFT), math.factorial
    terms = [b * factorial(k + n - 1) / factorial(k) for k, b in _BERNOULLI.items()]
    y = inverse**n * float(factorial(n - 1)) if n else log(inverse)
    y += inverse ** (n + 1) * (factorial(n) / 2 + inverse * polynomial(terms, inverse * inverse))
    y += float(factorial(n)) * sum((1 / (z + step)) ** (n + 1) for step in range(_SHIFT))
    # Each derivative of pi * cot(pi * x) is a polynomial in that cotangent.
    reflection = Polynomial([0, math.pi])
    for _ in range(n):
        reflection = reflection.deriv() * Polynomial([-math.pi, 0, -math.pi])
    mirrored = -y - polynomial(reflection.coef.astype(float).tolist(), Cos()(angle) / Sin()(angle))
    at_poles = where(angle.eq(0), math.inf * (-1) ** (n + 1) if n else math.nan, mirrored)
    return where(x < 0, at_poles, y if n % 2 else -y).cast_to(x.dtype)


def _reflected(x: SDVariable) -> tuple[SDVariable, SDVariable]:
    """In float64: x, or 1 - x where it is negative; and pi * x, less whole half turns."""
    wide = x.cast_to(FLOAT64)
    return where(wide < 0, 1 - wide, wide), math.pi * (wide - Round()(wide))
