"""The command line as a user meets it. What needs a process of its own is in test_process.py."""

import gzip
import json

import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import text_format

import task_builder
from task_builder import cli
from task_builder.bundle.contents import read_round
from task_builder.report.sections.task_facts import task_facts
from task_builder.runtime.round.checkpoints import encode_checkpoint
from tests import builds, outside
from tests.odp_server import OdpTask, weights_in


@pytest.fixture
def run(capfd, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capfd.readouterr()
        status = cli.run([str(argument) for argument in arguments])
        return status, *capfd.readouterr()

    return run


@pytest.fixture
def spec(tmp_path):
    """Calibrated, and free of warnings."""
    builds.linear_model().save(tmp_path / "model.keras")
    config = builds.make_spec(
        "BLT",
        privacy="noise_multiplier: 0 metrics_share: 0.1",
        more='model { path: "model.keras" } targets: ["tff", "odp"]',
    )
    learning = config.federated_learning
    learning.learning_process.runtime_config.report_goal = learning.evaluation.report_goal = 1000
    (tmp_path / "spec.textproto").write_text(text_format.MessageToString(config))
    return tmp_path / "spec.textproto"


def edit(spec, old, new):
    spec.write_text(spec.read_text().replace(old, new, 1))


def test_build_writes_the_bundle_and_json_prints_only_the_report(run, spec, tmp_path):
    status, out, _ = run("--task_config", spec, "--format=json", "--strict", "--population_name", "renamed")
    assert status == 0
    bundle = task_builder.load_bundle(tmp_path / "out" / "renamed")
    assert out == (bundle.path / "report.json").read_text()
    report = json.loads(out)
    assert report["privacy"]["epsilon"] == pytest.approx(10, rel=1e-3)
    assert report["dp_hyperparameters"]["dp_epsilon"] >= report["privacy"]["epsilon"]
    assert [(f["name"], f["stored_as"], f["shape"]) for f in report["example_schema"]] == [
        ("x", "float_list", [builds.FEATURES]),
        ("y", "int64_list", [1]),
    ]
    assert (
        text_format.Parse((bundle.path / "report.textproto").read_text(), task_builder.TaskReport())
        == bundle.report
    )
    assert task_builder.check(bundle.path / "spec.textproto").privacy == bundle.report.privacy
    odp = [
        f"odp/{phase}/{name}"
        for phase in ("training", "evaluation")
        for name in ("plan.pb", "checkpoint.ckp")
    ]
    assert {
        "tff/training/get_model_weights.pb",
        "tff/evaluation/next.pb",
        *odp,
    } <= bundle.manifest.files.keys()


@pytest.mark.parametrize(("mode", "phase"), [("TRAINING_ONLY", "training"), ("EVAL_ONLY", "evaluation")])
def test_a_mode_builds_only_its_own_process(run, spec, mode, phase, tmp_path):
    edit(spec, "TRAINING_AND_EVAL", mode)
    assert run("--config", spec, "--output_dir=b")[0] == 0
    assert [[path.name for path in (tmp_path / "b" / target).iterdir()] for target in ("tff", "odp")] == [
        [phase]
    ] * 2
    assert task_builder.load_bundle("b").report.privacy.epsilon == pytest.approx(10, rel=1e-3)


@pytest.mark.parametrize("privacy", ["", "metrics_share: 0.1"])
def test_eval_only_takes_the_state_of_the_training_that_its_spec_describes(tmp_path, privacy):
    trained, evaluating = (
        builds.build(
            tmp_path / mode, builds.make_spec("BLT", privacy=privacy, more=f"mode: {mode}"), targets=["tff"]
        )
        for mode in ("TRAINING_ONLY", "EVAL_ONLY")
    )
    assert evaluating.evaluation_process().state_type == trained.training_process().state_type
    with pytest.raises(task_builder.InputError, match="no training process"):
        evaluating.training_process()


def test_eval_only_needs_no_training_settings(tmp_path):
    spec = builds.make_spec(more="mode: EVAL_ONLY")
    spec.ClearField("differential_privacy")
    spec.differential_privacy.exact_metrics = True
    spec.federated_learning.ClearField("learning_process")
    bundle = builds.build(tmp_path / "bundle", spec)
    task, client = OdpTask(bundle.path / "odp/evaluation", tmp_path), builds.make_clients()[1]
    _, metrics = task.run_round(
        task.checkpoint, [builds.to_examples(read_round(bundle, "evaluation").schema, client), []]
    )
    expected = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)(
        client[1], builds.linear_model()(client[0])
    )
    assert metrics["server/eval/loss"] == pytest.approx(float(expected), abs=1e-6)


def test_metrics_that_do_not_fit_are_rejected_with_the_reason(run, spec, tmp_path):
    names = ("auc-roc", "mean_squared_error", "acuracy", "accuracy", "accuracy")
    edit(spec, "metrics_share: 0.1", "metrics_share: 0.9")  # So that each is readable.
    edit(spec, "metrics {", "".join(f'metrics {{ name: "{name}" }}\n' for name in names) + "metrics {")
    status, out, err = run("--config", spec, "--targets=tff", "--format", "json")
    results = json.loads(out)["metric_results"]
    assert status == 0
    assert results["accepted_metrics"] == "accuracy, sparse_categorical_accuracy"
    assert results["rejected_metrics"] == "acuracy, auc-roc, mean_squared_error"
    assert all(rejection["reason"] in err for rejection in results["rejections"])
    assert err.count("spec.textproto:") == err.count("warning:") == 3
    assert run("--config", spec, "--strict")[0] == 2


def test_noise_over_the_budget(run, spec):
    edit(spec, "type: BLT", "type: BLT noise_multiplier: 0.5")
    status, out, err = run("check", "--config", spec)
    assert (status, out) == (2, "")
    assert "over the budget of 10" in err
    privacy = json.loads(run("check", "--config", spec, "--skip_dp_check", "--format=json")[1])["privacy"]
    assert privacy["verdict"] == "OVER_BUDGET"
    assert privacy["epsilon"] > 10
    assert run("check", "--config", spec, "--skip_dp_check=false")[0] == 2
    assert run("check", "--config", spec, "--skip_dp_check", "--noskip_dp_check")[0] == 2


def test_no_aggregator_gives_no_number(run, spec):
    report = json.loads(run("check", "--config", spec, "--skip_dp_aggregator", "--format=json")[1])
    assert report["privacy"]["verdict"] == "NO_GUARANTEE"
    assert not {"epsilon", "dp_epsilon"} & {*report["privacy"], *report["dp_hyperparameters"]}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "--config"),
        (["chek"], "did you mean check?"),
        (["spec.textproto"], "a spec goes after --config"),
        (["--confg=spec.textproto"], "did you mean --config?"),
        (["--config=spec.textproto", "--strict=maybe"], "true or false"),
        (["--config=spec.textproto", "--targets=tff,opd"], "odp"),
        (["--config=spec.textproto", "--targets="], "no target"),
        (["--config=nowhere.textproto"], "cannot read the spec"),
        (["--config=spec.textproto", "--saved_model=nowhere"], "there is no model at"),
        (["--config=spec.textproto", "--saved_model=spec.textproto"], "model"),
        (["--config=spec.textproto", "--output_dir=model.keras"], "this is a file"),
        (["--config=spec.textproto", "--population_name=../up"], "population_name"),
        (["init", "--saved_model=model.keras"], "will not be replaced"),
        (["init", "--saved_model=model.keras", "--output=new", "--clients=1"], "from 2 to 10,000"),
        (
            ["init", "--saved_model=model.keras", "--output=new", "--population_name=a/../b"],
            "population_name",
        ),
        (["export", "nowhere", "--checkpoint=c", "--output=m.keras"], "not a bundle"),
    ],
)
def test_a_mistake_gets_one_message_and_status_2(run, spec, arguments, message, tmp_path):
    status, out, err = run(*arguments)
    assert (status, out, err.count("error:")) == (2, "", 1)
    assert message in err
    assert sorted(path.name for path in tmp_path.rglob("*") if path.is_file()) == [
        "model.keras",
        "spec.textproto",
    ]


def test_a_missing_model_is_blamed_on_the_spec_only_if_the_spec_named_it(run, spec, tmp_path):
    (tmp_path / "model.keras").unlink()
    assert 'path: "model.keras"' in run("--config", spec)[2]
    assert 'path: "model.keras"' not in run("--config", spec, "--saved_model=nowhere")[2]


def test_a_fault_of_ours_shows_a_traceback_only_when_verbose(run, spec, monkeypatch):
    monkeypatch.setattr("task_builder.api.check.resolve", lambda *_: 1 / 0)
    status, _, err = run("check", "--config", spec)
    assert (status, "Traceback" in err, "ZeroDivisionError" in err) == (1, False, True)
    assert "Traceback" in run("check", "--config", spec, "--verbose")[2]


def test_init_writes_a_spec_that_builds_as_it_stands(run, spec):
    assert run("init", "--saved_model=model.keras", "--output=task/starter.textproto")[0] == 0
    assert run("--config=task/starter.textproto", "--strict")[0] == 0


@pytest.mark.parametrize("clients", [2, 7, 10_000])
def test_init_sizes_a_task_that_the_clients_can_fill(run, spec, clients):
    assert (
        run("init", "--saved_model=model.keras", "--output=small.textproto", f"--clients={clients}")[0] == 0
    )
    status, out, _ = run("check", "--config=small.textproto", "--format=json")
    report = json.loads(out)
    assert (status, report["privacy"]["epsilon"]) == (0, pytest.approx(8, rel=1e-3))
    assert 0.5 * clients <= int(report["task"]["report_goal"]) <= clients


def test_a_summary_lists_no_metric_for_a_task_that_sends_none(tmp_path):
    for is_silent in (True, False):
        privacy = f"noise_multiplier: 1 release_only_noised_values: {str(is_silent).lower()}"
        spec = builds.make_spec(privacy=privacy, more="mode: TRAINING_ONLY")
        facts = dict(task_facts(builds.build(tmp_path / "bundle", spec, targets=["tff"]).report))
        assert facts["Metrics"].startswith("none" if is_silent else "loss")


def test_export(run, spec, tmp_path):
    run("--config", spec, "--output_dir=b")
    x = builds.make_clients()[1][0]
    assert run("export", "b", "--checkpoint=b/odp/training/checkpoint.ckp", "--output=same.keras")[0] == 0
    np.testing.assert_array_equal(tf.keras.models.load_model("same.keras")(x), builds.linear_model()(x))

    task = OdpTask(tmp_path / "b/odp/training", tmp_path)
    state, _ = task.run_round(task.checkpoint, [[], []])
    (tmp_path / "from_server").write_bytes(gzip.compress(state))
    assert run("export", "b", "--checkpoint=from_server", "--output=noised.npz")[0] == 0
    np.testing.assert_array_equal(np.load("noised.npz")["trainable/0"], weights_in(state)[0])
    task_builder.export(task_builder.load_bundle("b"), "from_server", "again.npz")
    np.testing.assert_array_equal(np.load("again.npz")["trainable/0"], weights_in(state)[0])

    names = [f"server/global_model_weights/trainable/{index}" for index in range(2)]
    for data, message in (
        (state[:-20], "cut short"),
        (task.broadcast(state), "has 0 weight tensors"),
        (encode_checkpoint(dict.fromkeys(names, np.zeros(2, np.float32))), "has shape (2,), but (5, 3)"),
    ):
        (tmp_path / "bad").write_bytes(data)
        status, _, err = run("export", "b", "--checkpoint=bad", "--output=bad.npz")
        assert (status, message in err) == (2, True)
    assert run("export", "b", "--checkpoint=from_server", "--output=b/model/weights.npz")[0] == 2


@outside.needs_shared
def test_odps_mnist_spec_stops_with_its_real_epsilon(run):
    status, _, err = run("--config", outside.ODP_SAMPLE / "configs/mnist_cnn_task_config.pbtxt")
    assert status == 2
    assert "over the budget of 10, given that devices are not sampled" in err and "help: remove it" in err


@outside.needs_shared
@pytest.mark.parametrize("name", ["cnn", "mlp_dropout"])
def test_files_from_keras_3_build_with_no_skip_flags(run, name):
    assert run("init", "--saved_model", outside.SHARED / "keras3" / f"{name}.keras")[0] == 0
    status, out, _ = run("--config=spec.textproto", "--targets=edge,odp", "--format=json")
    assert status == 0 and [each["field"][-18:] for each in json.loads(out)["diagnostics"]] == [
        "minimum_separation"
    ]
    assert all(task_builder.load_bundle("out/my_task").has(each, "training") for each in ("litert", "odp"))
