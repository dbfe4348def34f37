"""Every case in an optional file of figures from other accountants."""

import json
import math

import pytest

from task_builder.privacy.accountant import Accountant, least_noise
from task_builder.privacy.mechanisms import Mechanism, blt, tree
from task_builder.privacy.mechanisms.blt import Blt
from task_builder.privacy.plan import Sampling
from task_builder.runtime.accounting import gaussian, poisson
from tests.outside import SHARED
from tests.privacy.requests import planned, request

REFERENCE = SHARED / "privacy-reference.json"
CASES = json.loads(REFERENCE.read_text()) if REFERENCE.exists() else []


def limits(inputs):
    return inputs["rounds"], inputs["min_gap"], inputs["max_participations"]


def losses(sensitivity_squared, variances):
    return {
        "sensitivity_squared": sensitivity_squared,
        "max_loss": math.sqrt(sensitivity_squared * max(variances)),
        "rms_loss": math.sqrt(sensitivity_squared * sum(variances) / len(variances)),
    }


def guarantee(sensitivity_squared, inputs):
    mu = math.sqrt(sensitivity_squared) / inputs["noise_multiplier"]
    return {"rho": mu**2 / 2, "epsilon": gaussian.epsilon(mu, inputs.get("delta", 1e-5))}


def sampled_epsilon(noise, inputs):
    return poisson.epsilon(noise, inputs["sampling_probability"], inputs["rounds"], inputs["delta"])


def check_poisson_noise_to_epsilon(inputs, expected, tolerance, cross_check):
    found = sampled_epsilon(inputs["noise_multiplier"], inputs)
    assert found == pytest.approx(expected["epsilon"], **tolerance)
    assert found >= cross_check["prv_lower"]


def check_poisson_epsilon_to_noise(inputs, expected, tolerance, _):
    found = least_noise(lambda noise: sampled_epsilon(noise, inputs), inputs["epsilon"], 0.5)
    assert -tolerance["rel_below"] <= found / expected["noise_multiplier"] - 1 <= tolerance["rel_above"]


def check_gaussian_noise_to_epsilon(inputs, expected, tolerance, _):
    assert guarantee(inputs["participations"], inputs) == pytest.approx(expected, **tolerance)


def check_gaussian_epsilon_to_noise(inputs, expected, tolerance, _):
    plan = planned(
        sampling=Sampling.NONE,
        rounds=inputs["participations"],
        target_epsilon=inputs["epsilon"],
        delta=inputs["delta"],
    )
    assert plan.noise_multiplier == pytest.approx(expected["noise_multiplier"], **tolerance)


def check_tree_published(inputs, expected, tolerance, _):
    rounds, gap, most = limits(inputs)
    found = guarantee(tree.sensitivity_squared((rounds,), gap, most), inputs)
    assert found["rho"] == pytest.approx(expected["rho"], **tolerance)
    assert found["epsilon"] <= expected.get("epsilon_rdp", math.inf)


def check_tree(inputs, expected, tolerance, _):
    found = tree.sensitivity_squared(tuple(inputs["tree_lengths"]), *limits(inputs)[1:])
    assert found == expected["sensitivity_squared"]
    figures = {"sensitivity_squared": found, **guarantee(found, inputs)}
    assert figures == pytest.approx(expected, rel=tolerance["rel"])


def check_odp_tree_calibration(inputs, expected, *_):
    plan = planned(
        mechanism=Mechanism.TREE_AGGREGATION,
        rounds=inputs["rounds"],
        max_participations=1,
        target_epsilon=inputs["epsilon"],
        delta=inputs["delta"],
    )
    assert plan.noise_multiplier <= expected["noise_multiplier"]


def check_blt_published(inputs, expected, tolerance, _):
    buffers = Blt(inputs["buf_decay"], inputs["output_scale"])
    found = guarantee(buffers.sensitivity_squared(*limits(inputs)), inputs)
    assert found["rho"] == pytest.approx(expected["rho"], **tolerance)


def check_blt(inputs, expected, tolerance, _):
    def losses_of(buffers):
        variances = buffers.prefix_variances(inputs["rounds"])
        return losses(buffers.sensitivity_squared(*limits(inputs)), variances)

    given = Blt(inputs["buf_decay"], inputs["output_scale"])
    assert losses_of(given) == pytest.approx(expected, **tolerance)
    assert losses_of(blt.best_buffers(*limits(inputs)))["max_loss"] <= expected["max_loss"] * 1.005


def check_mechanism_loss(inputs, expected, tolerance, _):
    rounds, gap, most = limits(inputs)
    found = losses(tree.sensitivity_squared((rounds,), gap, most), tree.prefix_variances((rounds,)))
    assert found == pytest.approx(expected["tree_honaker"], **tolerance)
    plan = planned(sampling=Sampling.NONE, rounds=rounds, minimum_separation=gap, max_participations=most)
    found = losses(Accountant.for_plan(plan).sensitivity_squared(), range(1, rounds + 1))
    assert found == pytest.approx(expected["independent"], **tolerance)


def check_adaptive_split(inputs, expected, tolerance, _):
    changed = request(report_goal=inputs["report_goal"])
    accountant = Accountant.for_request(changed, Mechanism.ADAPTIVE_GAUSSIAN, Sampling.NONE)
    plan = accountant.plan(inputs["noise_multiplier"])
    if "error" in expected:
        assert plan is None
    else:
        assert plan.update_noise_multiplier == pytest.approx(expected["value_noise_multiplier"], **tolerance)


@pytest.mark.skipif(not CASES, reason="there is no file of reference figures beside this checkout")
@pytest.mark.parametrize("case", CASES, ids=[case["id"] for case in CASES])
def test_reference_case(case):
    check = globals()[f"check_{case['kind']}"]
    check(case["inputs"], case["expected"], case["tolerance"], case.get("cross_check"))
