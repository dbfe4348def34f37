"""Lowering on computations that are small enough to follow by hand."""

import collections
import contextlib

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

from task_builder.compiler.lowering.walker import UnclassifiedCallError, Walker, serialize
from task_builder.runtime.round.graphs import Port
from task_builder.runtime.round.runner import Program
from tests import builds

STATE = tff.FederatedType(collections.OrderedDict(scale=np.float32, unused=np.int32), tff.SERVER)
DATA = tff.FederatedType(tff.TensorType(np.float32, [2]), tff.CLIENTS)


def walk(function):
    proto = serialize(tff.federated_computation(function, STATE, DATA))
    walker = Walker()
    argument, ports = walker.placeholders(proto.type.function.parameter, "in/")
    return walker, ports, walker.call(proto, argument)


def run(graph, values):
    with contextlib.closing(Program(graph)) as program:
        return program.run(values)


def test_a_round_is_cut_where_values_cross():
    multiply = tff.tensorflow.computation(lambda a, b: a * b)

    def scaled_sum(state, data):
        total = tff.federated_sum(tff.federated_map(multiply, (tff.federated_broadcast(state.scale), data)))
        return tff.federated_map(multiply, (total, tff.federated_value(np.float32(10), tff.SERVER)))

    walker, ports, result = walk(scaled_sum)
    (down,), (up,) = walker.broadcasts, walker.sums
    prepare = walker.pool.cut(ports, [down.sent])
    assert [port.name for port in prepare.inputs] == ["in/state/scale"]
    broadcast = run(prepare, {"in/state/scale": 3})
    upload = run(walker.pool.cut([*ports, down.received], [up.sent]), {**broadcast, "in/data": [1, 2]})
    output = Port("out", result, "float32", (2,))
    np.testing.assert_array_equal(run(walker.pool.cut([up.received], [output]), upload)["out"], [30, 60])
    with pytest.raises(ValueError, match="which that step of a round does not have"):
        walker.pool.cut(ports, [output])


def test_a_sum_that_nothing_reads_is_recorded_all_the_same():
    def wasteful(state, data):
        tff.federated_sum(data)
        return state

    assert [crossing.sent.shape for crossing in walk(wasteful)[0].sums] == [(2,)]


def test_a_computation_with_variables_is_refused():
    stateful = tff.tensorflow.computation(lambda value: value + tf.Variable(1.0))
    with pytest.raises(UnclassifiedCallError, match="variables"):
        walk(lambda state, data: tff.federated_map(stateful, data))


def test_the_same_code_serializes_to_the_same_bytes():
    def trace():
        @tff.tensorflow.computation(tff.SequenceType(np.int32))
        def total(numbers):
            return numbers.take(3).reduce(
                0, lambda a, b: tf.while_loop(lambda n: n < 9, lambda n: [n + b], [a])[0]
            )

        return serialize(total).SerializeToString(deterministic=True)

    assert trace() == trace()


def test_tffs_own_compiler_takes_our_process_too(tmp_path):
    process = builds.build(tmp_path, builds.make_spec("BLT"), targets=["tff"]).training_process()
    form = tff.backends.mapreduce.get_distribute_aggregate_form_for_computation(process.next)
    assert form.type_signature.is_equivalent_to(process.next.type_signature)
