"""The accounting of noised metrics."""

import math

import pytest
from dp_accounting.pld import privacy_loss_distribution as pld
from hypothesis import given, settings
from hypothesis import strategies as st

from task_builder.privacy.accountant import Accountant
from task_builder.privacy.mechanisms import Mechanism
from task_builder.privacy.plan import MetricsRequest, Sampling
from task_builder.runtime.accounting import gaussian, poisson
from tests.privacy.requests import planned

SAMPLED = {
    "sampling": Sampling.POISSON,
    "population_size": 10_000,
    "max_aggregation_size": 100,
    "rounds": 200,
}


def test_sampled_training_with_an_unsampled_evaluation_matches_dp_accounting_0_6():
    assert poisson.epsilon(1.1, 0.005, 1000, 1e-7, math.sqrt(2) / 20) == pytest.approx(
        1.0077152188365124, rel=1e-3
    )


@pytest.mark.parametrize(("share", "epsilon"), [(0.05, 1), (0.8, 6)])
def test_a_sampled_plan_spends_what_dp_accounting_finds(share, epsilon):
    plan = planned(**SAMPLED, target_epsilon=epsilon, metrics=MetricsRequest(share, 10, 20, 3))
    together = (plan.noise_multiplier**-2 + plan.metrics.training**-2) ** -0.5
    grid = {"value_discretization_interval": 1e-3}
    training = pld.from_gaussian_mechanism(together, sampling_prob=0.01, **grid).self_compose(200)
    evaluation = pld.from_gaussian_mechanism(plan.metrics.evaluation, **grid).self_compose(3)
    expected = training.compose(evaluation).get_epsilon_for_delta(plan.request.delta)
    assert plan.epsilon == pytest.approx(expected, rel=1e-3) and plan.epsilon == pytest.approx(
        epsilon, rel=1e-3
    )


@settings(derandomize=True, deadline=None, max_examples=25)
@given(log_noise=st.floats(-0.5, 3), log_mu=st.floats(-4, 1), rounds=st.integers(1, 300))
def test_sampling_nearly_everyone_is_nearly_one_gaussian(log_noise, log_mu, rounds):
    noise, mu = 10**log_noise, 10**log_mu
    exact = gaussian.epsilon(math.hypot(math.sqrt(rounds) / noise, mu), 1e-8)
    assert (
        exact * (1 - 1e-8)
        <= poisson._epsilon_on_grids([poisson.Sampled(noise, 1 - 1e-10, rounds)], 1e-8, mu)
        <= exact * 1.002
    )


@settings(derandomize=True, deadline=None, max_examples=25)
@given(log_noise=st.floats(-9, 8), log_probability=st.floats(-8, -0.1), log_mu=st.floats(-3, 2))
def test_the_two_together_spend_at_least_what_each_does(log_noise, log_probability, log_mu):
    sampled, mu = (10**log_noise, 10**log_probability, 100, 1e-7), 10**log_mu
    least = max(poisson.epsilon(*sampled) * 0.99, gaussian.epsilon(mu, 1e-7) * (1 - 1e-9))
    assert poisson.epsilon(*sampled, mu) >= least


@pytest.mark.parametrize(
    "mechanism", [Mechanism.FIXED_GAUSSIAN, Mechanism.TREE_AGGREGATION, Mechanism.BLT, None]
)
@pytest.mark.parametrize(("evaluations", "cap", "joined"), [(0, None, 0), (10, None, 10), (10, 2, 2)])
def test_without_sampling_the_share_is_the_metrics_part_of_mu_squared(mechanism, evaluations, cap, joined):
    task = {"mechanism": mechanism, "sampling": Sampling.NONE, "rounds": 100, "minimum_separation": 20}
    plan = planned(**task, metrics=MetricsRequest(0.05, 10, evaluations, cap))
    assert plan.noise_multiplier / planned(**task).noise_multiplier == pytest.approx(1.026, abs=1e-4)
    update = Accountant.for_plan(plan).sensitivity_squared() / plan.noise_multiplier**2
    metrics = 5 / plan.metrics.training**2 + (joined and joined / plan.metrics.evaluation**2)
    assert metrics / (update + metrics) == pytest.approx(0.05)
    assert plan.epsilon == pytest.approx(gaussian.epsilon(math.sqrt(update + metrics), plan.request.delta))
    assert plan.epsilon <= 10


def test_auto_with_a_stated_multiplier_scales_the_metrics_noise_with_it():
    task = {
        "mechanism": None,
        "rounds": 50,
        "minimum_separation": 10,
        "metrics": MetricsRequest(0.1, 10, 5, None),
    }
    one, other = (planned(**task, noise_multiplier=noise).metrics for noise in (10.0, 20.0))
    assert (other.training, other.evaluation) == pytest.approx((2 * one.training, 2 * one.evaluation))
