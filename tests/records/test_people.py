"""`unit: PERSON`, listed sites and class weights, against dp-accounting and NumPy."""

import csv
import json
import os
import pathlib
import sys

import numpy as np
import pytest
import tensorflow as tf
from dp_accounting.pld import privacy_loss_distribution as pld
from hypothesis import given, settings
from hypothesis import strategies as st

import task_builder
from task_builder.bundle.contents import initial_weights, read_round
from task_builder.compiler.processes import record_gradients, record_steps
from task_builder.local.runs.holding_out import people_in, split_within_sites
from task_builder.runtime.data import Split, encode_examples, open_clients, read_examples
from task_builder.runtime.data.records import values_of
from task_builder.runtime.people import rows_by_person
from task_builder.runtime.round.runner import Runner
from task_builder.runtime.server.errors import JobError
from task_builder.runtime.server.rules import RecordRules
from task_builder.runtime.site.ledger import Budget, SiteLedger
from task_builder.spec.resolve.data import data_settings
from tests import builds
from tests.namespace import run_isolated
from tests.records import tasks
from tests.records.tasks import CLIP, METRICS, NOISE_OFF, ONE_STEP, RATE, by_person
from tests.records.test_accounting import sampled
from tests.targets.nvflare.jobs import flat, read_weights

pytestmark = pytest.mark.slow
UPDATE, LIMIT = "upload/model_update/0", CLIP * (1 - 2**-15)
COLUMNS = [f"x{index}" for index in range(builds.FEATURES)]
THREE_SITES = {"north": 8, "St-Mary-s": 4, "south": 2}


def rows(*visits, seed=0):
    """For each person, so many."""
    random, people = np.random.default_rng(seed), np.repeat(np.arange(len(visits)), visits)
    x = random.normal(size=(len(people), builds.FEATURES)).astype(np.float32)
    return {
        "x": x,
        "y": random.integers(0, builds.CLASSES, len(x)),
        "patient": people.astype(str).astype(object),
    }


def write_table(path, by_site):
    with path.open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["client", "patient", *COLUMNS, "y"])
        for site, found in by_site.items():
            table.writerows(
                [site, p, *x, y] for p, x, y in zip(found["patient"], found["x"], found["y"], strict=True)
            )
    return path


def gradients(weights, found):
    """Each row's, for a linear model with a softmax."""
    kernel, bias = weights
    scores = np.exp(found["x"] @ kernel.astype(float) + bias)
    slopes = scores / scores.sum(1, keepdims=True) - np.eye(builds.CLASSES)[found["y"]]
    return np.hstack([(found["x"][:, :, None] * slopes[:, None]).reshape(len(slopes), -1), slopes])


def clipped_sum(weights, found, class_weights=(1, 1, 1)):
    factors = np.array(class_weights)[found["y"]]
    each, total = gradients(weights, found) * factors[:, None], 0
    for own in (found["patient"] == person for person in set(found["patient"])):
        mean, limit = each[own].mean(0), LIMIT * factors[own].mean() / max(class_weights)
        total += mean * min(1, limit / np.linalg.norm(mean))
    return total


def step_sum(bundle):
    runner = Runner(read_round(bundle, "training"))
    broadcast = runner.broadcast(initial_weights(bundle))

    def run(found, **options):
        examples = encode_examples(runner.round.schema, found)
        return runner.client(broadcast, examples, **options)[UPDATE] * 8 / RATE

    return run


def weights_of(bundle):
    return list(initial_weights(bundle).values())


@pytest.fixture(scope="module")
def one_step(tmp_path_factory):
    return tasks.build(tmp_path_factory.mktemp("one_step"), by_person(NOISE_OFF, ONE_STEP))


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    return tasks.build(
        tmp_path_factory.mktemp("uneven"), by_person(NOISE_OFF, ONE_STEP, METRICS, sites=THREE_SITES)
    )


@pytest.mark.parametrize("sites", [1, 3])
@pytest.mark.parametrize("metrics", ["", METRICS])
def test_epsilon_is_that_of_dp_accounting(sites, metrics):
    more = f"differential_privacy {{ persons_per_site: 200 sites_per_person: {sites} }}"
    privacy = task_builder.check(tasks.spec(by_person(metrics, more))).privacy
    noise, noised = privacy.noise_multiplier, privacy.metrics
    if metrics:
        noise = 1 / np.hypot(1 / noise, 1 / noised.training_noise_multiplier)
    loss = sampled(noise, 8 / 200, 3 * 2 * sites)
    if metrics:
        loss = loss.compose(sampled(noised.evaluation_noise_multiplier, 1, noised.evaluations * sites))
    assert privacy.epsilon == pytest.approx(loss.get_epsilon_for_delta(1e-5), rel=1e-3)
    assert privacy.epsilon == pytest.approx(2, rel=1e-3)
    assert "each person" in privacy.summary and privacy.tasks[-1].units[0].startswith("person")


def test_a_record_tasks_report_bounds_a_person_with_three_rows():
    privacy = task_builder.check(tasks.spec("differential_privacy { records_per_site: 40 }")).privacy
    stated = float(privacy.unit.partition("up to ")[2].split()[0])
    chances = [0.8**3, 3 * 0.8**2 * 0.2, 3 * 0.8 * 0.2**2, 0.2**3]
    grid = np.linspace(-8, 11, 4000) * max(privacy.noise_multiplier, 1)
    shifted = [np.exp(-0.5 * ((grid - count) / privacy.noise_multiplier) ** 2) for count in range(4)]
    masses = (dict(enumerate(np.log(each / each.sum()))) for each in (shifted[0], np.dot(chances, shifted)))
    step = pld.from_two_probability_mass_functions(*masses, value_discretization_interval=1e-3)
    exact = step.self_compose(6).get_epsilon_for_delta(1e-5)
    assert exact <= stated < 1.7 * exact


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ('data { person_column: "" }', "person_column is missing, but unit: PERSON"),
        ("differential_privacy { sites_per_person: 0 }", "sites_per_person is missing"),
        ("differential_privacy { persons_per_site: 0 }", "persons_per_site is missing"),
        (
            "differential_privacy { unit: RECORD records_per_site: 8 }",
            "person_column is set, but each record",
        ),
        ('differential_privacy { sites { name: "a" size: 9 } }', "persons_per_site is set, and so are sites"),
        (
            'differential_privacy { persons_per_site: 0 sites { name: "a" size: 9 } }',
            "only 1 sites are listed",
        ),
        ('differential_privacy { sites { name: "a b" size: 9 } }', "NVFlare takes for no site"),
        ('differential_privacy { sites { name: "a" size: 9 } sites { name: "a" size: 9 } }', "a second time"),
        ('data { input_columns: "patient" }', "which is also an input"),
        ('data { fill_missing { column: "Patient" value: "0" } }', "which is also in fill_missing"),
    ],
)
def test_a_spec_that_would_not_protect_a_person_is_refused(more, message):
    with pytest.raises(task_builder.InputError, match=message):
        task_builder.check(tasks.spec(by_person(more)))


def test_a_step_is_numpys_and_a_row_with_no_person_is_not_used(one_step):
    found = rows(1, 3, 2, 200, 1, 5)
    found = {key: each[np.random.default_rng(1).permutation(212)] for key, each in found.items()}
    expected, run = clipped_sum(weights_of(one_step), found), step_sum(one_step)
    np.testing.assert_allclose(run(found), expected, atol=2e-6)
    nobody = {key: np.concatenate([each, each[:9]]) for key, each in found.items()}
    nobody["patient"][-9:] = ""
    np.testing.assert_allclose(run(nobody), expected, atol=2e-6)


def test_a_person_moves_a_sum_by_at_most_the_clip_norm(tmp_path):
    more = "differential_privacy { persons_per_site: 16 max_examples_per_person: 2 }"
    run = step_sum(tasks.build(tmp_path, by_person(NOISE_OFF, ONE_STEP, more)))
    for visits in (1, 3, 1000):
        after = rows(*[3] * 15, visits)
        after["x"][45:] *= 50
        before = {key: each[:45] for key, each in after.items()}
        moves = [np.linalg.norm(run(after, seed=(n,)) - run(before, seed=(n,))) for n in range(12)]
        assert min(moves) < 1e-5 and 0.99 * CLIP < max(moves) <= CLIP


def test_a_persons_rows_are_drawn_afresh(tmp_path):
    more = "differential_privacy { max_examples_per_person: 1 }"
    bundle, found = tasks.build(tmp_path, by_person(NOISE_OFF, ONE_STEP, more)), rows(3)
    run, alone = step_sum(bundle), [{key: each[[row]] for key, each in found.items()} for row in range(3)]
    each = np.array([clipped_sum(weights_of(bundle), one) for one in alone])
    gaps = np.array([np.abs(each - run(found, seed=(n,))).max(1) for n in range(30)])
    assert gaps.min(1).max() < 1e-5 and set(gaps.argmin(1)) == {0, 1, 2}


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.integers(-30, 30), min_size=1, max_size=6), st.integers(0, 99), st.booleans())
def test_no_rows_of_one_person_add_more_than_the_clip_norm(powers, seed, cancels):
    random = np.random.default_rng(seed)
    left, right, plain = (random.normal(size=(len(powers), size)).astype(np.float32) for size in (3, 4, 2))
    left *= np.float32(10) ** np.array(powers, np.float32)[:, None]
    if cancels:
        left, right, plain = (
            np.vstack([left, -np.nextafter(left, 0)]),
            np.vstack([right] * 2),
            np.vstack([plain] * 2),
        )
    parts = [[tf.constant(left), tf.constant(right)], [tf.constant(plain)]]
    total = record_gradients.clipped_sum(parts, CLIP, "sum", {"person": tf.constant(["a"] * len(left))})
    assert np.linalg.norm(total) <= CLIP


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.lists(st.integers(-30, 30), min_size=1, max_size=6), st.integers(0, 99), st.booleans(), st.booleans()
)
def test_an_embeddings_rows_are_clipped_as_if_they_were_written_out(powers, seed, by_person, cancels):
    random, count = np.random.default_rng(seed), len(powers)
    ids, values = random.integers(-1, 6, (count, 4)), random.normal(size=(count, 4, 2)).astype(np.float32)
    values *= np.float32(10) ** np.array(powers, np.float32)[:, None, None]
    if cancels:
        ids[:, 1], values[:, 1] = ids[:, 0], -np.nextafter(values[:, 0], 0)
    people = random.integers(0, 2, count) if by_person else np.arange(count)
    tables = np.zeros((count, 5, 2))
    np.add.at(tables, (np.arange(count)[:, None], ids.clip(0, 4)), values)
    means = [tables[people == each].mean(0).ravel() for each in set(people)]
    expected = sum(mean * min(1, CLIP * (1 - 2**-15) / np.linalg.norm(mean)) for mean in means)
    part = record_gradients.Lookup(tf.constant(ids), tf.constant(values.reshape(count, 8)), 5)
    beside = {"person": tf.constant(people.astype(str))} if by_person else {}
    total = record_gradients.clipped_sum([part], CLIP, "sum", beside)
    assert np.linalg.norm(total - expected) <= 1e-6 * np.linalg.norm(expected)


@pytest.mark.parametrize("unit", ["RECORD", "PERSON"])
def test_class_weights_act_when_the_clip_binds(unit, tmp_path):
    more = (NOISE_OFF, ONE_STEP, "model { class_weights: [1, 30, 3] }")
    bundle = tasks.build(tmp_path, by_person(*more) if unit == "PERSON" else " ".join(more))
    found = rows(*[1 + 2 * (unit == "PERSON")] * 8)
    expected = clipped_sum(weights_of(bundle), found, (1, 30, 3))
    np.testing.assert_allclose(step_sum(bundle)(found), expected, atol=2e-6)
    assert np.abs(expected - clipped_sum(weights_of(bundle), found)).max() > 0.05
    assert task_builder.audit(bundle, seed=0).passed


def _numbered(people):
    return tf.range(tf.size(people)), tf.ones([tf.size(people), 1], tf.float64)


def _without_people(model, batch, real=record_steps.features_and_people):
    return real(model, batch)[0], {}


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ((record_gradients, "_owners", _numbered), "not clipped by the person|each clipped as one"),
        ((record_steps, "features_and_people", _without_people), "not clipped by the person"),
    ],
)
def test_a_step_that_clips_rows_and_not_people_fails_the_audit(fault, message, monkeypatch, tmp_path):
    monkeypatch.setattr(*fault)
    with pytest.raises(task_builder.TaskBuilderError, match=message):
        tasks.build(tmp_path, by_person())


def test_a_clip_share_that_depends_on_other_people_fails_the_audit(monkeypatch, tmp_path):
    def relative(parts, bound, noise, name, beside, real=record_steps.noisy_sum):
        shares = beside["clip_share"]
        return real(parts, bound, noise, name, beside | {"clip_share": shares / tf.reduce_sum(shares)})

    monkeypatch.setattr(record_steps, "noisy_sum", relative)
    with pytest.raises(task_builder.TaskBuilderError, match="depend on the other records"):
        tasks.build(tmp_path, by_person("model { class_weights: [1, 30, 3] }"))


def test_an_epsilon_for_one_site_is_not_added_to_one_for_several(one_step):
    more = f"""differential_privacy {{ sites_per_person: 5  earlier_tasks: "{one_step.path}" }}"""
    with pytest.raises(task_builder.InputError, match="protects a person, and this one a person at 5 sites"):
        task_builder.check(tasks.spec(by_person(more)))


def test_a_record_that_only_tensorflow_cannot_parse_is_nobodys(one_step, tmp_path):
    person = (schema := read_round(one_step, "training").schema).person
    examples = encode_examples(schema, rows(2, 1))
    odd = tf.train.Example.FromString(examples[0])
    odd.features.MergeFromString(b"\x10\x01")
    found = rows_by_person([examples[0], odd.SerializeToString(), *examples[1:]], person)
    assert [each.tolist() for each in found] == [[0, 2], [3]]
    bundle, told = tasks.build(tmp_path, NOISE_OFF, ONE_STEP), []
    runner = Runner(read_round(bundle, "training"))
    broadcast = runner.broadcast(initial_weights(bundle))
    with_it = runner.client(broadcast, [*examples, odd.SerializeToString()], on_misfit=told.append)
    np.testing.assert_allclose(with_it[UPDATE], runner.client(broadcast, examples)[UPDATE], atol=1e-7)
    assert len(told) == 1


@pytest.mark.parametrize("missing", ["", " ", "NA", "NULL", "nan", "\\N"])
def test_a_missing_id_as_programs_write_it_is_no_person(missing, one_step, tmp_path):
    found, schema = rows(1, 2, 1), read_round(one_step, "training").schema
    found["patient"][1:3] = missing
    table, stated = write_table(tmp_path / "all.csv", {"a": found}), data_settings(tasks.spec(by_person()))
    examples = read_examples(table, schema, settings=stated, at_site=True)
    assert [each.tolist() for each in rows_by_person(examples, schema.person)] == [[0], [3]]


def test_a_person_who_could_fill_the_memory_is_refused(tmp_path):
    table = tf.keras.layers.Embedding(100_000, 3, embeddings_regularizer="l2")  # So each row has a gradient.
    layers = [tf.keras.layers.Input([2], dtype="int64"), table]
    model = tf.keras.Sequential([*layers, tf.keras.layers.GlobalAveragePooling1D()])
    with pytest.raises(task_builder.InputError, match="lower max_examples_per_person to"):
        tasks.build(tmp_path, by_person(), model=model)


def test_sites_are_weighed_by_their_stated_sizes_and_have_metrics_of_their_own(uneven, tmp_path):
    by_site = {
        "north": rows(2, 3, 1, seed=1),
        "St Mary's": rows(4, 1, 1, 1, 2, seed=2),
        "south": rows(6, seed=3),
    }
    options = task_builder.SimulationOptions(rounds=1, run_dir=tmp_path / "run")
    run = task_builder.simulate(uneven, write_table(tmp_path / "all.csv", by_site), options)
    before = weights_of(uneven)
    step = RATE * sum(clipped_sum(before, found) for found in by_site.values()) / sum(THREE_SITES.values())
    np.testing.assert_allclose(
        np.concatenate([w.ravel() for w in before]) - flat(read_weights(run.checkpoint)), step, atol=1e-6
    )
    metrics, losses, clipped = {name: points[0][1] for name, points in run.metrics.items() if points}, [], []
    for name, found in zip(THREE_SITES, by_site.values(), strict=True):
        scores = np.exp(found["x"] @ before[0] + before[1])
        each = -np.log(scores[np.arange(len(scores)), found["y"]] / scores.sum(1))
        people = [found["patient"] == person for person in set(found["patient"])]
        losses += (own := [each[own].mean() for own in people])
        clipped += [np.linalg.norm(gradients(before, found)[own].mean(0)) > CLIP for own in people]
        assert metrics[f"site/{name}/train/loss"] == pytest.approx(np.mean(own), abs=1e-4)
        assert metrics[f"site/{name}/train/participants"] == pytest.approx(len(people), abs=1e-3)
    assert metrics["train/loss_exact"] == pytest.approx(np.mean(losses), abs=1e-4)
    assert metrics["clipped_share"] == pytest.approx(np.mean(clipped))


def test_one_sites_standard_error_is_that_of_its_own_noise(tmp_path):
    more = "policies { model_release_policy { dp_target_epsilon: 8 } }"
    bundle = tasks.build(tmp_path, by_person(METRICS, more, sites=THREE_SITES))
    runner = Runner(read_round(bundle, "evaluation"))
    broadcast, examples = (
        runner.broadcast(initial_weights(bundle)),
        encode_examples(runner.round.schema, rows(*[1] * 300)),
    )
    found = [runner.site_metrics("south", runner.client(broadcast, examples, (n,))) for n in range(150)]
    name = "site/south/eval/sparse_categorical_accuracy"
    assert np.std([each[name] for each in found]) == pytest.approx(
        found[0][f"{name}_standard_error"], rel=0.15
    )


def test_a_site_that_is_not_listed_is_refused(uneven, tmp_path):
    table = write_table(tmp_path / "all.csv", {name: rows(2) for name in ("north", "south", "west")})
    with pytest.raises(task_builder.InputError, match="'west' is none of the task's sites"):
        task_builder.simulate(uneven, table, task_builder.SimulationOptions(run_dir=tmp_path / "run"))


def test_a_split_keeps_each_person_whole_and_a_site_reads_the_same_people(one_step, tmp_path):
    found, schema = rows(*[1, 4, 7] * 10), read_round(one_step, "training").schema
    found["patient"][0] = ""
    table, stated = write_table(tmp_path / "all.csv", {"a": found}), data_settings(tasks.spec(by_person()))
    clients = open_clients(table, schema, split=Split(4, 0.5), settings=stated)
    people = [set(values_of(clients.examples(index), schema.person).ravel()) for index in range(4)]
    assert sorted(map(len, people)) == [7, 7, 8, 8] and len(set.union(*people)) == 30
    assert "row 2" in clients.findings.warnings["no person"]
    at_site = read_examples(table, schema, settings=stated, at_site=True)
    assert sorted(at_site) == sorted(each for index in range(4) for each in clients.examples(index))


def test_no_person_is_both_trained_on_and_held_out(one_step, tmp_path):
    table = write_table(tmp_path / "all.csv", {name: rows(*[3] * 200) for name in THREE_SITES})
    schema = read_round(one_step, "training").schema
    sites = open_clients(table, schema, settings=data_settings(tasks.spec(by_person())))
    trained, judged = (people_in(part, schema.person) for part in split_within_sites(sites, schema.person))
    assert set.union(*trained.values()).isdisjoint(set.union(*judged.values()))
    assert all(25 < len(judged[name]) == 200 - len(trained[name]) < 55 for name in THREE_SITES)
    options = task_builder.SimulationOptions(eval_data=table, run_dir=tmp_path / "run")
    with pytest.raises(task_builder.InputError, match=r"200 people of .* are in both"):
        task_builder.simulate(tasks.build(tmp_path, by_person(METRICS)), table, options)


def test_statistics_count_each_person_once(tmp_path, monkeypatch):
    (spec := tmp_path / "spec.textproto").write_text("""
        population_name: "ages"  mode: STATISTICS  targets: ["nvflare"]
        data { person_column: "patient"  columns { name: "x0" min: -5 max: 5 } }
        federated_learning { learning_process { runtime_config { report_goal: 2 } } }
        differential_privacy { unit: PERSON  sites_per_person: 2  noise_multiplier: 1e-9 }
    """)
    bundle = task_builder.build(
        spec, task_builder.Options(skip_dp_check=True), output_dir=tmp_path / "bundle"
    )
    by_site = {"a": rows(1, 9, 2), "b": rows(7, 1, seed=1)}
    options = task_builder.SimulationOptions(run_dir=tmp_path / "run")
    run = task_builder.simulate(bundle, write_table(tmp_path / "all.csv", by_site), options)
    means = [
        each["x"][each["patient"] == p, 0].mean() for each in by_site.values() for p in set(each["patient"])
    ]
    (column,) = json.loads((run.path / "statistics.json").read_text())["columns"]
    assert column["mean"]["value"] == pytest.approx(np.mean(means), abs=1e-4)
    assert bundle.report.privacy.sensitivity_squared == 2
    monkeypatch.setattr("task_builder.compiler.phases._MOST_PERSON_VALUES", 10)
    with pytest.raises(task_builder.InputError, match="one person's 10 rows would take"):
        task_builder.build(spec, task_builder.Options(skip_dp_check=True), output_dir=tmp_path / "large")


def test_a_sites_ledger_does_not_add_records_to_people(tmp_path):
    ledger = SiteLedger(tmp_path, Budget(9, 1e-3))
    ledger.answer("first", RecordRules("a", 1, 1e-5, 1, 0), "training", "request", dict)
    with pytest.raises(JobError, match="the two do not add up"):
        ledger.require_room(RecordRules("b", 1, 1e-5, 1, 0, unit="person"))


def test_five_uneven_sites_on_a_real_server_give_the_simulations_weights(tmp_path):
    sizes = {"a": 200, "b": 350, "c": 600, "d": 1100, "e": 2000}
    more = """
        policies { dataset_policy { batch_size: 2000 } }
        federated_learning { learning_process { runtime_config { report_goal: 5 } } evaluation { report_goal: 5 } }
    """
    bundle = tasks.build(tmp_path, by_person(NOISE_OFF, METRICS, more, sites=sizes))
    by_site = {name: rows(*np.arange(size) % 4 + 1, seed=size) for name, size in sizes.items()}
    table = write_table(tmp_path / "all.csv", by_site)
    command = [
        sys.executable,
        "-m",
        "tests.local.rehearse.scenes",
        "to_the_end",
        bundle.path,
        "--data",
        table,
        "--run_dir=real",
    ]
    environment = {**os.environ, "PYTHONPATH": str(pathlib.Path(__file__).parents[2])}
    status = run_isolated(command, tmp_path / "output.txt", 600, cwd=tmp_path, env=environment)
    assert status == 0, (tmp_path / "output.txt").read_text()[-4000:]
    outcome = json.loads((tmp_path / "outcome.json").read_text())
    run = task_builder.simulate(bundle, table, task_builder.SimulationOptions(run_dir=tmp_path / "run"))
    real, simulated = (
        flat(read_weights(each)) for each in (tmp_path / outcome["checkpoint"], run.checkpoint)
    )
    np.testing.assert_allclose(real, simulated, atol=1e-5)
    assert np.abs(real - np.concatenate([w.ravel() for w in weights_of(bundle)])).max() > 0.01
    with (tmp_path / "real/metrics.csv").open() as file:
        last = list(csv.DictReader(file))[-1]
    for name in sizes:
        key = f"site/{name}/eval/loss"
        assert float(last[key]) == pytest.approx(run.metrics[key][-1][1], abs=1e-4)
