"""What a rehearsal refuses before it starts NVFlare."""

import functools
import itertools

import numpy as np
import pytest

import task_builder
from task_builder import InputError, RehearsalOptions
from task_builder.local.rehearse import run
from task_builder.local.rehearse.simulated_clients import require_enough
from task_builder.runtime.round.participation import Attendance
from task_builder.runtime.server.rules import EvaluationRules, Rules, TrainingRules
from tests import builds
from tests.local import runs


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    more = """policies {
        min_separation_policy { minimum_separation: 2 }
        data_availability_policy { min_example_count: 2 }
    }"""
    return functools.cache(
        lambda target: builds.build(
            tmp_path_factory.mktemp(target) / "bundle", builds.make_spec(more=more), targets=[target]
        )
    )


@pytest.fixture(autouse=True)
def no_cluster(monkeypatch):
    monkeypatch.setattr(run, "local_cluster", lambda *_: pytest.fail("NVFlare would have been started"))


@pytest.mark.parametrize(
    ("target", "sizes", "options", "message"),
    [
        ("tff", [4] * 6, {}, "the bundle has no edge or nvflare job"),
        ("nvflare", [4] * 6, {"browsers": 1}, "the bundle has no edge job"),
        ("nvflare", [4] * 6, {"browsers": 1, "target": "nvflare"}, "browsers can join only an edge job"),
        ("nvflare", [4] * 13, {}, "the data has 13 clients, and a rehearsal starts at most 12 sites"),
        ("nvflare", [4] * 5, {}, "separation of 2, need 6 clients, and the data has 5"),
        ("nvflare", [4] * 6, {"eval_data": [4] * 5}, "too small to give each of the 6 sites"),
        ("edge", [1] * 6, {}, "none of the data's 6 clients has 2 or more examples"),
        ("edge", [4] * 6, {"eval_data": [4] * 2}, "report goal of 3 needs 3 clients, and 2 can evaluate"),
        ("edge", [4] * 6, {"browsers": 7}, "--browsers is 7, and the data makes only 6 devices"),
        ("edge", [4] * 6, {"rounds": 9}, "--rounds is 9, but the task has 8 rounds"),
        ("edge", [4] * 6, {"browsers": -1}, "--browsers is -1"),
        ("edge", [4] * 6, {"app": "no/such/folder"}, "--app is not a folder with an index.html"),
        ("edge", [4] * 6, {"app": "dist", "browsers": 1}, "--app and --browsers each serve a page"),
        ("nvflare", [4] * 6, {"app": "dist", "target": "nvflare"}, "browsers can join only an edge job"),
        ("edge", [4] * 6, {"target": "odp"}, "--target cannot be"),
        ("edge", [4] * 6, {"split": 0}, "--split is 0"),
    ],
)
def test_it_names_the_cause_and_writes_nothing(bundles, tmp_path, target, sizes, options, message):
    data = runs.write_clients(tmp_path / "data.npz", builds.make_clients(sizes))
    if held_out := options.get("eval_data"):
        options = {"eval_data": runs.write_clients(tmp_path / "held_out.npz", builds.make_clients(held_out))}
    with pytest.raises(InputError, match=message):
        task_builder.rehearse(bundles(target), data, RehearsalOptions(run_dir=tmp_path / "run", **options))
    assert not (tmp_path / "run").exists()


def test_a_simulations_folder_is_left_alone(bundles, tmp_path):
    data, folder = runs.write_clients(tmp_path / "data.npz", builds.make_clients([4] * 6)), tmp_path / "run"
    task_builder.simulate(bundles("edge"), data, task_builder.SimulationOptions(rounds=1, run_dir=folder))
    with pytest.raises(InputError, match="was made by `build_task simulate`"):
        task_builder.rehearse(bundles("edge"), data, RehearsalOptions(run_dir=folder))


def rules_of(training=None, evaluation=None):
    return Rules("test", training, evaluation, batch_size=1, max_batches=None, min_example_count=0)


def fewest_devices(rules, rounds):
    for count in range(1, 200):
        try:
            require_enough(rules, rounds, [("training", "evaluation")] * count, as_devices=True)
        except InputError:
            continue
        return count


@pytest.mark.parametrize(("largest", "gap", "cap"), list(itertools.product((3, 5), (1, 2, 4), (1, 2, 3, 9))))
def test_the_devices_that_it_accepts_fill_every_round_even_if_the_same_ones_always_come_first(
    largest, gap, cap
):
    training = TrainingRules(9, 3, gap, cap, None, False, 1, max_aggregation_size=largest)
    attendance = Attendance.empty(fewest_devices(rules_of(training), 9))
    for number in range(1, 10):
        cohort = training.limits.free(attendance, number)[:largest]
        assert len(cohort) >= 3
        attendance = attendance.after(number, cohort)
    assert np.all(attendance.joined <= cap)


def test_a_sample_must_reach_the_goal_on_average():
    training = TrainingRules(9, 3, 1, 9, (4, 100), False, 1, max_aggregation_size=4)
    assert fewest_devices(rules_of(training), 9) == 75


def test_only_the_evaluations_that_are_due_need_devices():
    training = TrainingRules(9, 3, 1, 9, None, False, 1)
    rules = rules_of(training, EvaluationRules(report_goal=10, every_rounds=4, max_participations=1))
    assert [fewest_devices(rules, rounds) for rounds in (3, 4, 8, 9)] == [3, 10, 20, 30]
