import math

import mpmath
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from task_builder.privacy.plan import Sampling
from task_builder.runtime.accounting import gaussian
from tests.privacy.requests import planned


def exact_delta(mu, epsilon):
    with mpmath.workdps(80):
        mu, epsilon = mpmath.mpf(mu), mpmath.mpf(epsilon)
        return mpmath.ncdf(mu / 2 - epsilon / mu) - mpmath.exp(epsilon) * mpmath.ncdf(-mu / 2 - epsilon / mu)


@pytest.mark.parametrize(
    ("noise", "participations", "delta", "epsilon"),
    [
        (1.0, 1, 1e-5, 4.377178095681226),
        (7.0, 6, 1e-10, 2.124076694959679),
        (20.0, 100, 1e-8, 2.707606334222852),
        (0.222004, 1000, 1 / 3e6, 10851.988809978206),
    ],
)
def test_known_epsilons(noise, participations, delta, epsilon):
    assert gaussian.epsilon(math.sqrt(participations) / noise, delta) == pytest.approx(epsilon, rel=1e-9)


@pytest.mark.parametrize(
    ("epsilon", "participations", "delta", "noise"),
    [
        (10, 10, 1 / 3e6, 1.7701013504897272),
        (1, 6, 1e-10, 14.373061410651092),
        (0.5, 1, 1e-6, 8.05761848072503),
    ],
)
def test_known_multipliers(epsilon, participations, delta, noise):
    plan = planned(
        sampling=Sampling.NONE, max_participations=participations, target_epsilon=epsilon, delta=delta
    )
    assert noise <= plan.noise_multiplier <= noise * 1.0001


@settings(derandomize=True, deadline=None, max_examples=150)
@given(log_mu=st.floats(-14, 12), log_delta=st.floats(-300, -0.001))
def test_epsilon_is_never_understated_and_is_tight(log_mu, log_delta):
    mu, delta = 10**log_mu, 10**log_delta
    epsilon = gaussian.epsilon(mu, delta)
    assert exact_delta(mu, epsilon) <= delta
    if mu > 1e-6 and epsilon > 1e-3 * mu:
        assert exact_delta(mu, epsilon * (1 - 1e-5)) > delta
