"""Special functions and the Fourier transform, against formulas that do without SciPy's."""

import math
import statistics

import numpy as np
import scipy.special
from ops.harness import case, checks, normal, positive, uniform
from scipy.integrate import quad

from samediff.ops.math import special
from samediff.ops.math.fourier import Fourier


@np.vectorize
def lower_gamma(a, x):
    return quad(lambda t: t ** (a - 1) * math.exp(-t), 0, x)[0] / math.gamma(a)


@np.vectorize
def lower_gamma_derivative(a, x):
    weighted = quad(lambda t: math.log(t) * t ** (a - 1) * math.exp(-t), 0, x)[0]
    return weighted / math.gamma(a) - lower_gamma(a, x) * digamma(a)


@np.vectorize
def incomplete_beta(a, b, x):
    def mass(end):
        return quad(lambda t: t ** (a - 1) * (1 - t) ** (b - 1), 0, end)[0]

    return mass(x) / mass(1)


@np.vectorize
def bessel(order, x):
    """The power series."""
    return sum(
        (x / 2) ** (2 * k + order) / float(math.factorial(k) * math.factorial(k + order))
        for k in range(20)
    )


@np.vectorize
def digamma(x):
    return quad(lambda t: (1 - t ** (x - 1)) / (1 - t), 0, 1)[0] - np.euler_gamma


@np.vectorize
def zeta(x, q):
    """Ten thousand terms, and the integral of the rest."""
    return ((q + np.arange(10_000)) ** -x).sum() + (q + 9_999.5) ** (1 - x) / (x - 1)


def transformed(x, sign):
    steps = np.arange(len(x))
    y = np.exp(sign * 2j * np.pi * np.outer(steps, steps) / len(x)) @ (x @ [1, 1j])
    return np.stack([y.real, y.imag], -1)


quantile = np.vectorize(statistics.NormalDist().inv_cdf)

# A derivative in a parameter is a difference quotient, which has no derivative of its own.
CASES = [
    case("math.lgamma", [positive(3, 4)], scipy.special.gammaln),
    case("math.digamma", [positive(3, 4)], scipy.special.psi),
    case(special.BesselI0(), [normal(7)], lambda x: bessel(0, x)),
    case(special.BesselI1(), [normal(7)], lambda x: bessel(1, x)),
    case(special.ScaledBesselI0(), [normal(7)], lambda x: bessel(0, x) * np.exp(-abs(x))),
    case(special.ScaledBesselI1(), [normal(7)], lambda x: bessel(1, x) * np.exp(-abs(x))),
    case(special.LogGamma(), [positive(7)], np.vectorize(math.lgamma)),
    case(special.Digamma(), [1 + positive(7)], digamma),
    case(
        lambda g, x: special.Polygamma()(2, x),
        [positive(7)],
        lambda x: -2 * zeta(3, x),
        id="polygamma",
    ),
    case(special.Zeta(), [2 + positive(5), positive(2, 1)], zeta),
    case(special.LowerGamma(), [1 + positive(5), positive(5)], lower_gamma),
    case(
        special.UpperGamma(),
        [1 + positive(5), positive(5)],
        lambda a, x: 1 - lower_gamma(a, x),
    ),
    case(
        special.ParameterDerivative(0, "igamma"),
        [1 + positive(5), positive(5)],
        lower_gamma_derivative,
        derivatives=1,
    ),
    case(
        special.IncompleteBeta(),
        [1 + positive(5), 1 + positive(5), uniform(0.1, 0.9, 5)],
        incomplete_beta,
    ),
    case(special.NormalQuantile(), [uniform(0.05, 0.95, 7)], quantile),
    case(special.InverseErf(), [uniform(-0.9, 0.9, 7)], lambda x: quantile((x + 1) / 2) / 2**0.5),
    case(Fourier(0), [normal(6, 3, 2)], lambda x: transformed(x, -1)),
    case(Fourier(inverse=True), [normal(5, 2)], lambda x: transformed(x, 1), id="fourier-inverse"),
]
TestCases = checks(CASES)
