"""Training on raw columns: from `init` to an exported model that takes raw rows."""

import json
import pathlib
import runpy
import shutil

import numpy as np
import pyarrow.csv
import pytest
import tensorflow as tf
from sklearn.linear_model import LogisticRegression

import task_builder
from task_builder import cli
from tests import builds
from tests.chromium import chromium, client_page
from tests.columns import tasks
from tests.outside import SHARED, needs_shared
from tests.targets.litert.in_chromium import ChromiumRuntime
from tests.targets.litert.programs import Case
from tests.targets.nvflare.jobs import SITES, Job, flat, read_weights

pytestmark = pytest.mark.slow
TABLE = tasks.table()
QUIET = "differential_privacy { noise_multiplier: 1e-9 }"
TEXT = 'columns { name: "note" sequence_length: 3 vocabulary: ["the", "king"] } label_column: "note"'


def by_hand(table):
    ages = np.array([np.nan if each is None else each for each in table["age"]])
    sexes = [{"female": 0, "male": 1, "none": 3}.get(str(each).strip().lower(), 2) for each in table["sex"]]
    scaled = (np.clip(np.nan_to_num(ages, nan=50), 10, 90) - 50) / 40
    return np.column_stack([scaled, np.isnan(ages), np.eye(4)[sexes]]).astype(np.float32)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    builds.seed_weights()
    return tasks.build(tmp_path_factory.mktemp("raw"), tasks.training_spec(more=QUIET), tasks.linear_model(6))


def simulate(bundle, folder, data, **options):
    return task_builder.simulate(bundle, data, task_builder.SimulationOptions(run_dir=folder, **options))


def test_both_clients_take_raw_values_and_send_the_graphs_update(bundle):
    case, files = Case(bundle), {}
    raw = {name: TABLE[name] for name in ("sex", "age", "y")}
    examples = builds.to_examples(case.runner.round.schema, (by_hand(TABLE), TABLE["y"]))
    expected = case.manifest.upload.pack(case.runner.client(case.values, examples))
    with chromium() as browser, client_page(browser, files) as page:
        in_browser = ChromiumRuntime(page, files).run(case.folder, case.broadcast, raw)
    for upload in (task_builder.DeviceClient(case.folder).run(case.broadcast, raw), in_browser):
        np.testing.assert_allclose(upload, expected, atol=1e-6)
    with pytest.raises(task_builder.DeviceError, match="there is no column 'age'"):
        task_builder.DeviceClient(case.folder).run(case.broadcast, {"x": by_hand(TABLE), "y": TABLE["y"]})


def test_sites_train_as_the_simulator_does_and_the_export_takes_raw_rows(bundle, tmp_path):
    job = Job(bundle, tmp_path / "job")
    for site in SITES:
        tasks.write(job.folder / "data" / f"{site}.csv", TABLE, site)
    run = simulate(bundle, tmp_path / "run", tasks.write(tmp_path / "table.csv", TABLE))
    np.testing.assert_allclose(flat(job.run().weights()), flat(read_weights(run.checkpoint)), atol=1e-6)
    for _ in range(2):  # It replaces its own.
        task_builder.export(bundle, run.checkpoint, tmp_path / "1 model.keras")
    prepare = runpy.run_path(str(tmp_path / "_1_model_keras_columns.py"))["prepare"]
    np.testing.assert_array_equal(prepare(TABLE), by_hand(TABLE))
    assert tf.keras.models.load_model(tmp_path / "1 model.keras")(prepare(TABLE)).shape == (60, 2)
    (tmp_path / "b_npz_columns.py").write_text("mine")
    with pytest.raises(task_builder.InputError, match="will not be replaced"):
        task_builder.export(bundle, run.checkpoint, tmp_path / "b.npz")
    assert not (tmp_path / "b.npz").exists()


def word_model(rows=5, classes=5):
    layers = [
        tf.keras.Input([3], dtype="int32"),
        tf.keras.layers.Embedding(rows, 4),
        tf.keras.layers.Dense(classes),
    ]
    return tf.keras.Sequential(layers)


def test_text_is_its_own_label_in_both_runtimes(tmp_path):
    spec = tasks.training_spec(TEXT, f"model {{ ignore_class: 0 }} {QUIET}")
    bundle, data = (
        tasks.build(tmp_path / "bundle", spec, word_model()),
        tasks.write(tmp_path / "table.csv", TABLE),
    )
    first, second = (
        flat(read_weights(simulate(bundle, tmp_path / each, data, device_runtime=each).checkpoint))
        for each in ("tensorflow", "litert")
    )
    np.testing.assert_allclose(first, second, atol=1e-6)


@pytest.mark.parametrize(
    ("data", "more", "model", "message"),
    [
        (tasks.AGE + tasks.SEX, "", lambda: tasks.linear_model(4), "make 6 values .* but the model takes 4"),
        (tasks.AGE, "", word_model, "takes int32"),
        (TEXT, "model { ignore_class: 0 }", lambda: word_model(rows=4), "give its Embedding 5 rows"),
        (
            TEXT,
            "model { ignore_class: 0 }",
            lambda: word_model(classes=4),
            "does not predict one at each word",
        ),
        (TEXT, "", word_model, "would be learnt as a label"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(tmp_path, data, more, model, message):
    with pytest.raises(task_builder.InputError, match=message):
        tasks.build(tmp_path, tasks.training_spec(data, more), model())


@pytest.mark.parametrize(
    ("size", "scales", "said"),
    [(1, False, ""), (500, False, "large"), (1e-5, False, "small"), (500, True, "")],
)
def test_simulate_warns_of_inputs_that_are_out_of_scale(tmp_path, size, scales, said):
    layers = [tf.keras.Input([2]), *[tf.keras.layers.Rescaling(1 / size)] * scales, tf.keras.layers.Dense(2)]
    spec = tasks.training_spec('input_columns: ["a", "b"]')
    bundle = tasks.build(tmp_path / "bundle", spec, tf.keras.Sequential(layers), targets=["tff"])
    a, b = np.random.default_rng(0).normal(size=(2, 60))
    data = tasks.write(
        tmp_path / "table.csv", {"client": TABLE["client"], "a": a, "b": size * b, "y": TABLE["y"]}
    )
    found = [each.message for each in simulate(bundle, tmp_path / "run", data).warnings]
    assert [f"the values of 'b' are far too {said}" in each for each in found] == [True] * bool(said)


def started(folder, data, *flags, status=0):
    spec = folder / "spec.textproto"
    assert cli.run(["init", f"--data={data}", f"--output={spec}", *flags]) == status
    return spec


def trained(folder, data, label, *flags):
    """With no edit. Returns the exported model's outputs for the table, and the table's prepared rows."""
    spec = started(folder, data, "--public_data", f"--label_column={label}", *flags)
    bundle = task_builder.build(spec, task_builder.Options(strict=True), output_dir=folder / "bundle")
    run = simulate(bundle, folder / "run", data, split=30, cohort=10, rounds=40, seed=0)
    assert not run.warnings
    task_builder.export(bundle, run.checkpoint, folder / "out.keras")
    table = pyarrow.csv.read_csv(data).to_pydict()
    rows = runpy.run_path(str(folder / "out_keras_columns.py"))["prepare"](table)
    return tf.keras.models.load_model(folder / "out.keras")(rows).numpy(), rows, np.array(table[label])


@needs_shared
def test_penguins_pass_ninety_percent_with_no_edit(tmp_path):
    scores, _, species = trained(tmp_path, SHARED / "data/penguins.csv", "species")
    names = json.loads((tmp_path / "out_keras_columns.json").read_text())["class_names"]
    assert np.mean(np.array(names)[scores.argmax(1)] == species) > 0.9


@needs_shared
def test_the_titanic_comes_within_two_points_of_scikit_learn(tmp_path):
    scores, rows, survived = trained(tmp_path, SHARED / "data/titanic.csv", "survived")
    assert 'ignore_columns: "alive"  # It repeats the label.' in (tmp_path / "spec.textproto").read_text()
    theirs = LogisticRegression(max_iter=1000).fit(rows, survived).score(rows, survived)
    assert theirs - 0.02 < np.mean((scores[:, 0] > 0.5) == survived) < 0.9


def patients(rows=300):
    table, random = tasks.table(rows), np.random.default_rng(1)
    cost = [
        9000 + 150 * (age or 45) + 2000 * (sex == "x")
        for age, sex in zip(table["age"], table["sex"], strict=True)
    ]
    return {
        "visitId": random.integers(10**6, size=rows),
        "story": [f"janedoe said {number}" for number in random.permutation(rows)],
        **{name: table[name] for name in ("age", "sex", "town")},
        "cost": cost,
    }


def test_a_large_number_is_learnt_as_a_label(tmp_path):
    data = tasks.write(tmp_path / "table.csv", patients())
    scores, _, cost = trained(tmp_path, data, "cost", "--ignore_columns=town")
    assert np.std(scores[:, 0] - cost) < 0.25 * np.std(cost) and abs(
        np.mean(scores[:, 0] - cost)
    ) < 0.2 * np.std(cost)


def test_a_private_table_gives_the_spec_and_the_model_only_names_and_kinds(tmp_path, capfd):
    first = started(tmp_path / "a", tasks.write(tmp_path / "a.csv", patients()), "--label_column=cost")
    said = capfd.readouterr().err
    other = patients() | {"town": ["Paris", "Rome"] * 150, "age": list(range(7, 2107, 7))[::-1]}
    second = started(tmp_path / "b", tasks.write(tmp_path / "b.csv", other), "--label_column=cost")
    assert first.read_text() == second.read_text()
    models = [tf.keras.models.load_model(spec.with_name("model.keras")) for spec in (first, second)]
    assert models[0].input_shape == models[1].input_shape and not any(
        np.any(w) for w in models[0].get_weights()
    )
    for words in (
        '"visitId" is left out: it looks like an id',
        '"story" is left out',
        "min and max",
        "STATISTICS",
    ):
        assert words in said
    text = first.read_text().replace('"age" }', '"age" min: 0 max: 99 }')
    first.write_text(text.replace("max_categories: 20", 'max_categories: 20 categories: "x"'))
    task_builder.build(first, task_builder.Options(targets=["tff"]), output_dir=tmp_path / "bundle")


def test_a_rare_row_changes_neither_and_stated_classes_size_the_model(tmp_path):
    common = {"age": [30, 50, 40] * 20, "test": [None] * 60, "ill": ["a", "b", "c", "a"] * 15}
    rare = {
        name: [*values, last] for (name, values), last in zip(common.items(), (50, "yes", "d"), strict=True)
    }
    specs = [
        started(tmp_path / name, tasks.write(tmp_path / f"{name}.csv", table), "--label_column=ill", *flags)
        for name, table, flags in (("a", common, []), ("b", rare, []), ("c", rare, ["--class_names=x,y,z"]))
    ]
    kernels = [tf.keras.models.load_model(spec.with_name("model.keras")).weights[0].shape for spec in specs]
    assert specs[0].read_text() == specs[1].read_text() and kernels == [(24, 10), (24, 10), (24, 3)]
    assert 'class_names: ["x", "y", "z"]' in specs[2].read_text()


def test_init_tells_codes_units_and_a_class_called_none(tmp_path, capfd):
    table = {
        "zip": [2134, 10001] * 30,
        "area": ["01", "02", "30"] * 20,
        "share": ["5%", "10%", "5%", "7%"] * 15,
    }
    data = tasks.write(
        tmp_path / "table.csv", table | {"pain": ["None", "Mild", "Mild", "Severe", "None"] * 12}
    )
    text = started(tmp_path, data, "--public_data").read_text()
    for line in (
        'categories: ["2134", "10001"]',
        '["01", "02", "30"]',
        'class_names: ["Mild", "None", "Severe"]',
    ):
        assert line in text
    (said,) = (line for line in capfd.readouterr().err.splitlines() if "warning" in line)
    assert '"share" is left out: it holds numbers with a unit' in said


def test_init_keeps_a_model_that_is_there_and_guesses_a_label_that_fits(tmp_path, capfd):
    data = tasks.write(tmp_path / "table.csv", {"ill": ["yes", "no", "no"] * 100, **patients()})
    (tmp_path / "model.keras").write_text("mine")
    assert not started(tmp_path, data, "--public_data", status=2).exists()
    assert "exists already" in capfd.readouterr().err and (tmp_path / "model.keras").read_text() == "mine"
    spec = started(tmp_path / "new", data, "--public_data", "--loss=binary_crossentropy")
    assert 'label_column: "ill"' in spec.read_text()


def test_the_keyboard_takes_its_vocabulary_from_a_statistics_task(tmp_path, monkeypatch):
    plan = shutil.copytree(pathlib.Path(__file__).parents[2] / "plans/keyboard", tmp_path / "plan")
    monkeypatch.chdir(plan)
    runpy.run_path("make_inputs.py")["make_inputs"](
        plan, "Richard:\nA horse! My kingdom for a horse!\n\n" * 10
    )
    first = task_builder.build("vocabulary.textproto", task_builder.Options(strict=True))
    simulate(first, "runs/vocabulary", "data/phones.csv", cohort=5, seed=0)
    second = task_builder.build("words.textproto", task_builder.Options(strict=True, targets=["tff"]))
    assert second.report.privacy.verdict == second.report.privacy.GUARANTEED
    assert "vocabulary of 5" in second.report.columns[0].use
    metrics = simulate(second, "run", "data/phones.csv", cohort=2, rounds=20, seed=0).metrics
    assert metrics["eval/accuracy_exact"][-1][1] > 0.9
