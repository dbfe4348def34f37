"""The exact (ε, δ) of one Gaussian mechanism, where μ is its sensitivity over its standard deviation.

δ(ε) = Φ(μ/2 − ε/μ) − e^ε Φ(−μ/2 − ε/μ), by Theorem 8 of arXiv:1805.06530.
"""

import math

from scipy import optimize, special

_ROUND_OFF = 2e-15
_TOLERANCE = 1e-13


def epsilon(mu: float, delta: float) -> float:
    """The least ε at this δ, never understated. Infinite when it is too large for a float."""
    if math.isinf(mu):
        return math.inf

    # In t = ε/μ − μ/2, and with the scaled error function, nothing overflows however large μ is.
    def log_excess(t: float) -> float:
        ratio = special.erfcx((t + mu) / math.sqrt(2)) / special.erfcx(t / math.sqrt(2))
        return float(special.log_ndtr(-t)) + math.log(max(1 - ratio, 0) + _ROUND_OFF) - math.log(delta)

    lowest = max(-mu / 2, -10.0)  # Below −10, δ rounds to 1.
    if log_excess(lowest) <= 0:
        return mu * (lowest + mu / 2)
    t: float = optimize.brentq(log_excess, lowest, 40.0, xtol=_TOLERANCE, maxiter=500)
    return mu * (t + 10 * _TOLERANCE + mu / 2) * (1 + _ROUND_OFF)
