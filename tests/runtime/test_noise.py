import hashlib

import mpmath
import numpy as np
import pytest
import tensorflow as tf
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy import stats

from task_builder.compiler.processes import noisy_sum
from task_builder.runtime.normals import standard_normals
from task_builder.runtime.round.noise import NoiseStream

# Of every length, so that each of the three approximations is met.
WORD = st.integers(0, 63).flatmap(lambda bits: st.integers(2**bits // 2, 2**bits - 1))


def in_numpy(words):
    return standard_normals(words.shape[1], lambda _: words.astype("<i8").tobytes())


def in_a_graph(words):
    return noisy_sum.standard_normals(tf.constant(words)).numpy()


@pytest.mark.parametrize("draws_of", [in_numpy, in_a_graph])
@settings(derandomize=True, deadline=None, max_examples=300)
@given(high=WORD, middle=WORD, low=WORD, sign=st.sampled_from([0, 1]))
@example(high=0, middle=0, low=0, sign=1)
@example(high=0, middle=0, low=2**62, sign=0)
@example(high=2**63 - 1, middle=2**63 - 1, low=2**63 - 1, sign=0)
def test_a_draw_is_the_normal_quantile_of_all_its_bits(draws_of, high, middle, low, sign):
    (draw,) = draws_of(np.array([[high - sign * 2**63], [middle], [low]], np.int64)).tolist()
    assert draw == 0 or (draw < 0) == sign
    with mpmath.workprec(300):
        uniform = (mpmath.mpf((high << 126) + (middle << 63) + low) + 0.5) / 2**189
        assert float(2 * mpmath.ncdf(-abs(draw)) / uniform) == pytest.approx(1, rel=1e-12)


def test_many_draws_at_once_are_those_of_a_graph():
    generator = np.random.default_rng(0)
    words = generator.integers(-(2**63), 2**63, (3, 50_000))
    words[0, ::3] >>= generator.integers(0, 64, words[0, ::3].size)
    np.testing.assert_allclose(in_numpy(words), in_a_graph(words), rtol=4e-15, atol=0)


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


def test_draws_come_from_chacha20s_own_stream_with_no_byte_left_out_or_used_twice():
    key = hashlib.sha256(b"[1]").digest()
    cipher, stream = Cipher(algorithms.ChaCha20(key, bytes(16)), None).encryptor(), NoiseStream((1,))
    for size in (1, 2731, 0, 8192, 300_000, 5):
        expected = standard_normals(size, lambda count: cipher.update(bytes(count)))
        np.testing.assert_array_equal(stream.draw((size,)), expected)
