import mpmath
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy import stats

from task_builder.runtime.round.noise import NoiseStream, standard_normals

WORD = st.one_of(st.just(0), st.integers(0, 2**63 - 1))


@settings(derandomize=True, deadline=None)
@given(high=WORD, middle=WORD, low=WORD, sign=st.sampled_from([0, 1]))
@example(high=0, middle=0, low=0, sign=1)
@example(high=2**63 - 1, middle=2**63 - 1, low=2**63 - 1, sign=0)
def test_a_draw_is_the_normal_quantile_of_all_its_bits(high, middle, low, sign):
    draw = float(standard_normals(tf.constant([high - sign * 2**63, middle, low], tf.int64)))
    assert draw == 0 or (draw < 0) == sign
    with mpmath.workprec(300):
        uniform = (mpmath.mpf((high << 126) + (middle << 63) + low) + 0.5) / 2**189
        assert float(2 * mpmath.ncdf(-abs(draw)) / uniform) == pytest.approx(1, rel=1e-12)


def test_a_stream_is_standard_normal_and_never_repeats():
    stream = NoiseStream((1,))
    first, second = stream.draw((200_000,)), stream.draw((200_000,))
    assert first.dtype == np.float64 and stream.draw(()).shape == ()
    assert stats.kstest(np.concatenate([first, second]), "norm").pvalue > 0.01
    assert len(np.unique([first, second])) == 400_000


def test_only_a_seed_repeats_it():
    draws = [NoiseStream(seed).draw((4,)).tobytes() for seed in [(1,), (1,), (1, 0), (2,), None, None]]
    assert draws[0] == draws[1] and len(set(draws)) == 5


def test_a_draw_of_several_blocks_is_filled_and_never_repeats():
    draws = NoiseStream((1,)).draw((3, 200_001))
    assert draws.shape == (3, 200_001) and np.unique(draws).size == draws.size
    for row in draws:
        assert stats.kstest(row, "norm").pvalue > 0.001
