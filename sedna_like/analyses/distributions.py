"""The tails of Student's t and of the chi-squared distribution, so that SciPy is not needed."""

import math
from statistics import NormalDist

Z_95 = NormalDist().inv_cdf(0.975)


def t_tails(t: float, freedom: float) -> float:
    """Return the two-sided p-value of `t`. Infinite degrees of `freedom` give the normal's."""
    if math.isinf(freedom) or not 0 < t * t < math.inf:
        return math.erfc(abs(t) / math.sqrt(2))
    a, b, x, rest = freedom / 2, 0.5, freedom / (freedom + t * t), t * t / (freedom + t * t)
    log_beta = math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)
    front = math.exp(a * math.log(x) + b * math.log(rest) - log_beta)
    if x < (a + 1) / (a + b + 2):
        return front / (a * _beta_fraction(a, b, x))
    return 1 - front / (b * _beta_fraction(b, a, rest))


def t_95(freedom: float) -> float:
    """Return how many standard errors a 95% interval reaches to each side."""
    low, high = Z_95, 13.0
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (middle, high) if t_tails(middle, freedom) > 0.05 else (low, middle)
    return low


def chi_squared_tail(value: float, freedom: int) -> float:
    """Return the chance that a chi-squared variable exceeds `value`."""
    if (half := value / 2) <= 0:
        return 1.0
    powers = (freedom / 2 - step for step in range(1, freedom // 2 + 1))
    terms = (math.exp(power * math.log(half) - half - math.lgamma(power + 1)) for power in powers)
    return sum(terms) + freedom % 2 * math.erfc(math.sqrt(half))


def _beta_fraction(a: float, b: float, x: float) -> float:
    """Evaluate the continued fraction of the incomplete beta function, from its 200th pair up."""
    value = 1.0
    for m in range(200, -1, -1):
        value = 1 + (m + 1) * (b - m - 1) * x / ((a + 2 * m + 1) * (a + 2 * m + 2)) / value
        value = 1 - (a + m) * (a + b + m) * x / ((a + 2 * m) * (a + 2 * m + 1)) / value
    return value
