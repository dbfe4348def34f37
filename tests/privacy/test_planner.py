import dataclasses
import math
import re
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from task_builder.privacy.mechanisms import Mechanism
from task_builder.privacy.plan import Sampling
from task_builder.privacy.planner import plan_privacy
from task_builder.support.diagnostics import Severity, has_errors
from tests.privacy.requests import planned, request


def refusal(**changes):
    plan, diagnostics = plan_privacy(request(**changes), allow_overspend=False)
    (problem,) = (diagnostic for diagnostic in diagnostics if diagnostic.severity is Severity.ERROR)
    assert plan is None
    return problem


@pytest.mark.parametrize("sampling", Sampling)
def test_either_sampling_draws_no_warning(sampling):
    assert plan_privacy(request(sampling=sampling), allow_overspend=False)[1] == []


def test_overspending_gives_the_real_epsilon_and_noise_that_fits():
    problem = refusal(rounds=512, noise_multiplier=0.1)
    assert problem.field == "differential_privacy.noise_multiplier"
    assert re.search(r"ε = 66\.2\d, over the budget of 10$", problem.message)
    assert "(0.2165)" in problem.help
    assert not planned(rounds=512, noise_multiplier=0.2165).over_budget


def test_allowed_overspending_is_a_warning():
    plan, (caution,) = plan_privacy(
        request(noise_multiplier=0.1, sampling=Sampling.POISSON), allow_overspend=True
    )
    assert plan.over_budget
    assert caution.severity is Severity.WARNING


@pytest.mark.parametrize("sampling", Sampling)
@pytest.mark.parametrize("mechanism", [None, *Mechanism])
def test_calibrated_noise_given_back_changes_nothing(mechanism, sampling):
    changes = {"mechanism": mechanism, "sampling": sampling, "rounds": 200, "minimum_separation": 30}
    calibrated = planned(**changes, report_goal=500, max_aggregation_size=650)
    given_back = dataclasses.replace(calibrated.request, noise_multiplier=calibrated.noise_multiplier)
    plan, _ = plan_privacy(given_back, allow_overspend=False)
    assert plan == dataclasses.replace(calibrated, request=given_back)
    assert 9.99 < plan.epsilon <= 10
    assert (plan.gap, plan.participations) == (30, 7)
    assert plan.mechanism.gains_from_sampling or plan.sampling is Sampling.NONE


@pytest.mark.parametrize("mechanism", [Mechanism.TREE_AGGREGATION, Mechanism.ADAPTIVE_TREE, Mechanism.BLT])
def test_correlated_noise_needs_a_participation_limit(mechanism):
    problem = refusal(mechanism=mechanism, rounds=200, report_goal=1000)
    assert problem.field == "policies.min_separation_policy.minimum_separation"
    offers = re.findall(r"([\d.]+) at a separation of (\d+)", problem.help)
    assert len(offers) == 3
    for noise, separation in offers:
        plan = planned(mechanism=mechanism, rounds=200, report_goal=1000, minimum_separation=int(separation))
        assert plan.noise_multiplier <= float(noise) <= plan.noise_multiplier * 1.002
    assert (
        planned(mechanism=mechanism, rounds=200, report_goal=1000, max_participations=3).participations == 3
    )


@pytest.mark.parametrize(
    ("changes", "mechanism", "sampling"),
    [
        ({}, Mechanism.FIXED_GAUSSIAN, Sampling.NONE),
        ({"minimum_separation": 10}, Mechanism.BLT, Sampling.NONE),
        (
            {"minimum_separation": 10, "sampling": Sampling.POISSON},
            Mechanism.FIXED_GAUSSIAN,
            Sampling.POISSON,
        ),
        (
            {"minimum_separation": 10, "sampling": Sampling.POISSON, "population_size": 4},
            Mechanism.BLT,
            Sampling.NONE,
        ),
    ],
)
def test_auto_picks_the_least_noise_under_stated_assumptions(changes, mechanism, sampling):
    plan = planned(mechanism=None, rounds=100, **changes)
    assert (plan.mechanism, plan.sampling) == (mechanism, sampling)


# TFF 0.87's adaptive_clip_noise_params gives these.
@pytest.mark.parametrize(
    ("noise", "goal", "update_noise"),
    [(0.1, 2, 0.11547005383792516), (1.0, 11, 2.4003967925959158), (7.0, 6500, 7.000405952470763)],
)
def test_adaptive_clipping_takes_its_share(noise, goal, update_noise):
    plan = planned(mechanism=Mechanism.ADAPTIVE_GAUSSIAN, noise_multiplier=noise, report_goal=goal)
    assert plan.update_noise_multiplier == pytest.approx(update_noise, rel=1e-9)
    assert plan.epsilon == planned(noise_multiplier=noise, report_goal=goal).epsilon


def test_a_costly_count_draws_a_warning():
    changes = {"mechanism": Mechanism.ADAPTIVE_GAUSSIAN, "sampling": Sampling.POISSON, "report_goal": 11}
    _, (caution,) = plan_privacy(request(noise_multiplier=1.0, **changes), allow_overspend=False)
    assert "2.401 times" in caution.message


def test_too_little_count_noise_is_refused_with_ways_out_that_work():
    changes = {"mechanism": Mechanism.ADAPTIVE_GAUSSIAN, "noise_multiplier": 1.0}
    problem = refusal(report_goal=10, **changes)
    assert problem.field == "differential_privacy.clipped_count_stddev"
    assert "clipped_count_stddev (2 adds about 3%" in problem.help
    assert "report_goal to 11 " in problem.help
    assert planned(clipped_count_stddev=2.0, **changes).update_noise_multiplier == pytest.approx(
        1.033, abs=1e-3
    )
    assert planned(report_goal=11, **changes).clipped_count_stddev == pytest.approx(0.55)


@pytest.mark.parametrize("noise", [1e-9, 1e-8])
def test_noise_off_turns_the_count_noise_off_too(noise):
    plan = planned(mechanism=Mechanism.ADAPTIVE_GAUSSIAN, noise_multiplier=noise)
    assert plan.clipped_count_stddev == 1e-8
    assert plan.update_noise_multiplier < 2e-8
    assert plan.epsilon > 1e15


@pytest.mark.parametrize(
    ("changes", "field", "words"),
    [
        (
            {"target_epsilon": 1e-15, "delta": 1e-15, "sampling": Sampling.NONE},
            "dp_target_epsilon",
            "no noise mult",
        ),
        ({"target_epsilon": 1e-15, "delta": 1e-15, "mechanism": None}, "dp_target_epsilon", "no noise mult"),
        ({"delta": 1e-3}, "dp_delta", "chance of ever being sampled"),
        ({"noise_multiplier": 1e-300}, "noise_multiplier", "too extreme"),
        ({"noise_multiplier": 1e300}, "noise_multiplier", "too extreme"),
    ],
)
def test_impossible_requests_name_their_cause(changes, field, words):
    problem = refusal(**changes)
    assert problem.field.endswith(field)
    assert words in problem.message


positive = st.floats(0, exclude_min=True, allow_infinity=False)


@pytest.mark.filterwarnings("error")
@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    mechanism=st.sampled_from([None, *Mechanism]),
    sampling=st.sampled_from([None, *Sampling]),
    rounds=st.sampled_from([1, 2, 130, 1_000_000]),
    minimum_separation=st.sampled_from([0, 1, 3, 2**63 - 1]),
    population_size=st.sampled_from([None, 2, 2**63 - 1]),
    target_epsilon=positive,
    delta=st.floats(0, 1, exclude_min=True, exclude_max=True),
    noise_multiplier=st.none() | positive,
    clipped_count_stddev=st.none() | positive,
)
def test_any_request_gets_a_plan_or_an_error(**changes):
    plan, diagnostics = plan_privacy(request(**changes), allow_overspend=False)
    assert (plan is None) == has_errors(diagnostics)
    if plan:
        assert 0 <= plan.epsilon <= changes["target_epsilon"]
        assert plan.noise_multiplier <= plan.update_noise_multiplier < math.inf


def test_accounting_imports_nothing_slow():
    script = """
import sys
import task_builder.privacy.plan
assert "numpy" not in sys.modules
import task_builder.privacy.planner, task_builder.report.statement.privacy
print(*{"tensorflow", "dp_accounting", "scipy.stats", "scipy.signal"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == []
