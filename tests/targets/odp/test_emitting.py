import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import text_format

from task_builder import InputError
from task_builder.bundle.contents import read_round
from task_builder.compiler.litert import rewrite
from task_builder.proto import plan_pb2, tasks_pb2
from task_builder.runtime.data import encode_examples, write_records
from task_builder.runtime.round.checkpoints import decode_checkpoint
from task_builder.spec.text.reading import read_spec
from task_builder.targets.odp import emitter
from tests import builds, outside
from tests.odp_server import OdpTask, weights_in

pytestmark = pytest.mark.slow
SETTINGS = """
policies {
  min_separation_policy { minimum_separation: 2 current_index: 5 }
  data_availability_policy { min_example_count: 7 }
}
federated_learning {
  learning_process { runtime_config { report_goal: 10 example_selector_uri: "app://train" } }
  evaluation { report_goal: 20 over_selection_rate: 0.5 evaluation_traffic: 0.999 checkpoint_selector: "every_6_hour" }
}
"""


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return builds.build(tmp_path_factory.mktemp("bundle"), builds.make_spec("BLT", more=SETTINGS))


def field(number, value):
    """Protobuf's wire format by hand, for small field numbers."""

    def varint(n):
        return bytes([n]) if n < 128 else bytes([n & 127 | 128]) + varint(n >> 7)

    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    return varint(number << 3 | 2) + varint(len(value)) + value


def task_bytes(bundle, phase):
    text = (bundle.path / "odp" / phase / "task.textproto").read_text()
    return text_format.Parse(text, tasks_pb2.Task()).SerializeToString()


def expected_task(sizes, info):
    head = field(1, b"test") + field(3, 8) + field(4, sizes[0]) + field(5, sizes[1])
    return head + field(14, b"341812000") + field(15, b"999999999") + field(20, info)


def test_training_task_on_the_wire(bundle):
    separation = field(1, b"min_sep_policy") + field(2, field(1, 5) + field(2, 2))
    availability = field(1, b"data_availability_policy") + field(3, field(1, 7))
    info = field(1, 100) + field(2, field(1, field(1, separation) + field(1, availability)))
    assert task_bytes(bundle, "training") == expected_task((10, 13), info)


def test_evaluation_task_on_the_wire_stays_within_the_weights_limit(bundle):
    info = field(1, 10_000) + field(3, field(1, field(2, field(1, 6))) + field(2, b"test") + field(3, 1))
    assert task_bytes(bundle, "evaluation") == expected_task((20, 30), info)


def test_a_device_gets_its_selector_and_no_server_state(bundle, tmp_path):
    data = (bundle.path / "odp/training/client_only_plan.pb").read_bytes()
    plan = plan_pb2.ClientOnlyPlan.FromString(data)
    assert plan.phase.tensorflow_spec.example_selector.collection_uri == "app://train"
    assert field(2, b"app://train") in plan.tflite_graph
    task = OdpTask(bundle.path / "odp/training", tmp_path)
    state = decode_checkpoint(task.checkpoint)
    (secret,) = (value for name, value in state.items() if name.endswith("/secret"))
    assert secret.tobytes() not in data
    assert weights_in(task.checkpoint)[0].tobytes() not in data
    assert sorted(decode_checkpoint(task.broadcast(task.checkpoint))) == [
        "broadcast/aggregator/query_state/numerator_state/clip_norm",
        "broadcast/global_model_weights/trainable/0",
        "broadcast/global_model_weights/trainable/1",
    ]


def test_an_evaluation_checkpoint_holds_only_the_weights_and_the_tasks_name(bundle):
    state = decode_checkpoint((bundle.path / "odp/evaluation/checkpoint.ckp").read_bytes())
    assert sorted(state) == ["origin", *(f"server/global_model_weights/trainable/{n}" for n in range(2))]


def test_frozen_weights_stay_identical_under_noise_and_regularization_counts(tmp_path):
    layers = tf.keras.layers
    head = layers.Dense(builds.CLASSES, kernel_regularizer=tf.keras.regularizers.L2(0.1))
    frozen = [layers.Dense(4, trainable=False), layers.BatchNormalization(trainable=False)]
    model = tf.keras.Sequential([tf.keras.Input([builds.FEATURES]), *frozen, head])
    bundle = builds.build(tmp_path / "bundle", builds.make_spec(privacy="noise_multiplier: 1"), model)
    training, evaluation = (
        OdpTask(bundle.path / "odp" / phase, tmp_path) for phase in ("training", "evaluation")
    )
    client = builds.make_clients()[2]
    examples = [builds.to_examples(read_round(bundle, "training").schema, client), []]
    state, _ = training.run_round(training.checkpoint, examples)
    for found, weight in zip(weights_in(state, "non_trainable"), model.non_trainable_weights, strict=True):
        assert found.tobytes() == weight.numpy().tobytes()

    head.set_weights(weights_in(state))
    model.compile(loss=tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    loss = evaluation.run_round(state, examples)[1]["server/eval/loss"]
    assert loss == pytest.approx(model.evaluate(*client, verbose=0), abs=1e-5)


def test_an_op_that_android_lacks_stops_the_build_unless_skipped(tmp_path, monkeypatch):
    monkeypatch.delitem(rewrite.RULES, "EluGrad")
    layers = [tf.keras.layers.Dense(4, "elu", name="hidden"), tf.keras.layers.Dense(builds.CLASSES)]
    model = tf.keras.Sequential([tf.keras.Input([builds.FEATURES]), *layers])
    with pytest.raises(InputError, match=r"(?s)EluGrad.*hidden.*--skip_flex_ops_check"):
        builds.build(tmp_path, builds.make_spec(), model)
    report = builds.build(tmp_path, builds.make_spec(), model, skip_flex_ops_check=True).report
    assert list(report.android.unsupported_ops) == ["EluGrad"]
    assert any("EluGrad" in entry.message for entry in report.diagnostics)


def test_a_flatbuffer_that_cannot_run_is_not_shipped(tmp_path, monkeypatch):
    build_flatbuffer = emitter.build_flatbuffer

    def reading_a_wrong_name(client, selector):
        program = build_flatbuffer(client, selector)
        return type(program)(
            **{**vars(program), "flatbuffer": program.flatbuffer.replace(b"broadcast/", b"elsewhere/")}
        )

    monkeypatch.setattr(emitter, "build_flatbuffer", reading_a_wrong_name)
    with pytest.raises(InputError, match="failed its trial run"):
        builds.build(tmp_path / "bundle", builds.make_spec())
    assert list(tmp_path.iterdir()) == []


def test_a_flatbuffer_with_wrong_numbers_draws_a_warning(tmp_path, monkeypatch):
    def warnings():
        layers = [tf.keras.layers.Dense(20, "elu"), tf.keras.layers.Dense(builds.CLASSES)]
        model = tf.keras.Sequential([tf.keras.Input([builds.FEATURES]), *layers])
        report = builds.build(tmp_path, builds.make_spec(), model).report
        return [entry for entry in report.diagnostics if "away from TensorFlow's" in entry.message]

    assert warnings() == []
    monkeypatch.setitem(rewrite.RULES, "EluGrad", lambda op: [-op.inputs[0]])
    assert len(warnings()) == 1


@outside.needs_shared
@pytest.mark.parametrize("config", ["keras_task_config", "keras_task_config_build_artifact_only"])
def test_odps_sample(config, tmp_path):
    sample, odp_round = outside.ODP_SAMPLE, outside.load_odp_round()
    spec = read_spec(sample / "configs" / f"{config}.pbtxt").config
    unchanged = builds.build(tmp_path / "unchanged", spec, sample / "keras_model", skip_dp_check=False)
    assert unchanged.report.privacy.verdict == unchanged.report.privacy.GUARANTEED
    privacy = spec.differential_privacy
    privacy.sampling, privacy.population_size, privacy.exact_metrics = "POISSON", 3_000_000, True
    bundle = builds.build(tmp_path / "bundle", spec, sample / "keras_model", skip_dp_check=False)
    assert 0.222 <= bundle.report.privacy.noise_multiplier <= 0.222 * 1.005
    assert bundle.manifest.files["odp/training/client_only_plan.pb"].size <= 31_698

    schema, generator = read_round(bundle, "evaluation").schema, np.random.default_rng(0)
    records = [tmp_path / f"{size}.tfrecord" for size in (4, 11)]
    for path in records:
        size = int(path.stem)
        x, y = (
            generator.random((size, *schema.inputs[0].shape)),
            generator.integers(0, 2, (size, *schema.label.shape)),
        )
        write_records(path, encode_examples(schema, {"x": x, "y": y}))

    def loss(plan, client_plan, flat):
        state = (sample / "plans/initial_state.server.ckp").read_bytes()
        _, metrics = odp_round.run_round(plan.read_bytes(), client_plan.read_bytes(), state, records, flat)
        (value,) = (value for name, value in metrics.items() if name.endswith("/loss"))
        return value

    ours = bundle.path / "odp/evaluation"
    # ODP's own plan loses devices when there are two layers of aggregators.
    theirs = loss(sample / "plans/eval_plan.pb", sample / "plans/eval_client_only_plan.pb", flat=True)
    assert loss(ours / "plan.pb", ours / "client_only_plan.pb", flat=False) == pytest.approx(theirs, abs=1e-5)
    noised = unchanged.path / "odp/evaluation"
    assert abs(loss(noised / "plan.pb", noised / "client_only_plan.pb", flat=False)) <= 10  # The cap.
