import numpy as np
import pytest

from task_builder.privacy import noise
from task_builder.privacy.mechanisms import Mechanism
from task_builder.privacy.plan import Sampling
from tests.privacy.requests import planned


@pytest.mark.parametrize(
    ("mechanism", "loss"),
    [
        (Mechanism.FIXED_GAUSSIAN, 109.544512),
        (Mechanism.TREE_AGGREGATION, 21.410882),
        (Mechanism.BLT, 10.813709),
    ],
)
def test_known_max_losses(mechanism, loss):
    plan = planned(
        mechanism=mechanism, sampling=Sampling.NONE, rounds=2000, minimum_separation=314, max_participations=6
    )
    assert noise.max_loss(plan) == pytest.approx(loss, rel=1e-5)


def test_stddevs_use_the_update_multiplier():
    plan = planned(
        mechanism=Mechanism.ADAPTIVE_GAUSSIAN, rounds=4, noise_multiplier=3.0, clipped_count_stddev=2.5
    )
    np.testing.assert_allclose(noise.round_stddevs(plan), [3.75] * 4)
    np.testing.assert_allclose(noise.prefix_stddevs(plan), 3.75 * np.sqrt([1, 2, 3, 4]))


def test_a_restart_begins_a_new_tree_and_keeps_the_old_noise():
    plan = planned(mechanism=Mechanism.ADAPTIVE_TREE, rounds=140, minimum_separation=70, report_goal=1000)
    rounds, prefixes = noise.round_stddevs(plan), noise.prefix_stddevs(plan)
    np.testing.assert_allclose(rounds[128:], rounds[:12])
    np.testing.assert_allclose(prefixes[128:] ** 2, prefixes[127] ** 2 + prefixes[:12] ** 2)
