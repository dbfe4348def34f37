import contextlib
import dataclasses
import json
import shutil
import subprocess

import numpy as np
import optuna
import pytest
from google.protobuf import text_format

import task_builder
from task_builder import InputError, SimulationOptions, TuneOptions, cli
from task_builder.api.check import Options, run_front_end
from task_builder.local.tune.results import Goal, Outcome
from task_builder.local.tune.space import Space
from task_builder.local.tune.study import Search, open_study
from task_builder.runtime.data import encode_examples, write_records
from task_builder.runtime.schema import ExampleSchema, Feature
from task_builder.spec.text.editing import changed_config
from tests import builds
from tests.local import runs

pytestmark = pytest.mark.slow
SPEC = """
# A comment to keep.
population_name: "tuned"
mode: TRAINING_AND_EVAL
targets: ["tff"]
model { path: "model.keras" loss: "sparse_categorical_crossentropy" from_logits: true }
policies {
  min_separation_policy { minimum_separation: 5 }
  model_release_policy { num_max_training_rounds: 10 dp_target_epsilon: 2 }
}
federated_learning {
  learning_process {
    client_learning_rate: 0.01 server_learning_rate: 0.01 runtime_config { report_goal: 200 }
    metrics { name: "accuracy" }
  }
  evaluation { checkpoint_selector: "every_5_round" report_goal: 100 evaluation_traffic: 0.1 }
}
differential_privacy { type: BLT clip_norm: 0.1 population_size: 100000 }
"""


@pytest.fixture
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "spec.textproto").write_text(SPEC)
    builds.linear_model().save("model.keras")
    clients = [(x, x[:, :3].argmax(axis=1)[:, None]) for x, _ in builds.make_clients([6] * 15 + [60])]
    runs.write_clients("data.npz", clients[:-1])
    np.savez("held_out.npz", x=clients[-1][0], y=clients[-1][1])
    return tmp_path


def test_the_written_spec_builds_and_simulates_as_its_trial_did(inputs, capfd):
    options = TuneOptions(trials=4, cohort=4, eval_data="held_out.npz", output="best/spec.textproto", seed=3)
    tuning = task_builder.tune("spec.textproto", "data.npz", options)
    assert tuning.start.settings == {
        "client_learning_rate": 0.01,
        "server_learning_rate": 0.01,
        "clip_norm": 0.1,
    }
    assert tuning.goal.value(tuning.best) < tuning.goal.value(tuning.start)
    assert "# A comment to keep." in tuning.spec.read_text()

    bundle = task_builder.build(tuning.spec, output_dir="bundle")
    assert bundle.report.privacy.verdict == bundle.report.privacy.GUARANTEED
    same = SimulationOptions(cohort=4, eval_data="held_out.npz", seed=3)
    run = task_builder.simulate(bundle, "data.npz", same)
    tried = dict(tuning.best.curves["loss"])
    assert dict(run.metrics["eval/loss_exact"]) == pytest.approx({5: tried[5], 10: tried[10]}, rel=1e-5)

    page = (tuning.path / "report.html").read_text()
    assert "spends privacy that no ε here covers" in page
    assert page.count('<g class="series-0">') == 2 * 4  # Each trial, for the loss and the accuracy.
    assert cli.run(["inspect", str(tuning.path)]) == 0
    shown = " ".join(capfd.readouterr().out.split())
    assert "of build_task tune" in shown and "run its command again" not in shown
    with pytest.raises(InputError, match=r"started with --cohort=4\n.*nothing but --trials"):
        other = dataclasses.replace(options, cohort=3, run_dir=tuning.path)
        task_builder.tune("spec.textproto", "data.npz", other)


def start(*flags):
    command = [runs.COMMAND[0], "tune", "--config=spec.textproto", "--cohort=2", "--format=json", *flags]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def told(lines):
    """The number and the client's rate of each trial that a process finished."""
    return {(int(w[2]), float(w[4])) for w in map(str.split, lines) if w and w[0].startswith("[")}


def test_a_killed_search_is_resumed_by_two_processes_that_share_its_study(inputs):
    # As on two machines: copies of the data with other dates, and other run folders.
    schema = ExampleSchema((Feature("x", "float32", (5,)),), Feature("y", "int64", ()))
    for index, (x, y) in enumerate(builds.make_clients([4] * 10)):
        write_records(inputs / "a" / f"{index}.tfrecord", encode_examples(schema, {"x": x, "y": y[:, 0]}))
    shutil.copytree("a", "b", copy_function=shutil.copyfile)
    shared = "--storage=sqlite:///shared.db"
    with contextlib.ExitStack() as stack:
        killed = stack.enter_context(start(shared, "--data=a"))
        stack.callback(killed.kill)
        before = set()
        while len(before) < 2:
            line = killed.stderr.readline()
            assert line
            before |= told([line])
        killed.kill()
        both = [stack.enter_context(start(shared, f"--data={data}", "--trials=12")) for data in "ab"]
        for process in both:
            stack.callback(process.kill)
        outputs = [process.communicate(timeout=300) for process in both]
    assert [process.returncode for process in both] == [0, 0], outputs
    first, second = (told(err.splitlines()) for _, err in outputs)
    results = [json.loads(out) for out, _ in outputs]
    found = {t["number"]: t["settings"] for each in results for t in each["trials"]}
    rates = {(number, settings["client_learning_rate"]) for number, settings in found.items()}
    assert first and second and before | first | second <= rates
    # No draw is repeated. One setting alone can be, since it is rounded to three digits.
    assert len({tuple(settings.values()) for settings in found.values()}) == len(found) in (12, 13)
    assert results[0]["run_dir"] != results[1]["run_dir"]
    assert all("Resuming the study" in err and "no ε here covers" in err for _, err in outputs)


def space_of(spec):
    return Space(run_front_end(spec, Options(skip_dp_check=True), None).resolution.task)


@pytest.mark.parametrize(
    ("spec", "fields"),
    [
        (builds.make_spec("BLT"), ["client_learning_rate", "server_learning_rate", "clip_norm"]),
        (
            builds.make_spec("ADAPTIVE_TREE"),
            ["client_learning_rate", "server_learning_rate", "init_clip_norm"],
        ),
        (builds.make_spec(process="type: FED_SGD"), ["server_learning_rate", "clip_norm"]),
        (
            builds.make_spec(process="server_optimizer: ADAM"),
            ["client_learning_rate", "server_learning_rate", "clip_norm"],
        ),
    ],
)
def test_a_trials_task_is_the_one_that_its_spec_resolves_to(spec, fields):
    space = space_of(spec)
    assert space.settings(space.point(space.start)) == space.start
    settings = space.settings({name: high for name, (_, high) in space.ranges.items()})
    assert [path.rpartition(".")[2] for path in space.changes(settings)] == fields
    assert space.task_with(settings) == space_of(changed_config(spec, space.changes(settings))).task
    assert (len(space.at_the_edge(settings)), space.at_the_edge(space.start)) == (len(fields), [])


@pytest.mark.parametrize("is_maximized", [False, True])
def test_the_search_closes_in_and_stops_bad_trials_early(tmp_path, is_maximized):
    """A bowl around settings that are each 30 times off the spec's, where a high rate diverges."""
    space, goal, played = space_of(builds.make_spec()), Goal("score", is_maximized), {}

    def play(number, settings):
        best = np.multiply([*space.start.values()], [1 / 30, 30, 1 / 30])
        distance = float(np.sum(np.log10([*settings.values()] / best) ** 2))
        for done in range(1, 11):
            played[number] = done
            loss = np.nan if settings["client_learning_rate"] > 3 else distance + 1 / done
            yield done, {"loss": loss, "score": -loss if is_maximized else loss}

    with open_study(f"sqlite:///{tmp_path}/study.db", "bowl", goal, 10) as study:
        search = Search(study, space, goal, seed=0)
        search.queue_the_start()
        study.ask()  # The spec's trial is killed.
        search.queue_the_start(even_if_running=True)
        for _ in range(45):
            search.try_one(play)
        trials = search.finished()
        assert len(study.get_trials(states=[optuna.trial.TrialState.RUNNING])) == 1
    assert [each.is_start for each in trials] == [True] + [False] * 44
    assert trials[0].curves["loss"][-1][1] > 6.5 and goal.ranked(trials)[0].curves["loss"][-1][1] < 0.6
    assert {each.outcome for each in trials} == set(Outcome)
    assert all(played[each.number] < 10 for each in trials if each.outcome is not Outcome.COMPLETE)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--trials=0", "--trials is 0"),
        ("--minutes=nan", "--minutes is nan"),
        ("--rounds=11", "the task has 10 rounds"),
        ("--cohort=201", "above the report goal"),
        ("--data=missing", "there is nothing at 'missing'"),
        ("--saved_model=missing.keras", "there is no model at"),
        ("--output=data.npz", "is not a spec"),
        ("--run_dir=.", "not a run folder"),
        ("--metric=acuracy", "did you mean accuracy?"),
        ("--split=4", "4 clients, too few to hold some out"),
        ("--cohort=13", "need 13 clients, and the data has 12"),
        ("--storage=nothing://me:hunter2@/x", "cannot use the study's storage"),
        ("--storage=me:hunter2", "cannot use the study's storage"),
        ("--storage=sqlite:///data.npz", "file is not a database"),
        ("--config=evaluation.textproto", "nothing to tune"),
    ],
)
def test_a_mistake_is_named(inputs, capfd, flags, message):
    evaluation = builds.make_spec(more="mode: EVAL_ONLY")
    (inputs / "evaluation.textproto").write_text(text_format.MessageToString(evaluation))
    assert cli.run(["tune", "--config=spec.textproto", "--data=data.npz", flags]) == 2
    err = capfd.readouterr().err
    assert message in err and "hunter2" not in err
