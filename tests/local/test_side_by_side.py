"""`inspect` on run folders."""

import json
import shutil

import pytest

from task_builder import cli
from tests import builds
from tests.local import runs


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    data = runs.write_clients(folder / "data.npz", builds.make_clients())
    return (
        runs.run("BLT", data, folder / "<b>one", seed=1, rounds=4),
        runs.run("TREE_AGGREGATION", data, folder / "two", seed=2, rounds=6),
    )


def inspect(capfd, *arguments, status=0):
    assert cli.run(["inspect", *map(str, arguments)]) == status
    return capfd.readouterr()[bool(status)]


def test_two_runs_give_their_curves_and_only_what_differs(two, capfd):
    found = json.loads(inspect(capfd, *(run.path for run in two), "--format=json"))
    for stored, run in zip(found["runs"], two, strict=True):
        assert [value for _, value in stored["metrics"]["train/loss"]] == pytest.approx(
            runs.values(run, "train/loss")
        )
    assert [stored["rounds"] for stored in found["runs"]] == [4, 6]
    assert found["differences"]["differential_privacy.type"] == ["BLT", "TREE_AGGREGATION"]
    assert "differential_privacy.clip_norm" not in found["differences"]
    assert "seed" in found["different_inputs"] and "data" not in found["different_inputs"]


def test_the_page_keeps_a_folders_name_as_text_and_replaces_only_its_own_kind(two, capfd, tmp_path):
    page, paths = tmp_path / "page.html", [run.path for run in two]
    for _ in range(2):
        assert f"{runs.values(two[1], 'train/loss')[-1]:.4g}" in inspect(capfd, *paths, "--output", page)
    assert "&lt;b&gt;one" in page.read_text() and "<b>one" not in page.read_text()
    page.write_text("mine")
    assert "will not be replaced" in inspect(capfd, *paths, "--output", page, status=2)
    assert page.read_text() == "mine"


def test_a_line_that_is_being_written_is_left_out_and_damage_is_named(two, capfd, tmp_path):
    copy = shutil.copytree(two[0].path, tmp_path / "copy")
    text = (copy / "metrics.csv").read_text()
    (copy / "metrics.csv").write_text(text + "5,0.")
    assert "4 rounds of build_task simulate" in inspect(capfd, copy)
    (copy / "metrics.csv").write_text(text + "5,x\n")
    assert "metrics.csv" in inspect(capfd, copy, status=2)


def test_a_run_is_not_compared_with_a_bundle(two, capfd):
    assert "this is not a run folder" in inspect(capfd, two[0].path, runs.bundle("BLT").path, status=2)
