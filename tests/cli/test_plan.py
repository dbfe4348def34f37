import json
import math
import pathlib
import re

import pytest

import task_builder
from task_builder import cli
from task_builder.report.sections.model_noise import rounded_count
from task_builder.runtime.round.participation import Attendance, Limits
from task_builder.spec.text.editing import changed_config
from task_builder.spec.text.reading import read_spec
from task_builder.spec.text.schema import blocks, join

pytestmark = pytest.mark.slow
SPEC = """# A comment to keep.
population_name: "planned"
mode: TRAINING_ONLY
policies {{
  min_separation_policy {{ minimum_separation: {separation} }}  # And another.
  model_release_policy {{ num_max_training_rounds: {rounds} dp_target_epsilon: 2 dp_delta: 1e-9 }}
}}
federated_learning {{
  learning_process {{ client_learning_rate: 0.1 runtime_config {{ report_goal: {goal} }} }}
}}
differential_privacy {{ type: TREE_AGGREGATION clip_norm: 0.5 population_size: {population} {privacy} }}
"""
SEPARATION = "policies.min_separation_policy.minimum_separation"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(population=1000, goal=100, rounds=12, privacy="", separation=1):
    text = SPEC.format(
        separation=separation, population=population, goal=goal, rounds=rounds, privacy=privacy
    )
    pathlib.Path("spec.textproto").write_text(text)


def plan(capfd, *flags):
    assert (
        cli.run(["plan", "--config=spec.textproto", "--output=best.textproto", "--format=json", *flags]) == 0
    )
    return json.loads(capfd.readouterr().out)


def fills(devices, goal, used, gap, rounds):
    """By the servers' own rules, with up to `used` devices in a round."""
    attendance = Attendance.empty(devices)
    for number in range(1, rounds + 1):
        cohort = attendance.in_turn(Limits(gap).free(attendance, number))[:used]
        if len(cohort) < goal:
            return False
        attendance = attendance.after(number, cohort)
    return True


def least_noise(candidates, target):
    config, options = read_spec("spec.textproto").config, task_builder.Options(targets=[target])
    reports = (task_builder.check(changed_config(config, each), options) for each in candidates)
    return min(report.privacy.noise.model_stddev for report in reports)


@pytest.mark.parametrize(
    ("target", "population", "available", "used"),
    [("edge", 1000, 0.5, 130), ("edge", 620, 1, 130), ("tff", 110, 1, 130), ("nvflare", 1000, 0.45, 100)],
)
def test_it_has_the_least_noise_of_all_that_fills(capfd, target, population, available, used):
    write(population, privacy="sampling: NONE")
    best = plan(capfd, f"--targets={target}", f"--available={available}")["choices"][0]
    gaps = [gap for gap in range(1, 13) if fills(int(population * available), 100, used, gap, 12)]
    candidates = [
        {SEPARATION: gap, "differential_privacy.type": kind, "differential_privacy.bands": bands}
        for gap in gaps
        for kind, bands in [
            *((kind, None) for kind in ("FIXED_GAUSSIAN", "TREE_AGGREGATION", "BLT")),
            *(("BANDED", bands) for bands in range(1, gap + 1)),
        ]
    ]
    assert best["separation"] == max(gaps)
    assert best["noise"]["stddev"] == pytest.approx(least_noise(candidates, target), rel=1e-3)


def test_with_sampling_it_has_the_least_noise_of_any_number_of_bands(capfd):
    write(population=4000, privacy="exact_metrics: true")
    assert (
        "remove exact_metrics" in plan(capfd, "--targets=edge")["notes"][0]
    )  # Sampling would cost the metrics.
    write(population=4000, privacy="release_only_noised_values: true")
    found = plan(capfd, "--targets=edge")
    common = {
        SEPARATION: None,
        "differential_privacy.type": "BANDED",
        "differential_privacy.sampling": "POISSON",
    }
    common["federated_learning.learning_process.runtime_config.over_selection_rate"] = 1e-9
    candidates = [{**common, "differential_privacy.bands": bands} for bands in range(1, 13)]
    sampled = min(each["noise"]["stddev"] for each in found["choices"] if each["is_sampled"])
    assert sampled == pytest.approx(least_noise(candidates, "edge"), rel=5e-3)
    assert found["choices"][0]["noise"]["stddev"] <= 1.001 * sampled


@pytest.mark.parametrize("target", ["odp", "edge"])
@pytest.mark.parametrize("population", [200_000, 100_000_000])
def test_what_it_writes_passes_a_strict_check_with_the_same_noise(capfd, target, population):
    write(population, goal=1000, rounds=100)
    found = plan(capfd, f"--targets={target}", "--available=0.2")
    best, report = (
        found["choices"][0],
        task_builder.check("best.textproto", task_builder.Options(strict=True)),
    )
    assert report.privacy.noise.model_stddev == pytest.approx(best["noise"]["stddev"], rel=1e-4)
    assert report.privacy.epsilon <= 2 and target in report.task.targets
    assert not (best["is_sampled"] and target == "odp")
    text = pathlib.Path("best.textproto").read_text()
    assert "# A comment to keep." in text and "# And another." in text
    noise = {each["label"]: each["best"]["noise"]["stddev"] for each in found["variations"]}
    assert noise["Report goal 2,000"] < best["noise"]["stddev"] < noise["Report goal 500"]
    assert noise["ε = 4"] < best["noise"]["stddev"] < noise["ε = 1"]
    assert "<svg" in pathlib.Path(found["report"]).read_text()


@pytest.mark.parametrize(
    ("privacy", "dropouts", "invited", "separation"),
    [("sampling: NONE", 0.3, 143, 7), ("sampling: NONE", 0, 100, 10), ("", 0.5, 400, 1)],
)
def test_it_over_selects_for_the_dropouts(capfd, privacy, dropouts, invited, separation):
    write(1000 if privacy else 100_000_000, privacy=privacy)
    best = plan(capfd, f"--dropouts={dropouts}", f"--available={1 if privacy else 0.5}")["choices"][0]
    report = task_builder.check("best.textproto", task_builder.Options(strict=True))
    assert (report.task.max_aggregation_size, best["separation"]) == (invited, separation)
    assert best["is_sampled"] == (not privacy)


def test_one_participation_gives_the_noise_of_the_gaussian_mechanism(capfd):
    write(population=10**6, rounds=16)
    (gaussian,) = (
        each for each in plan(capfd, "--targets=tff")["choices"] if each["mechanism"] == "FIXED_GAUSSIAN"
    )
    on_a_weight = gaussian["noise_multiplier"] * 0.5 / 100 * math.sqrt(16)
    assert gaussian["noise"] == pytest.approx(
        {"stddev": on_a_weight, "most_parameters": (8 / on_a_weight) ** 2}
    )


def planned_privacy():
    return task_builder.check("best.textproto").privacy


@pytest.mark.parametrize("written", ["max_participations: 2", "sampling: NONE"])
def test_it_keeps_a_limit_that_the_author_wrote(capfd, written):
    write(population=4000, privacy=written)
    plan(capfd, "--targets=edge")
    assert written in pathlib.Path("best.textproto").read_text()
    assert planned_privacy().participation.sampling == "NONE"


def test_a_given_multiplier_keeps_its_mechanism_and_its_epsilon(capfd):
    write(population=4000, privacy="noise_multiplier: 200")
    before = task_builder.check("spec.textproto").privacy
    assert "so its mechanism stays" in plan(capfd)["notes"][0]
    after = planned_privacy()
    assert (after.noise_multiplier, after.mechanism.type) == (200, "TREE_AGGREGATION")
    assert after.epsilon == before.epsilon < 0.4


@pytest.mark.parametrize("separation", [5, 70, 500])
def test_it_shortens_no_separation_that_can_be_filled(capfd, separation):
    write(population=100_000, rounds=200, separation=separation)
    for choice in plan(capfd, "--targets=edge")["choices"]:
        assert choice["separation"] >= separation
        assert not choice["is_sampled"] or choice["bands"] >= separation


@pytest.mark.parametrize("privacy", ["", "noise_multiplier: 200"])
def test_it_mends_a_separation_that_cannot_be_filled_and_prints_each_change(capfd, privacy):
    write(separation=12, privacy=privacy)
    with pytest.raises(task_builder.InputError, match="cannot fill"):
        task_builder.check("spec.textproto")
    assert cli.run(["plan", "--config=spec.textproto", "--output=best.textproto", "--targets=edge"]) == 0
    shown = capfd.readouterr().out
    assert (
        re.search(rf"{SEPARATION}\s+(In the spec: )?12(; In the plan:)? +7\n", shown)
        and planned_privacy().participation.gap == 7
    )
    before, after = (dict(leaves(read_spec(name).config)) for name in ("spec.textproto", "best.textproto"))
    changed = {path for path in before | after if before.get(path) != after.get(path)}
    assert changed == set(re.findall(r"(?m)^    (targets|\w+\.[a-z_.]+)\s", shown))


def test_it_says_what_mending_costs_with_a_given_multiplier(capfd):
    write(separation=12, privacy="noise_multiplier: 200")
    assert cli.run(["plan", "--config=spec.textproto", "--output=best.textproto"]) == 0
    before, after = map(
        float, re.search(r"ε, with this noise_multiplier +(\S+) +(\S+)", capfd.readouterr().out).groups()
    )
    assert before < after == pytest.approx(planned_privacy().epsilon, rel=1e-3)


def leaves(config):
    for path, block in blocks(config):
        yield from (
            (join(path, field.name), value) for field, value in block.ListFields() if not field.message_type
        )


def test_a_variation_that_cannot_be_filled_says_why(capfd):
    write(population=150)
    assert cli.run(["plan", "--config=spec.textproto"]) == 0
    assert "! Report goal 200:" in capfd.readouterr().out


@pytest.mark.parametrize(
    ("settings", "flag", "message"),
    [
        ({}, "--available=20", "0.2 means 20%"),
        ({}, "--dropouts=30", "0.2 means that 20%"),
        ({}, "--available=nan", "--available is nan"),
        ({}, "--available=0.05", "50 of the 1,000 are available, which cannot fill one round"),
        ({"privacy": "max_participations: 2"}, "--available=0.5", "leaves the 500 that are available short"),
        ({}, "--report=spec.textproto", "must end in .html"),
        ({"population": 0}, "--report=spec.textproto", "must end in .html"),  # Before any planning.
        ({}, "--targets=phone", "phone"),
        ({"population": 0}, "--available=1", "population_size is unset"),
        ({"privacy": "unit: RECORD"}, "--available=0.5", "no effect where each site adds its own noise"),
        ({"privacy": "clip: 1"}, "--available=1", "clip_norm"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(capfd, tmp_path, settings, flag, message):
    write(**settings)
    assert cli.run(["plan", "--config=spec.textproto", "--output=best.textproto", flag]) == 2
    assert message in capfd.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["spec.textproto"]


def test_a_message_with_an_unknown_mechanism_is_refused():
    write()
    config = read_spec("spec.textproto").config
    config.differential_privacy.type = 99
    with pytest.raises(task_builder.InputError, match="type is 99, which is not one of its values"):
        task_builder.plan(config)


def test_the_python_function_gives_the_commands_choice(capfd):
    write()
    expected = plan(capfd, "--available=0.5")["choices"][0]
    config = read_spec("spec.textproto").config
    config.ClearField("population_name")
    planning = task_builder.plan(config, task_builder.Options(population_name="given"), available=0.5)
    assert (planning.name, planning.choices[0].changes) == ("given", expected["changes"])


@pytest.mark.parametrize(
    ("count", "text"),
    [(12_345.6, "12,300"), (999_700, "1 million"), (999.7e6, "1 billion"), (999.7e9, "a trillion or more")],
)
def test_a_count_is_rounded_before_its_unit_is_chosen(count, text):
    assert rounded_count(count) == text
