"""Tables, from the spec to the simulator and to a site."""

import csv
import pathlib
import re

import numpy as np
import pytest
import tensorflow as tf

from task_builder import InputError, SimulationOptions, cli, simulate
from task_builder.runtime.data import write_records
from task_builder.targets.nvflare.job import settings
from tests import builds
from tests.local import runs
from tests.outside import SHARED, needs_shared
from tests.runtime.data import writers
from tests.targets.nvflare.jobs import SITES, Job, flat

pytestmark = pytest.mark.slow
CLASSES = ("кот", "пёс", "ёж")
TABLE = """
model { class_names: ["кот", "пёс", "ёж"] }
data { label_column: "pet" client_column: "site" input_columns: ["a", "b", "c", "d", "e"]
       fill_missing { column: "a" value: "0.25" } }
policies { model_release_policy { num_max_training_rounds: 3 } }
"""
ROWS = [
    {"client": site, "x": [0.25, *row[1:]] if index == 1 else row, "y": label}
    for site, (x, y) in zip(SITES, builds.make_clients(), strict=True)
    for index, (row, (label,)) in enumerate(zip(x.tolist(), y.tolist(), strict=True))
]


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return builds.build(
        tmp_path_factory.mktemp("table") / "bundle", builds.make_spec(more=TABLE), targets=["nvflare"]
    )


def write_table(path, rows, columns="edcba"):
    with open(path, "w", encoding="cp1251", newline="") as file:
        writer = csv.DictWriter(file, ["note", "pet", "site", *columns])
        writer.writeheader()
        for row in rows:
            values = {
                name: "" if value == 0.25 else value for name, value in zip("abcde", row["x"], strict=True)
            }
            writer.writerow({"pet": CLASSES[row["y"]], "site": row["client"], **values})
    return path


def write_record_folder(path, rows):
    for client in writers.by_client(rows):
        write_records(
            path / f"{client}.tfrecord", [writers.example_of(r) for r in rows if r["client"] == client]
        )


def test_the_same_examples_in_every_format_give_the_same_seeded_run(tmp_path):
    results = set()
    for kind, write in {**writers.WRITERS, "records": write_record_folder}.items():
        write(tmp_path / kind, [row | {"client": f"{row['client']}{i % 3}"} for i, row in enumerate(ROWS)])
        run = runs.run("noisy", tmp_path / kind, tmp_path / f"{kind}.run", rounds=3, seed=4)
        results.add((runs.weights(run.checkpoint).tobytes(), (run.path / "metrics.csv").read_text()))
    assert len(results) == 1


def test_the_simulator_and_the_sites_read_a_table_as_its_plain_arrays(bundle, tmp_path, monkeypatch):
    writers.write_npz(tmp_path / "plain.npz", ROWS)
    options = SimulationOptions(seed=1, run_dir=tmp_path / "plain")
    expected = runs.weights(simulate(bundle, tmp_path / "plain.npz", options).checkpoint)

    notes, options = [], SimulationOptions(seed=1, encoding="cp1251", run_dir=tmp_path / "table")
    run = simulate(bundle, write_table(tmp_path / "all.csv", ROWS), options, notify=notes.append)
    np.testing.assert_array_equal(runs.weights(run.checkpoint), expected)
    shares = np.bincount([row["y"] for row in ROWS]) / 30
    assert notes[:4] == [
        "Data: 3 clients by 'site', with 30 examples: 'site-1' has 3, 'site-2' has 10, 'site-3' has 17.",
        "  Inputs: 'a', 'b', 'c', 'd', 'e'. Label: 'pet'. Ignored: 'note'.",
        "  Missing values filled: 3 in 'a'.",
        f"  Labels: {shares[0]:.1%} are 'кот', {shares[1]:.1%} are 'пёс', {shares[2]:.1%} are 'ёж'.",
    ]

    job = Job(bundle, tmp_path / "job")
    for site, columns in zip(SITES, ("abcde", "edcba", "cabed"), strict=True):
        write_table(job.data.format(site=site), [row for row in ROWS if row["client"] == site], columns)
    monkeypatch.setenv(settings.SITE_ENCODING, "cp1251")
    np.testing.assert_allclose(np.sort(flat(job.run().weights())), np.sort(expected), atol=1e-6, rtol=0)


def test_a_sites_warning_stays_in_its_private_log(bundle, tmp_path, monkeypatch, caplog):
    job = Job(bundle, tmp_path, rounds=1)
    for site in SITES:
        write_table(job.data.format(site=site), [row | {"client": "Jane Total"} for row in ROWS])
    monkeypatch.setenv(settings.SITE_ENCODING, "cp1251")
    job.run()
    assert "about its data" not in caplog.text and "Jane" not in caplog.text + repr(job.replies)
    assert "'Jane Total' looks like a subtotal" in (tmp_path / "task_builder_errors.txt").read_text()


def test_warnings_come_once_before_the_first_round_and_go_in_no_file(tmp_path, capfd):
    writers.write_csv(
        tmp_path / "a.csv", [row | {"client": ("Jane", "jane", "al")[i % 3]} for i, row in enumerate(ROWS)]
    )
    flags = [
        str(runs.bundle("BLT").path),
        f"--data={tmp_path}/a.csv",
        "--rounds=1",
        f"--run_dir={tmp_path}/run",
    ]
    assert cli.run(["simulate", *flags]) == 0
    told = capfd.readouterr().err
    assert told.count("warning: ") == 1 and told.index("'Jane' and 'jane'") < told.index("round 1/1")
    assert not any(b"Jane" in path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file())
    assert (
        "'Jane' and 'jane'"
        in runs.run("BLT", tmp_path / "a.csv", tmp_path / "run", rounds=1).warnings[0].message
    )


def test_held_out_data_is_summed_up_and_read_in_the_training_datas_order(tmp_path):
    for name, columns in {"train": "client,a,b,c,d,e", "held_out": "id,b,a,c,d,e"}.items():
        (tmp_path / name).write_text(
            f"{columns},y\n" + "".join(f"{i},1,2,3,4,5,{i % 2}\n" for i in range(12))
        )
    notes, options = (
        [],
        SimulationOptions(rounds=1, eval_data=tmp_path / "held_out", run_dir=tmp_path / "run"),
    )
    assert not simulate(runs.bundle("BLT"), tmp_path / "train", options, notify=notes.append).warnings
    assert notes[0] == "Data: 12 clients by 'client', with 12 examples: 1 each."
    assert notes[3] == "Held-out data: 12 examples, with no clients."
    assert notes[4].startswith("  Inputs: 'a', 'b', 'c', 'd', 'e'.")


def test_a_large_folder_of_records_is_sampled(tmp_path):
    write_record_folder(
        tmp_path / "data", [ROWS[0] | {"client": f"{i:03}", "y": int(i < 50)} for i in range(200)]
    )
    notes, options = [], SimulationOptions(rounds=1, run_dir=tmp_path / "run")
    simulate(runs.bundle("BLT"), tmp_path / "data", options, notify=notes.append)
    assert notes[:2] == [
        "Data: 200 clients. A sample of 100 has 100 examples: 1 each.",
        "  Labels: 75.0% are 0, 25.0% are 1.",
    ]


def test_an_unknown_encoding_is_refused_at_once():
    with pytest.raises(InputError, match="--encoding: there is no text encoding 'ansi1'"):
        SimulationOptions(encoding="ansi1")


@needs_shared
def test_penguins_go_from_init_to_an_exported_classifier(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data, layers = SHARED / "data" / "penguins.csv", tf.keras.layers
    scaling = layers.Normalization(mean=[44, 17, 200, 4200], variance=[30, 4, 200, 640_000])
    tf.keras.Sequential([layers.Input([4]), scaling, layers.Dense(3, kernel_initializer="zeros")]).save(
        "in.keras"
    )
    assert cli.run(["init", "--saved_model=in.keras", f"--data={data}", "--public_data"]) == 0
    spec = pathlib.Path("spec.textproto")
    text = spec.read_text().replace("# client_column", "client_column")
    text = text.replace("model {", "model { adapted_to_public_data: true", 1)
    for field, value in {"minimum_separation": 1, "report_goal": 3, "num_max_training_rounds": 30}.items():
        text = re.sub(rf"{field}: \d+", f"{field}: {value}", text)
    spec.write_text(
        text.replace("dp_target_epsilon: 8", "dp_target_epsilon: 10000")
    )  # Three clients hide nobody.
    assert cli.run(["--config=spec.textproto", "--targets=tff"]) == 0
    run = simulate("out/my_task", data, SimulationOptions(seed=0))
    assert cli.run(["export", "out/my_task", f"--checkpoint={run.checkpoint}", "--output=out.keras"]) == 0
    rows = [row for row in csv.reader(data.read_text().splitlines()[1:]) if row[2]]
    predicted = np.argmax(tf.keras.models.load_model("out.keras")(np.float32([row[2:6] for row in rows])), 1)
    assert np.mean(np.array(["Adelie", "Chinstrap", "Gentoo"])[predicted] == [row[0] for row in rows]) > 0.95
