import dataclasses

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from task_builder.privacy.accountant import Accountant
from task_builder.privacy.mechanisms import Mechanism
from task_builder.privacy.mechanisms.banded import Banded
from task_builder.privacy.mechanisms.blt import Blt
from task_builder.privacy.plan import Sampling
from tests.privacy.requests import request

pytestmark = pytest.mark.slow
# Fixed, since buffers optimised for another task are another mechanism.
STRATEGIES = {
    Mechanism.BLT: Blt((1.0, 0.99, 0.87, 0.44), (0.01, 0.12, 0.2, 0.17)),
    Mechanism.BANDED: Banded((0.8, 0.4, 0.3)),
}


@pytest.mark.parametrize("mechanism", Mechanism)
@settings(derandomize=True, deadline=None, max_examples=30)
@given(
    rounds=st.integers(1, 3000) | st.sampled_from([128, 1152, 2048, 11392, 999_000]),
    extra_rounds=st.integers(1, 300),
    gap=st.integers(1, 500),
    most=st.integers(1, 20),
    noise=st.floats(1e-9, 50),
)
def test_unsampled_epsilon_is_monotone(mechanism, rounds, extra_rounds, gap, most, noise):
    base = request(rounds=rounds, minimum_separation=gap, max_participations=most)

    def epsilon(noise, **changes):
        strategy = STRATEGIES.get(mechanism) or mechanism.strategy()
        return Accountant(dataclasses.replace(base, **changes), mechanism, Sampling.NONE, strategy).epsilon(
            noise
        )

    assert epsilon(noise) <= epsilon(noise, rounds=rounds + extra_rounds)
    assert epsilon(noise) <= epsilon(noise, max_participations=most + 1)
    assert epsilon(noise) <= epsilon(noise, minimum_separation=max(gap - 1, 1))
    assert epsilon(noise) <= epsilon(noise * 0.999)


@settings(derandomize=True, deadline=None, max_examples=30)
@given(
    rounds=st.integers(1, 20_000),
    devices=st.integers(1, 100) | st.integers(100, 3_000_000),
    log_noise=st.floats(-4, 1.5),
    log_delta=st.floats(-10, -4),
)
def test_sampled_epsilon_is_monotone(rounds, devices, log_noise, log_delta):
    """The steps are wider than the grid's error, of about 0.03%."""
    noise = 10**log_noise

    def epsilon(noise=noise, rounds=rounds, devices=devices):
        changed = request(rounds=rounds, max_aggregation_size=devices, delta=10**log_delta)
        return Accountant(changed, Mechanism.FIXED_GAUSSIAN, Sampling.POISSON).epsilon(noise)

    assert epsilon() <= epsilon(rounds=rounds + 1 + rounds // 5)
    assert epsilon() <= epsilon(devices=devices + 1 + devices // 5)
    assert epsilon() <= epsilon(noise=noise * 0.99)
