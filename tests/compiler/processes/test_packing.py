from unittest import mock

import numpy as np
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from task_builder.compiler.processes import packing

shapes = st.lists(st.lists(st.integers(1, 4), max_size=3), min_size=1, max_size=5)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(shapes, st.integers(1, 20))
def test_packing_keeps_every_number_in_order(shapes, limit):
    generator = np.random.default_rng(0)
    tensors = [tf.constant(generator.normal(size=shape), tf.float32) for shape in shapes]
    with mock.patch.object(packing, "MAX_VECTOR_SIZE", limit):
        packed, specs = packing.pack(tensors), packing.packed_specs(shapes)
    vectors = packed[packing.UPDATE]
    assert [vector.shape for vector in vectors] == [spec.shape for spec in specs[packing.UPDATE]]
    assert all(0 < len(vector) <= limit for vector in vectors)
    np.testing.assert_array_equal(np.concatenate(vectors), np.concatenate([np.ravel(t) for t in tensors]))
    for found, tensor in zip(packing.unpack(packed, shapes), tensors, strict=True):
        np.testing.assert_array_equal(found.numpy(), tensor.numpy(), strict=True)
