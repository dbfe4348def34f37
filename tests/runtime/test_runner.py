import gzip
import tempfile

import numpy as np
import pytest
import tensorflow as tf

from task_builder.bundle.contents import initial_weights, read_round
from task_builder.runtime.round.checkpoints import CheckpointError, decode_checkpoint, encode_checkpoint
from task_builder.runtime.round.graphs import Graph, Port
from task_builder.runtime.round.runner import Program, Runner
from task_builder.runtime.round.seeding import RANDOM_OPS, all_nodes
from tests import builds
from tests.numpy_rounds import flat


@pytest.mark.parametrize("mechanism", ["FIXED_GAUSSIAN", "BLT"])
def test_a_seed_fixes_dropout_and_noise_and_no_seed_fixes_nothing(mechanism, tmp_path):
    layers = [
        tf.keras.Input([builds.FEATURES]),
        tf.keras.layers.Dense(50),
        tf.keras.layers.Dropout(0.5, seed=1),
    ]
    model = tf.keras.Sequential([*layers, tf.keras.layers.Dense(builds.CLASSES)])
    bundle = builds.build(
        tmp_path, builds.make_spec(mechanism, privacy="noise_multiplier: 1"), model, targets=["tff"]
    )
    weights = initial_weights(bundle)
    with (
        Runner(read_round(bundle, "training")) as runner,
        Runner(read_round(bundle, "evaluation")) as evaluator,
    ):
        examples = builds.to_examples(runner.round.schema, builds.make_clients()[2])

        def dropout(seed):
            return flat(runner.client(runner.broadcast(runner.initialize(weights)), examples, seed).values())

        def noise(seed):
            state, _ = runner.finish(runner.initialize(weights, seed), runner.add_up([]), seed)
            return flat([state[name] for name in weights])

        for draw in (dropout, noise):
            np.testing.assert_array_equal(draw((1, 2)), draw((1, 2)))
            for one, other in (((1, 2), (1, 3)), ((1,), (1, 0)), (None, None)):
                assert not np.allclose(draw(one), draw(other))

        evaluations = [
            flat(evaluator.client(evaluator.broadcast(weights), examples).values()) for _ in range(2)
        ]
        np.testing.assert_array_equal(*evaluations)


def test_checkpoints_round_trip_plain_and_gzipped(tmp_path, monkeypatch):
    (tmp_path / "a [pattern]*").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "a [pattern]*"))
    values = {
        "a/0": np.float32([[1, 2]]),
        "seeds": np.int64([1 << 61, 2]),
        "flag": np.bool_(True),
        "name": b"x",
    }
    data = encode_checkpoint(values)
    for stored in (data, gzip.compress(data)):
        np.testing.assert_equal(decode_checkpoint(stored), values)


def test_a_damaged_checkpoint_is_refused():
    data = encode_checkpoint({"a": np.arange(1000, dtype=np.float32)})
    for damaged in (b"", b"text", data[:-9], gzip.compress(data)[:-9], data[:900] + b"\xff" * 4 + data[904:]):
        with pytest.raises(CheckpointError):
            decode_checkpoint(damaged)


@pytest.mark.parametrize("in_function", [False, True])
@pytest.mark.parametrize("op", sorted(RANDOM_OPS))
def test_every_random_op_follows_the_seed(op, in_function):
    draw = {
        "Multinomial": lambda: tf.random.categorical(tf.zeros([1, 9]), 50),
        "RandomShuffle": lambda: tf.random.shuffle(tf.range(50)),
        "RandomStandardNormal": lambda: tf.random.normal([50]),
        "RandomUniform": lambda: tf.random.uniform([50]),
        "RandomUniformInt": lambda: tf.random.uniform([50], 0, 9, tf.int32),
        "TruncatedNormal": lambda: tf.random.truncated_normal([50]),
    }[op]
    with tf.Graph().as_default() as graph:
        value = tf.function(draw, autograph=False)() if in_function else draw()
    assert op in {node.op for node in all_nodes(graph.as_graph_def())}
    program = Program(Graph(graph.as_graph_def().SerializeToString(), (), (Port("x", value.name, "", ()),)))
    first, same, other = (program.run({}, seed)["x"].tolist() for seed in ([1], [1], [2]))
    assert first == same != other
