"""Convert between noise level and differential privacy epsilon, with Google's `dp-accounting`.

Epsilon is defined for zero-out adjacency: two data sets are neighbours if one results from the
other by replacing a single row (or site) with one that contributes nothing.
"""

import math
from functools import lru_cache

import numpy as np

from sedna_like.errors import SetupError
from sedna_like.loading import import_extra

MAX_STEPS = 10_000_000
LEAST_NOISE, MOST_NOISE = 0.1, 100_000.0

_ROUGH_ORDERS = (2, 3, 4, 6, 8, 16, 32, 64, 256)
_MEANINGLESS_EPSILON = 1_000


@lru_cache(maxsize=1024)
def epsilon_of(noise: float, sampling_rate: float, steps: int, delta: float) -> float:
    """Return an upper bound on the epsilon that `steps` steps of DP-SGD spend.

    `noise` is the noise multiplier: the noise's standard deviation divided by the clipping norm.
    """
    if steps > MAX_STEPS:
        raise SetupError(
            f"The training has {steps:,} steps, but privacy is accounted for at most "
            f"{MAX_STEPS:,}. Give a larger batch_size, or fewer epochs or rounds."
        )
    if steps == 0:
        return 0.0
    library = import_extra("dp_accounting", "privacy")
    if sampling_rate == 1:
        with np.errstate(divide="ignore"):
            return float(library.get_epsilon_gaussian(noise / math.sqrt(steps), delta))
    step = library.PoissonSampledDpEvent(sampling_rate, library.GaussianDpEvent(noise))
    rough = library.rdp.RdpAccountant(_ROUGH_ORDERS).compose(step, steps).get_epsilon(delta)
    if rough > _MEANINGLESS_EPSILON:
        return float(rough)
    # Any grid gives an upper bound, whose slack grows with steps * grid^2. A needlessly fine one
    # takes minutes and gigabytes.
    grid = max(1e-4, 2e-5 * rough, 0.004 * math.sqrt(rough / steps))
    accountant = library.pld.PLDAccountant(value_discretization_interval=grid)
    return float(min(rough, accountant.compose(step, steps).get_epsilon(delta)))


@lru_cache(maxsize=1024)
def noise_for(epsilon: float, sampling_rate: float, steps: int, delta: float) -> float:
    """Return the least noise multiplier, to four digits, that keeps DP-SGD within `epsilon`."""

    def excess(log_noise: float) -> float:
        spent = epsilon_of(math.exp(log_noise), sampling_rate, steps, delta)
        return math.log(max(spent, 1e-9) / epsilon)

    # Search downwards from the most noise, since the accountant is slow for little noise.
    high = math.log(MOST_NOISE)
    if excess(high) > 0:
        raise SetupError(
            f"No noise keeps {steps:,} steps within epsilon {epsilon:.3g}. "
            "Give a larger epsilon, or fewer epochs or rounds."
        )
    for low in map(math.log, (30, 3, 1, 0.5, 0.25, LEAST_NOISE)):
        if excess(low) > 0:
            break
        high = low
    else:
        return LEAST_NOISE
    found = math.exp(import_extra("scipy.optimize", "privacy").brentq(excess, low, high, xtol=2e-5))
    digits = 3 - math.floor(math.log10(found))
    noise = round(found, digits)
    while epsilon_of(noise, sampling_rate, steps, delta) > epsilon:
        noise = round(noise + 10**-digits, digits)
    return noise


def check_delta_below(delta: float, setting: str, count: int, unit: str) -> None:
    """Raise `SetupError` unless the differential privacy `delta` is below 1 / `count`.

    `count` is the number of rows or sites to protect. With a larger delta, publishing one row or
    one site's data outright would still meet the privacy guarantee.
    """
    if delta * count >= 1:
        raise SetupError(
            f"{setting} is {delta:g}, which with {count:,} {unit} would allow giving one of them "
            f"away. Give a {setting} well below 1 / {unit}, such as {0.1 / count:.0e}."
        )


def rounded_up(epsilon: float) -> str:
    """Format an epsilon with three decimals, rounded up so that it is never understated."""
    return f"{math.ceil(round(epsilon * 1000, 6)) / 1000:.10g}"
