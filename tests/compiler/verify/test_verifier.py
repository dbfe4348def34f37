"""The audit passes what we build, and fails processes that were broken on purpose."""

import collections

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff
import tensorflow_privacy as tfp
from tensorflow.python.framework import config

import task_builder
from task_builder.compiler.graph.nodes import Mark
from task_builder.compiler.processes import aggregator, composing, noised_metrics
from task_builder.compiler.processes.noisy_sum import NoisySum, standard_normals
from tests import builds
from tests.builds import CLIP, GOAL

pytestmark = pytest.mark.slow
NOISE = 2.0


def build(folder, mechanism="FIXED_GAUSSIAN", privacy="", more="mode: TRAINING_ONLY", **options):
    spec = builds.make_spec(mechanism, privacy=f"noise_multiplier: {NOISE} {privacy}", more=more)
    return builds.build(folder, spec, builds.linear_model(100, 20), targets=["tff"], **options)


def failure_of(tmp_path, **settings):
    with pytest.raises(task_builder.TaskBuilderError) as failure:
        build(tmp_path / "bundle", **settings)
    assert not isinstance(failure.value, task_builder.InputError)
    assert list(tmp_path.iterdir()) == []
    return str(failure.value)


def test_it_lists_all_that_travels(tmp_path):
    report = build(tmp_path, more="").report
    traffic = report.training_traffic
    assert [(t.name.removeprefix("broadcast/"), list(t.shape), t.bytes) for t in traffic.broadcasts] == [
        ("global_model_weights/trainable/0", [100, 20], 8000),
        ("global_model_weights/trainable/1", [20], 80),
        ("aggregator/query_state/numerator_state/clip_norm", [], 4),
    ]
    assert [(a.name, a.bytes, a.clipped, a.noised, list(a.reaches)) for a in traffic.aggregations] == [
        ("upload/metrics/loss", 4, False, False, ["metrics"]),
        ("upload/metrics/num_examples", 4, False, False, ["metrics"]),
        ("upload/metrics/sparse_categorical_accuracy", 8, False, False, ["metrics"]),
        ("upload/metrics/non_finite_devices", 4, False, False, ["metrics"]),
        ("upload/model_update/0", 8080, True, True, ["weights"]),
        ("upload/zeroed_updates", 4, False, False, ["metrics"]),
    ]
    assert {a.method for a in traffic.aggregations} == {"plain sum"}
    assert (traffic.bytes_down, traffic.bytes_up) == (8084, 8104)
    assert (report.evaluation_traffic.bytes_down, report.evaluation_traffic.bytes_up) == (8080, 20)


@pytest.mark.parametrize("mechanism", ["FIXED_GAUSSIAN", "ADAPTIVE_TREE"])
def test_a_task_can_release_only_noised_values(mechanism, tmp_path):
    count = "clipped_count_stddev: 5" * mechanism.startswith("ADAPTIVE")
    report = build(tmp_path, mechanism, f"release_only_noised_values: true {count}").report
    assert report.training_traffic.aggregations
    assert all(a.clipped and a.noised for a in report.training_traffic.aggregations)
    assert list(report.privacy.not_covered) == []


@pytest.mark.parametrize("skip", [False, True])
def test_check_foretells_what_the_audit_finds_uncovered(skip, tmp_path):
    built = build(tmp_path, skip_dp_aggregator=skip).report.privacy
    options = task_builder.Options(skip_dp_check=True, skip_dp_aggregator=skip)
    checked = task_builder.check(builds.make_spec(more="mode: TRAINING_ONLY"), options).privacy
    assert list(built.not_covered) == list(checked.not_covered)
    assert any("model update" in line for line in built.not_covered) == skip
    assert built.HasField("epsilon") != skip


@pytest.mark.parametrize("mechanism", ["FIXED_GAUSSIAN", "BLT"])
def test_the_caller_s_seed_and_determinism_leave_the_noise_alone(mechanism, tmp_path):
    tf.random.set_seed(1)
    config.enable_op_determinism()
    try:
        report = build(tmp_path, mechanism).report
        assert config.is_op_determinism_enabled()
    finally:
        config.disable_op_determinism()
        tf.random.set_seed(None)
    # The audit counts only an op without a seed as noise.
    assert [a.name for a in report.training_traffic.aggregations if a.noised] == [UPDATE]


def broken(clip=CLIP, multiplier=NOISE, **methods):
    return type("Broken", (NoisySum,), methods)(clip, multiplier, None)


def drawn_from(seed_of, scale=1.0):
    def draw(self, state, index, shape):
        words = tf.raw_ops.StatelessRandomUniformFullInt(
            shape=[3, *shape], seed=seed_of(state), dtype=tf.int64
        )
        return Mark.DRAW.on(tf.ensure_shape(scale * standard_normals(words), shape))

    return broken(draw=draw)


def fresh(state):
    return tf.raw_ops.RandomUniformInt(shape=[2], minval=tf.constant(0, tf.int64), maxval=1 << 60)


def twice_noised(self, sample_state, state):
    (one, after, event), (other, *_) = (
        NoisySum.get_noised_result(self, sample_state, state) for _ in range(2)
    )
    return tf.nest.map_structure(lambda a, b: (a + b) / 2, one, other), after, event


def noised_in_float32(self, sample_state, state):
    _, after, event = NoisySum.get_noised_result(self, sample_state, state)
    add = lambda total: total + NOISE * CLIP * tf.cast(self.draw(state, 0, total.shape), tf.float32)  # noqa: E731
    return tf.nest.map_structure(add, sample_state), after, event


def tripled(self, params, record):
    return tf.nest.map_structure(lambda vector: vector * 3.0, self.clip(params, record)[0])


UPDATE = "upload/model_update/0"
BROKEN_QUERIES = {
    "no noise": (
        lambda: broken(draw=lambda self, state, index, shape: tf.zeros(shape, tf.float64)),
        f"{UPDATE} reaches the model's weights without noise",
    ),
    "no clipping": (
        lambda: broken(preprocess_record=lambda self, params, record: record),
        f"{UPDATE} reaches the model's weights without clipping",
    ),
    "scaled after clipping": (lambda: broken(preprocess_record=tripled), "weights without clipping"),
    "zero noise": (lambda: broken(multiplier=0.0), "a standard deviation of 0, not 0.7"),
    "half the noise": (lambda: broken(multiplier=NOISE / 2), "a standard deviation of 0.35, not 0.7"),
    "nearly all the noise": (lambda: broken(multiplier=NOISE * 0.9999), "of 0.69993, not 0.7"),
    "half a draw": (
        lambda: drawn_from(lambda s: s.secret + fresh(s), 0.5),
        "draws that are not standard normal",
    ),
    "a wider clip": (lambda: broken(1.01 * CLIP, NOISE / 1.01), "clipped to a norm of 0.353489, not 0.35"),
    "a fixed seed": (
        lambda: drawn_from(lambda state: tf.constant([1, 2], tf.int64)),
        "weights without noise",
    ),
    "the secret alone": (lambda: drawn_from(lambda state: state.secret), "both a secret and fresh entropy"),
    "fresh words alone": (lambda: drawn_from(fresh), "both a secret and fresh entropy"),
    "one number for noise": (
        lambda: broken(draw=lambda self, state, index, shape: NoisySum.draw(self, state, index, ())),
        "exactly one draw",
    ),
    "two noisy copies": (lambda: broken(get_noised_result=twice_noised), "exactly one draw"),
    "added in float32": (lambda: broken(get_noised_result=noised_in_float32), "its noise in float64"),
    "not rounded": (
        lambda: broken(release=lambda self, noised, stddev: tf.cast(noised, tf.float32)),
        "is not rounded after it gets its noise",
    ),
    "rounded too finely": (
        lambda: broken(release=lambda self, noised, stddev: NoisySum.release(self, noised, stddev / 4)),
        "is not rounded to multiples of 0.00195312",
    ),
    "the stock query": (
        lambda: tfp.GaussianSumQuery(CLIP, NOISE * CLIP),
        "that our runtime could not feed it",
    ),
    "the secret as a metric": (
        lambda: broken(derive_metrics=lambda self, state: collections.OrderedDict(word=state.secret[0])),
        "word would show the noise, or its secret",
    ),
}


@pytest.mark.parametrize("halved", ["training", "evaluation"])
def test_half_the_noise_on_the_metrics_fails(halved, tmp_path, monkeypatch):
    made = iter(["training", "evaluation"])
    monkeypatch.setattr(
        noised_metrics,
        "NoisySum",
        lambda bound, multiplier, specs: NoisySum(bound, multiplier / (1 + (next(made) == halved)), specs),
    )
    message = failure_of(tmp_path, privacy="metrics_share: 0.1", more="")
    assert "upload/statistics gets noise with a standard deviation of" in message


@pytest.mark.parametrize("fault", BROKEN_QUERIES)
def test_a_broken_query_fails(fault, tmp_path, monkeypatch):
    make_query, message = BROKEN_QUERIES[fault]
    monkeypatch.setattr(aggregator, "mean_query", lambda *_: tfp.NormalizedQuery(make_query(), float(GOAL)))
    assert message in failure_of(tmp_path)


def wrap_aggregator(monkeypatch, change):
    """`change(state, update, output)` returns the output that the wrapped aggregator gives."""

    def build_aggregator(training, specs):
        inner = aggregator.build_aggregator(training, specs)

        @tff.federated_computation(*inner.next.type_signature.parameter)
        def next_fn(state, update, weight):
            return change(state, update, inner.next(state, update, weight))

        return tff.templates.AggregationProcess(inner.initialize, next_fn)

    monkeypatch.setattr(composing, "build_aggregator", build_aggregator)


def add_to_result(output, extra):
    add = tff.tensorflow.computation(lambda a, b: tf.nest.map_structure(tf.add, a, b))
    result = tff.federated_map(add, (output.result, extra))
    return tff.templates.MeasuredProcessOutput(output.state, result, output.measurements)


def test_a_second_sum_that_bypasses_the_aggregator_fails(tmp_path, monkeypatch):
    wrap_aggregator(
        monkeypatch, lambda state, update, output: add_to_result(output, tff.federated_sum(update))
    )
    assert f"{UPDATE}_1 reaches the model's weights without clipping or noise" in failure_of(tmp_path)


def test_a_second_noisy_sum_fails(tmp_path, monkeypatch):
    def twice(state, update, output):
        factory = tff.aggregators.DifferentiallyPrivateFactory(NoisySum(CLIP, NOISE, None))
        again = factory.create(update.type_signature.member)
        own = tff.federated_zip([state.query_state.numerator_state, state[1], state[2], state[3]])
        return add_to_result(output, again.next(own, update).result)

    wrap_aggregator(monkeypatch, twice)
    assert "a further noisy sum, which the accountant has not counted" in failure_of(tmp_path)


def test_a_call_that_cannot_be_classified_fails(tmp_path, monkeypatch):
    wrap_aggregator(
        monkeypatch, lambda state, update, output: add_to_result(output, tff.federated_mean(update))
    )
    assert "cannot classify a part of the compiled round: a call of federated_mean" in failure_of(tmp_path)


def test_broadcasting_the_secret_fails(tmp_path, monkeypatch):
    def leak(state, update, output):
        tff.federated_broadcast(state.query_state.numerator_state.secret)
        return output

    wrap_aggregator(monkeypatch, leak)
    assert "/secret would show the noise, or its secret" in failure_of(tmp_path, mechanism="BLT")


def with_secure_count(state, update, output):
    one = tff.federated_value(collections.OrderedDict(census=np.int32(1)), tff.CLIENTS)
    count = tff.federated_secure_sum_bitwidth(one, collections.OrderedDict(census=1))
    return tff.templates.MeasuredProcessOutput(output.state, output.result, count)


def test_a_further_metric_is_listed_as_not_covered(tmp_path, monkeypatch):
    wrap_aggregator(monkeypatch, with_secure_count)
    report = build(tmp_path).report
    (census,) = (a for a in report.training_traffic.aggregations if a.name == "upload/census")
    assert (census.method, census.noised) == ("secure sum", False)
    assert "upload/census leaves devices without noise." in report.privacy.not_covered


def test_a_further_metric_fails_a_task_that_releases_only_noised_values(tmp_path, monkeypatch):
    wrap_aggregator(monkeypatch, with_secure_count)
    assert "upload/census leaves devices" in failure_of(tmp_path, privacy="release_only_noised_values: true")
