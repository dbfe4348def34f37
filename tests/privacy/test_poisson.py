import math

import mpmath
import pytest
from dp_accounting.pld import privacy_loss_distribution
from hypothesis import given, settings
from hypothesis import strategies as st

from task_builder.runtime.accounting import gaussian, loss_distribution, poisson
from tests.privacy.requests import planned


# ε is dp-accounting 0.6.0's; the floor is prv-accountant 0.2.0's lower bound, below which ε would be false.
@pytest.mark.parametrize(
    ("probability", "rounds", "delta", "noise", "epsilon", "floor"),
    [
        (2 / 3e6, 1000, 1 / 3e6, 0.3, 1.793589, 1.785618),
        (1 / 3000, 1000, 1 / 3e6, 0.5, 3.052489, 3.039895),
        (1e-5, 5000, 1e-7, 0.45, 1.080066, 1.074740),
        (13 / 6000, 2000, 1e-10, 1.0, 1.162932, 1.157806),
        (0.005, 10000, 1e-6, 1.0, 3.170597, 3.157704),
        (0.1, 10, 1e-5, 1.0, 2.854519, 2.842902),
    ],
)
def test_known_epsilons(probability, rounds, delta, noise, epsilon, floor):
    assert floor <= poisson.epsilon(noise, probability, rounds, delta) <= epsilon * 1.001


@pytest.mark.parametrize(
    ("devices", "rounds", "delta", "epsilon", "noise"),
    [
        (2, 1000, 1 / 3e6, 10, 0.222004),
        (1000, 1000, 1 / 3e6, 10, 0.346749),
        (3, 10000, 1e-7, 0.5, 0.395838),
        (6500, 2000, 1e-10, 0.5, 1.365779),
        (300_000, 10, 1e-5, 8, 0.611995),
    ],
)
def test_known_multipliers(devices, rounds, delta, epsilon, noise):
    plan = planned(max_aggregation_size=devices, rounds=rounds, delta=delta, target_epsilon=epsilon)
    assert plan.noise_multiplier == pytest.approx(noise, rel=5e-4)
    assert plan.epsilon <= epsilon


@pytest.mark.parametrize(
    ("noise", "probability", "rounds", "delta", "grid"),
    [
        (0.1, 2 / 3e6, 512, 1 / 3e6, 1e-2),
        (2.0, 0.9, 50, 1e-3, 1e-3),
        (8.0, 0.003, 400, 1e-6, 2e-6),
        (1.0, 0.3, 3, 0.1, 1e-3),
    ],
)
def test_agrees_with_dp_accounting(noise, probability, rounds, delta, grid):
    single = privacy_loss_distribution.from_gaussian_mechanism(
        noise, sampling_prob=probability, value_discretization_interval=grid
    )
    expected = single.self_compose(rounds).get_epsilon_for_delta(delta)
    assert expected * (1 - 1e-4) <= poisson.epsilon(noise, probability, rounds, delta) <= expected * 1.001


@pytest.mark.parametrize("noise", [0.05, 0.002, 1e-5])
def test_little_noise_agrees_with_a_binomial_mixture(noise):
    """With so little noise, the output shows which rounds were sampled, and each of those has a normal loss.

    dp-accounting is no oracle here: its ε is about 1 too high once e^−ε underflows.
    """
    q, rounds, delta = mpmath.mpf(0.01), 30, 1e-5

    def delta_at(epsilon):
        total = 0
        for joined in range(1, rounds + 1):
            log_chance = joined * mpmath.log(q) + (rounds - joined) * mpmath.log(1 - q)
            mu, rest = mpmath.sqrt(joined) / noise, epsilon - log_chance
            given = mpmath.ncdf(mu / 2 - rest / mu) - mpmath.exp(rest) * mpmath.ncdf(-mu / 2 - rest / mu)
            total += math.comb(rounds, joined) * mpmath.exp(log_chance) * given
        return total

    epsilon = poisson.epsilon(noise, float(q), rounds, delta)
    with mpmath.workdps(50):
        assert delta_at(epsilon) <= delta < delta_at(epsilon * 0.999)


def test_adding_a_device_agrees_with_dp_accounting():
    """Removing a device nearly always costs more, which would hide a mistake in this direction."""
    single = privacy_loss_distribution.from_gaussian_mechanism(
        1.0, sampling_prob=0.2, value_discretization_interval=1e-3
    )
    expected = single.self_compose(40)._pmf_add.get_epsilon_for_delta(1e-6)
    span = loss_distribution.sampled_gaussian_range(1.0, 0.2, -40)
    _, adding = loss_distribution.sampled_gaussian(1.0, 0.2, span, 1e-3)
    found = loss_distribution.Composition([(adding, 40)], math.log(1e-6)).epsilon()
    assert found == pytest.approx(expected, rel=1e-5)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(log_noise=st.floats(-9, 3), log_probability=st.floats(-8, -0.01), log_delta=st.floats(-40, -1))
def test_one_round_is_never_understated(log_noise, log_probability, log_delta):
    noise, probability, delta = 10**log_noise, 10**log_probability, 10**log_delta
    epsilon = poisson.epsilon(noise, probability, 1, delta)
    with mpmath.workdps(100):
        z, q = mpmath.mpf(noise), mpmath.mpf(probability)
        ratio = 1 + mpmath.expm1(epsilon) / q
        threshold = z * mpmath.log(ratio) + 1 / (2 * z)
        assert q * (mpmath.ncdf(1 / z - threshold) - ratio * mpmath.ncdf(-threshold)) <= delta


@pytest.mark.parametrize(("noise", "rounds", "delta"), [(1000.0, 1_000_000, 1e-12), (5.0, 100, 1e-100)])
def test_the_grid_is_tight_at_many_rounds_and_tiny_delta(noise, rounds, delta):
    """Sampling nearly everyone is nearly the plain Gaussian, whose ε is exact."""
    exact = gaussian.epsilon(math.sqrt(rounds) / noise, delta)
    assert (
        exact
        <= poisson._epsilon_on_grids([poisson.Sampled(noise, 1 - 1e-10, rounds)], delta, 0.0)
        <= exact * 1.001
    )


def test_noise_off_gives_a_true_bound_without_a_grid(monkeypatch):
    monkeypatch.delattr(loss_distribution, "sampled_gaussian")
    # A device joins 2 of the rounds with probability 2.2e-7, which δ = 1e-8 cannot excuse, and 3 with 5e-11.
    assert poisson.epsilon(1e-9, 2 / 3e6, 1000, 1e-8) == pytest.approx(2 * 0.5e18, rel=1e-6)


def test_past_the_work_limit_the_bound_is_looser_but_true(monkeypatch):
    monkeypatch.setattr(loss_distribution, "MAX_TRANSFORM_SIZE", 16)
    assert 3.170597 < poisson.epsilon.__wrapped__(1.0, 0.005, 10000, 1e-6) < 4.5
