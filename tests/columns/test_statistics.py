"""A STATISTICS task against NumPy, wherever it runs."""

import collections
import json
import os
import pathlib
import re
import sys

import numpy as np
import pytest

import task_builder
from task_builder.api.check import run_front_end
from task_builder.bundle.contents import initial_weights, read_round
from task_builder.bundle.estimates import LEVELS, estimate
from task_builder.bundle.reading import read_config
from task_builder.runtime.data import encode_examples
from task_builder.runtime.raw_columns import prepared
from task_builder.runtime.round.checkpoints import decode_checkpoint
from task_builder.runtime.round.runner import Runner
from task_builder.runtime.site.ledger import BUDGET_SETTING
from task_builder.spec.statistics import read_statistics
from task_builder.support.toolchain.browser import browser_files
from task_builder.targets.nvflare.job import settings
from tests import tff_executor
from tests.columns import tasks
from tests.namespace import run_isolated
from tests.targets.nvflare.jobs import RETURNS, SITES, Job, training_script

pytestmark = pytest.mark.slow
TABLE = tasks.table()
WHOLE, RECORD = "max_examples_per_participant: 20", "unit: RECORD"


@pytest.fixture(scope="module")
def quiet(tmp_path_factory):
    spec = tasks.statistics_spec(privacy=f"{WHOLE} {tasks.NOISE_OFF}")
    return tasks.build(tmp_path_factory.mktemp("quiet"), spec)


@pytest.fixture(scope="module")
def by_record(tmp_path_factory):
    spec = tasks.statistics_spec(privacy=f"{RECORD} {tasks.NOISE_OFF}")
    return tasks.build(tmp_path_factory.mktemp("records"), spec, targets=["nvflare"])


def simulated(bundle, folder, columns=TABLE, **options):
    data = tasks.write(folder / "table.csv", columns)
    run = task_builder.simulate(
        bundle, data, task_builder.SimulationOptions(run_dir=folder / "run", **options)
    )
    return read_statistics(run.statistics)


def votes(units, words_of):
    """A unit's words share a norm of 1."""
    weights = collections.Counter()
    for texts in units:
        words = {word for text in texts for word in words_of(text)}
        weights.update(dict.fromkeys(words, max(len(words), 1) ** -0.5))
    return weights


def assert_numpys(found, *, by_record=False):
    def close(estimates, expected):
        assert [each.value for each in estimates] == pytest.approx(list(expected), rel=1e-4, abs=1e-3)

    age, sex, town, note = found.columns
    ages = np.clip([each for each in TABLE["age"] if each is not None], 10, 90)
    close([found.rows, age.count, age.missing_share], [60, len(ages), 1 - len(ages) / 60])
    close([age.mean, age.deviation], [ages.mean(), ages.std()])
    counts, edges = np.histogram(ages, 20, (10, 90))
    close(age.histogram, counts)
    for level, quantile in zip(LEVELS, age.quantiles, strict=True):
        assert np.interp(quantile.value, edges, np.cumsum([0, *counts])) == pytest.approx(
            level * len(ages), abs=0.01
        )
    sexes = collections.Counter(str(each).strip().lower() for each in TABLE["sex"])
    close(
        [*sex.categories, sex.other, sex.count],
        [sexes["female"], sexes["male"], sexes["x"], 60 - sexes["none"]],
    )
    assert [each.name for each in sex.categories] == ["Female", "Male"]
    for words, name, words_of in (
        (
            note.words,
            "note",
            lambda text: [w for w in re.findall(r"\w+", text.lower()) if w.isascii() and len(w) < 6],
        ),
        (town.unlisted_categories, "town", lambda text: [text.lower()] * (text in ("St Malo", "Bergen"))),
    ):
        units = [[each] for each in TABLE[name]] if by_record else [TABLE[name][i::3] for i in range(3)]
        real = {each.name: each.value for each in words if each.value > 0.01}
        assert real == pytest.approx(votes(units, words_of), rel=1e-4)


@pytest.mark.parametrize("runtime", ["tensorflow", "litert"])
def test_with_the_noise_off_every_statistic_is_numpys(quiet, tmp_path, runtime):
    assert not quiet.report.diagnostics[1:]  # The first says that it is over budget.
    assert_numpys(simulated(quiet, tmp_path, device_runtime=runtime))


def test_so_it_is_for_each_record(by_record, tmp_path):
    assert_numpys(simulated(by_record, tmp_path), by_record=True)


@pytest.mark.parametrize("columns", [tasks.AGE + tasks.SEX + tasks.TOWN + tasks.NOTE, tasks.AGE])
def test_so_it_is_with_no_aggregator_however_many_rows_a_client_has(tmp_path, columns):
    spec = tasks.statistics_spec(columns, "max_examples_per_participant: 1")
    bundle = tasks.build(tmp_path / "bundle", spec, skip_dp_aggregator=True)
    found = simulated(bundle, tmp_path, device_runtime="litert")
    assert found.rows.value == 60 and found.columns[0].mean.standard_error == 0
    assert bundle.report.privacy.verdict == bundle.report.privacy.NO_GUARANTEE
    if len(found.columns) > 1:
        assert_numpys(found)


def test_a_client_with_too_many_rows_counts_as_the_most(quiet, tmp_path):
    columns = {name: values[:1] * 100 + values[1:3] for name, values in TABLE.items()}
    found = simulated(quiet, tmp_path, columns | {"age": [80] * 100 + [10, 20]})
    assert (found.rows.value, found.columns[0].mean.value) == pytest.approx((22, 1630 / 22), rel=1e-4)


def job_of(bundle, folder, monkeypatch, sites=None):
    monkeypatch.setenv(settings.SITE_DIR, str(folder / "ledgers/{site}"))
    monkeypatch.delenv(BUDGET_SETTING, raising=False)
    job = Job(bundle, folder, sites)
    for site in SITES:
        tasks.write(folder / "data" / f"{site}.csv", TABLE, site)
    return job


@pytest.mark.parametrize("name", ["quiet", "by_record"])
def test_sites_find_the_same_and_the_export_carries_the_tasks_record(name, request, tmp_path, monkeypatch):
    bundle = request.getfixturevalue(name)
    job, output = job_of(bundle, tmp_path, monkeypatch).run(), tmp_path / "found.json"
    for _ in range(2):  # It replaces its own.
        task_builder.export(bundle, job.home / "round_000008.ckp", output)
    assert_numpys(found := read_statistics(output), by_record=name == "by_record")
    assert found.privacy_record["tasks"][0]["epsilon"] == bundle.report.privacy.epsilon
    assert "Any other" in (tmp_path / "found.html").read_text()
    (tmp_path / "mine.html").write_text("mine")
    for other, message in (("mine.json", "will not be replaced"), ("model.keras", "has no model")):
        with pytest.raises(task_builder.InputError, match=message):
            task_builder.export(bundle, job.home / "round_000008.ckp", tmp_path / other)


def test_a_sites_own_script_takes_no_part(quiet, tmp_path, monkeypatch):
    job = job_of(quiet, tmp_path, monkeypatch, dict.fromkeys(SITES, training_script(RETURNS["weights"])))
    assert not job.poll(["site-1"])["site-1"].phases


def task_of(bundle):
    options = task_builder.Options(targets=bundle.report.task.targets, skip_dp_check=True)
    return run_front_end(read_config(bundle), options, None).resolution.task


def test_tffs_own_executor_finds_the_same(quiet, tmp_path):
    task = task_of(quiet)
    rows = prepared(task.data.columns, TABLE).astype(np.float32)
    weights = tff_executor.last_weights({"": quiet.path}, [rows[i::3] for i in range(3)], 8, tmp_path)[""]
    assert_numpys(estimate(task.tally, weights, "", {}))


@pytest.mark.parametrize("privacy", ["max_examples_per_participant: 2", RECORD])
def test_intervals_cover_the_truth_95_times_in_100(tmp_path, privacy):
    """Each trial is the bundle's own last step, on the same sums, with noise of its own."""
    budget = "policies { model_release_policy { dp_target_epsilon: 2 } }"
    spec = tasks.statistics_spec(tasks.AGE + tasks.SEX, privacy, 2, budget)
    bundle = tasks.build(tmp_path / "bundle", spec, targets=["nvflare"])
    task, table = task_of(bundle), tasks.table(6000)
    ages = np.clip([each for each in table["age"] if each is not None], 10, 90)
    truth = [6000, len(ages), 1 - len(ages) / 6000, ages.mean(), ages.std()]
    truth += [np.histogram(ages, 20, (10, 90))[0][7], table["sex"].count("x")]
    with Runner(read_round(bundle, "training")) as runner:
        state = runner.initialize(initial_weights(bundle))
        broadcast = runner.broadcast(state)
        examples = encode_examples(runner.round.schema, {"x": prepared(task.data.columns, table)})
        exact = tasks.build(tmp_path / "exact", spec, targets=["nvflare"], skip_dp_aggregator=True)
        with Runner(read_round(exact, "training")) as plain:
            update = plain.client(plain.broadcast(plain.initialize(initial_weights(exact))), examples)
        name, covered = "upload/model_update/0", []
        for trial in range(2000):
            if privacy == RECORD:  # A site with no record sends only its noise.
                sums = runner.add_up(runner.client(broadcast, [], (trial, site)) for site in range(2))
                sums[name] += update[name]
            else:
                sums = {name: update[name] / 2}
            after, _ = runner.finish(state, sums, (trial,))
            found = estimate(task.tally, [after[each] for each in initial_weights(bundle)], "", {})
            age, sex = found.columns
            figures = [found.rows, age.count, age.missing_share, age.mean, age.deviation]
            figures += [age.histogram[7], sex.other]
            covered.append(
                [abs(f.value - t) < 1.96 * f.standard_error for f, t in zip(figures, truth, strict=True)]
            )
    shares = np.mean(covered, 0)
    assert ((shares >= 0.93) & (shares <= 0.97)).all()


@pytest.mark.parametrize(
    "draw", [lambda r: r.normal(45, 12, 20_000), lambda r: 10 + r.lognormal(2.5, 0.8, 20_000)]
)
def test_a_quantiles_error_covers_the_histograms_and_its_edges_the_values(draw):
    spec = tasks.statistics_spec(tasks.AGE, RECORD, more='targets: "nvflare"')
    tally, random = (
        run_front_end(spec, task_builder.Options(), None).resolution.task.tally,
        np.random.default_rng(0),
    )
    counts, edges = np.histogram(ages := draw(random).clip(10, 90), 20, (10, 90))
    ideal, true = np.interp(LEVELS, np.cumsum([0, *counts]) / len(ages), edges), np.quantile(ages, LEVELS)
    near, between = [], []
    for noise in random.normal(0, 10, (2000, 24)):
        quantiles = (
            estimate(tally, [noise + np.array([len(ages), 0, 0, *counts, 0]), [1, 100]], "", {})
            .columns[0]
            .quantiles
        )
        near.append(
            [abs(q.value - t) < 1.96 * q.standard_error for q, t in zip(quantiles, ideal, strict=True)]
        )
        between.append([q.min <= t <= q.max for q, t in zip(quantiles, true, strict=True)])
    assert np.abs(np.mean(near, 0) - 0.95).max() <= 0.02 and np.mean(between, 0).min() >= 0.95


def test_common_words_are_found_and_one_devices_is_not(tmp_path):
    budget = "policies { model_release_policy { dp_target_epsilon: 4 } }"
    bundle = tasks.build(
        tmp_path / "bundle",
        tasks.statistics_spec(tasks.NOTE.replace("16", "3000"), "", 400, budget),
        targets=["tff"],
    )
    notes = ["janed janed janed", *["the king", "a horse"] * 200][:400]
    found = simulated(bundle, tmp_path, {"client": list(range(400)), "note": notes}, seed=0)
    assert {each.name for each in found.columns[0].words} == {"the", "king", "a", "horse"}
    state = decode_checkpoint(max((tmp_path / "run/checkpoints").iterdir()).read_bytes())
    assert (
        np.count_nonzero(state["server/global_model_weights/non_trainable/1"][:, 0]) == 4
    )  # None from dead rows.
    assert found.rows is None and found.privacy_record["tasks"][0]["simulated"]


def test_the_most_held_categories_are_kept_whatever_their_length_or_script(tmp_path):
    spec = tasks.statistics_spec(
        'columns { name: "town" max_categories: 3 }', f"{WHOLE} {tasks.NOISE_OFF}", 6
    )
    rows = [
        (client, town)
        for client in range(6)
        for town in ("us", "Köln", "Уфа", "luxembourg", "東京")[: 3 + 2 * (client < 4)]
    ]
    data = tasks.write(
        tmp_path / "table.csv", dict(zip(("client", "town"), zip(*rows, strict=True), strict=True))
    )
    bundle = tasks.build(tmp_path / "bundle", spec, targets=["tff"])
    run = task_builder.simulate(bundle, data, task_builder.SimulationOptions(run_dir=tmp_path / "run"))
    assert {each.name for each in read_statistics(run.statistics).columns[0].unlisted_categories} == {
        "us",
        "köln",
        "уфа",
    }
    assert "4 of the 26 words or values in 'town' cannot be found" in run.warnings[0].message


@pytest.mark.parametrize("privacy", [WHOLE, RECORD])
def test_canaries_pass(tmp_path, privacy):
    spec = tasks.statistics_spec('columns { name: "age" min: 0 max: 1 bins: 1000 }', privacy)
    assert task_builder.audit(tasks.build(tmp_path, spec, targets=["nvflare"]), seed=0).passed


def test_a_rehearsal_with_a_chromium_tab_finds_the_same(quiet, tmp_path):
    browser_files()  # The namespace has no network to fetch them over.
    flags = [
        quiet.path,
        "--target=edge",
        "--data",
        tasks.write(tmp_path / "table.csv", TABLE),
        "--run_dir",
        "run",
    ]
    command = [sys.executable, "-m", "tests.local.rehearse.scenes", "with_a_tab", *flags]
    environment = {**os.environ, "PYTHONPATH": str(pathlib.Path(__file__).parents[2])}
    status = run_isolated(command, tmp_path / "output.txt", 600, cwd=tmp_path, env=environment)
    assert status == 0, (tmp_path / "output.txt").read_text()[-4000:]
    outcome = json.loads((tmp_path / "outcome.json").read_text())
    assert "8 of 8 rounds done" in outcome["page"]
    assert_numpys(read_statistics(tmp_path / outcome["statistics"]))
