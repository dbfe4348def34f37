"""`init`, `plan` and `tune` for sites, the errors of a rare outcome's metrics, and plans/hospitals."""

import collections
import csv
import math
import pathlib
import runpy

import numpy as np
import optuna
import pytest
import tensorflow as tf

import task_builder
from task_builder import InputError, cli
from task_builder.bundle.contents import initial_weights
from task_builder.local.runs.datasets import open_datasets
from task_builder.local.simulate.player import RoundPlayer, Seeds
from task_builder.local.tune.site_space import SiteSpace
from task_builder.local.tune.study import measured_space
from task_builder.report.render.terminal import render_summary
from task_builder.spec.resolve.options import ResolveOptions
from task_builder.spec.resolve.resolver import resolve
from task_builder.spec.text.editing import changed_config
from task_builder.spec.text.reading import parse_spec, read_spec
from tests.records import tasks
from tools.measure_hospitals import Study

pytestmark = pytest.mark.slow
PLAN = pathlib.Path(__file__).parents[2] / "plans" / "hospitals"
SPEC = PLAN / "spec.textproto"
VISITS = """\
patient_id,clinic,age,lab,died
p1,St Mary's,61,7351,no
p1,St Mary's,62,12,no
p2,St Mary's,47,5,yes
p3,north,55,9,no
"""
BATCH, STEPS = "batch_size", "max_training_batches_per_client"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def init(capfd):
    """Gives the spec, or None, and what was said about it."""

    def init(table, *flags):
        for name in ("spec.textproto", "model.keras"):
            pathlib.Path(name).unlink(missing_ok=True)
        if table:
            pathlib.Path("visits.csv").write_text(table)
        status = cli.run(["init", *(["--data=visits.csv"] if table else []), *flags])
        return None if status else read_spec("spec.textproto").config, capfd.readouterr().err

    return init


def sizes(spec):
    return {site.name: site.size for site in spec.differential_privacy.sites}


def bias():
    return tf.keras.models.load_model("model.keras").get_weights()[1].item()


def test_a_public_table_gives_its_people_its_sites_and_its_outcomes_share(init):
    spec, said = init(VISITS, "--sites=2", "--public_data")
    assert (spec.data.person_column, spec.data.client_column) == ("patient_id", "clinic")
    assert "looks like a person's id" in said
    assert [column.name for column in spec.data.columns] == ["age", "lab"]
    assert sizes(spec) == {"St-Mary-s": 2, "north": 1} and spec.differential_privacy.sites_per_person == 1
    assert spec.model.outcome_share == 0.25 and bias() == pytest.approx(math.log(1 / 3))
    assert task_builder.check("spec.textproto").privacy.epsilon == pytest.approx(2, abs=0.01)


def test_an_id_at_two_sites_is_accounted_for(init):
    spec, said = init(VISITS.replace("p3", "p1"), "--sites=2", "--public_data")
    assert spec.differential_privacy.sites_per_person == 2 and "an id is at 2 sites" in said


def test_ids_without_repeats_leave_each_record_as_the_unit(init):
    spec, said = init(VISITS.replace("p1", "p0", 1), "--sites=2", "--public_data", "--epsilon=1")
    assert not spec.data.person_column and spec.data.ignore_columns == ["patient_id"]
    assert sizes(spec) == {"St-Mary-s": 3, "north": 1} and "each row is protected" in said
    assert spec.policies.model_release_policy.dp_target_epsilon == 1


def test_each_file_of_a_folder_is_a_site(init):
    pathlib.Path("sites").mkdir()
    for name, rows in (("a", "p1,1,0\np1,2,0\np2,3,1\n"), ("b", "p3,4,0\n")):
        pathlib.Path(f"sites/{name}.csv").write_text(f"mrn,age,label\n{rows}")
    assert sizes(init("", "--sites=2", "--data=sites", "--public_data")[0]) == {"a": 2, "b": 1}


def test_private_tables_with_other_values_give_the_same_spec_and_model(init):
    flags = ("--sites=2", "--label_column=died", "--class_names=no,yes")
    spec, said = init(VISITS, *flags)
    assert bias() == 0 and not (spec.model.outcome_share or sizes(spec))
    assert all(part in said for part in ("--outcome_share", "persons_per_site", "sites_per_person"))
    other = "patient_id,clinic,age,lab,died\nq,east,1,2,yes\nq,east,3,4,yes\nr,west,5,6,no\n"
    assert init(other, *flags)[0] == spec
    assert init(VISITS, *flags, "--outcome_share=0.03")[0].model.outcome_share == 0.03
    assert bias() == pytest.approx(math.log(3 / 97))


@pytest.mark.parametrize(("table", "person"), [("", ""), ("", "who"), (VISITS, "patient_id")])
def test_the_spec_for_a_given_model_builds(init, table, person):
    layers = [tf.keras.Input([2]), tf.keras.layers.Dense(1, "sigmoid")]
    tf.keras.Sequential(layers).save("own.keras")
    flags = ["--public_data"] if table else [f"--person_column={person}"]
    spec, _ = init(table, "--sites=2", "--saved_model=own.keras", *flags)
    assert spec.data.person_column == person
    assert spec.data.input_columns == (["age", "lab"] if table else [])
    privacy = task_builder.build("spec.textproto", output_dir="out").report.privacy
    assert privacy.verdict == privacy.GUARANTEED and privacy.HasField("records")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--sites=3 --public_data", "--sites is 3, but the data has 2"),
        ("--sites=0", "--sites is 0"),
        ("--sites=2 --clients=5", "each size the task"),
        ("--sites=2 --epsilon=0", "--epsilon is 0"),
        ("--person_column=patient_id", "needs --sites"),
        ("--sites=2 --person_column=nobody", "correct --person_column"),
        ("--sites=2 --person_column=clinic --client_column=clinic", "name the same column"),
        ("--sites=2 --outcome_share=3", "0.03 means 3%"),
        ("--sites=2 --outcome_share=0.1 --label_column=age --loss=mean_squared_error", "two classes"),
    ],
)
def test_a_mistake_in_inits_flags_is_named(init, flags, message):
    spec, said = init(VISITS, *flags.split())
    assert spec is None and message in said


def test_plan_fills_in_the_steps_and_takes_the_smallest_batch_with_nearly_the_least_noise():
    config = changed_config(read_spec(SPEC).config, {"policies.dataset_policy": None})
    config.differential_privacy.ClearField("clip_norm")
    pathlib.Path("spec.textproto").write_text(str(config))
    choices = task_builder.plan("spec.textproto").choices
    near = [each for each in choices if each.noise.stddev <= 1.05 * min(c.noise.stddev for c in choices)]
    assert 1 < len(near) < len(choices)
    assert choices[0].steps.batch_size == min(each.steps.batch_size for each in near)
    assert cli.run(["plan", "--config=spec.textproto", "--output=spec.textproto"]) == 0
    planned = read_spec("spec.textproto").config
    assert planned.policies.dataset_policy.max_training_batches_per_client == 10
    assert planned.differential_privacy.clip_norm == 1.6
    noise = task_builder.check("spec.textproto").privacy.noise.model_stddev
    assert noise == pytest.approx(choices[0].noise.stddev)


def test_plan_shortens_the_steps_that_it_adds_and_keeps_a_given_noise():
    changes = task_builder.plan(tasks.spec()).choices[0].changes
    assert changes[f"policies.dataset_policy.{STEPS}"] == 34
    rate = changes["federated_learning.learning_process.client_learning_rate"]
    assert 34 * rate == pytest.approx(2 * tasks.RATE, rel=0.01)
    with pytest.raises(InputError, match="noise_multiplier is set"):
        task_builder.plan(tasks.spec(tasks.NOISE_OFF))


def task_of(config):
    return resolve(parse_spec(str(config).encode(), "spec.textproto", "."), ResolveOptions()).task


def test_a_trial_is_the_task_that_its_spec_resolves_to():
    config = read_spec(SPEC).config
    space = SiteSpace(task_of(config))
    settings = space.settings({name: low * 1.7 for name, (low, _) in space.ranges.items()})
    assert settings[BATCH] != 400 and settings[STEPS] != 10
    tried, written = space.task_with(settings), task_of(changed_config(config, space.changes(settings)))
    assert (
        tried.privacy.noise_multiplier
        == written.privacy.noise_multiplier
        != space.task.privacy.noise_multiplier
    )
    assert tried.privacy.request.records == written.privacy.request.records
    assert tried.training.client_optimizer == written.training.client_optimizer
    assert set(SiteSpace(space.task, keeps_noise=True).start) == {"client_learning_rate", "clip_norm"}


def test_a_study_of_records_from_an_earlier_release_keeps_its_settings():
    study = optuna.create_study()
    study.set_user_attr("update_norms", [])
    space = measured_space(study, task_of(tasks.spec()), None, keeps_noise=False)
    assert set(space.start) == {"client_learning_rate", "server_learning_rate", "clip_norm"}


def test_init_and_tune_come_near_the_pooled_model(tmp_path, capfd):
    study = Study(tmp_path, 0)
    tuned = study.tuned(2)
    said = capfd.readouterr().err
    assert "A fifth of each site's people are held out" in said and "complete, loss" in said
    assert study.scores(tuned, [1, 2])[0] > study.pooled()[0] - 0.03


def test_a_model_that_starts_at_even_odds_is_judged_by_its_area(tmp_path):
    runpy.run_path(str(PLAN / "make_inputs.py"))["write_table"](tmp_path / "visits.csv")
    layers = [tf.keras.Input([28]), tf.keras.layers.Dense(1, "sigmoid", kernel_initializer="zeros")]
    tf.keras.Sequential(layers).save("model.keras")
    options = task_builder.TuneOptions(trials=1, rounds=1, metric="auto")
    assert task_builder.tune(SPEC, "visits.csv", options, model="model.keras").goal.metric == "auc-roc"


def test_the_plan_describes_its_table_and_builds_without_a_warning(tmp_path):
    runpy.run_path(str(PLAN / "make_inputs.py"))["write_inputs"](tmp_path)
    with (tmp_path / "data/visits.csv").open() as file:
        rows = list(csv.DictReader(file))
    people = collections.Counter(site for site, _ in {(row["hospital"], row["patient_id"]) for row in rows})
    assert people == sizes(read_spec(SPEC).config) and len(rows) > 2.5 * people.total()
    assert np.mean([int(row["readmitted"]) for row in rows]) == pytest.approx(0.03, abs=0.003)
    task_builder.build(SPEC, task_builder.Options(strict=True), model="model.keras", output_dir="out")


def screening(model=""):
    return tasks.spec(
        f'mode: TRAINING_AND_EVAL model {{ loss: "binary_crossentropy" {model} }}',
        "policies { model_release_policy { num_max_training_rounds: 1 dp_target_epsilon: 8 } }",
        "differential_privacy { records_per_site: 1500 metrics_share: 0.8 }",
        """federated_learning {
          learning_process {
            metrics { name: "auc-roc" parameter: "num_thresholds=20" }
            metrics { name: "recall" }
          }
          evaluation { report_goal: 3 }
        }""",
    )


def errors(report):
    return {each.metric: each for each in report.privacy.metrics.standard_errors}


def test_with_no_stated_share_the_report_says_how_rare_the_outcome_may_be():
    report = task_builder.check(screening())
    assert not report.diagnostics  # Such as of evaluation_traffic, which sites ignore.
    assert "readable only if the outcome's share is over" in " ".join(render_summary(report).split())
    assert not errors(report)["loss"].HasField("least_outcome_share")
    for metric in ("auc-roc_num_thresholds_20", "recall"):
        least = errors(report)[metric].least_outcome_share
        for share, is_useless in ((0.9 * least, True), (1.1 * least, False), (1 - 0.9 * least, True)):
            stated = task_builder.check(screening(f"outcome_share: {share}"))
            assert errors(stated)[metric].useless == is_useless
            assert "readable only if" not in render_summary(stated)


@pytest.mark.parametrize("share", [0.03, 0.5])
def test_the_expected_error_is_the_spread_of_noised_evaluations(tmp_path, share):
    random = np.random.default_rng(0)
    y = random.permutation(np.arange(4500) < share * 4500).astype(int)
    np.savez("data.npz", x=(random.normal(size=4500) + y - 0.5).astype(np.float32)[:, None], y=y)
    model = tf.keras.Sequential(
        [tf.keras.Input([1], name="x"), tf.keras.layers.Dense(1, kernel_initializer="ones")]
    )
    spec = screening(f"outcome_share: {share}")
    bundle = task_builder.build(spec, model=model, output_dir=tmp_path / "out")
    with RoundPlayer(bundle, "evaluation") as player:
        state, options = (
            player.runner.initialize(initial_weights(bundle), None),
            task_builder.SimulationOptions(split=3),
        )
        with open_datasets("data.npz", player.runner.round.schema, spec, options) as data:
            runs = [player.play(state, data.training, range(3), seeds=Seeds(seed))[1] for seed in range(60)]
    for metric in ("auc-roc_num_thresholds_20", "recall"):
        spread = np.std([run[f"eval/{metric}"] for run in runs])
        # The estimate is for an area of a half, and a good model has somewhat more.
        assert 0.6 < spread / errors(bundle.report)[metric].evaluation < 1.6
