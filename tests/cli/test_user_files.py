"""No command loses a user's file. What `export` may replace is in test_export_output.py."""

import json
import os
import pathlib
import shutil
import sys
import tracemalloc

import numpy as np
import pytest

import task_builder
from task_builder import InputError, TuneOptions, cli
from task_builder.api import plan as planning
from task_builder.api.starter import spec as starter
from task_builder.bundle.manifest import content_hash
from tests import builds
from tests.namespace import run_isolated

pytestmark = pytest.mark.slow
SPEC = """\
population_name: "mine"
mode: TRAINING_ONLY
targets: ["tff", "edge"]
model { path: "model.keras" loss: "sparse_categorical_crossentropy" from_logits: true }
policies {
  min_separation_policy { minimum_separation: 1 }
  model_release_policy { num_max_training_rounds: 2 dp_target_epsilon: 8 }
}
federated_learning {
  learning_process { client_learning_rate: 0.1 server_learning_rate: 1 runtime_config { report_goal: 3 } }
}
differential_privacy { type: FIXED_GAUSSIAN sampling: NONE clip_norm: 0.1 population_size: 10 }
"""
PLAN = "plan --config=spec.textproto"
TUNE = "tune --config=spec.textproto --data=data.npz --trials=1"
INIT = "init --saved_model=model.keras"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    root = tmp_path_factory.mktemp("project")
    (root / "spec.textproto").write_text(SPEC)
    builds.linear_model().save(root / "model.keras")
    ((x, y),) = builds.make_clients([40])
    np.savez(root / "data.npz", x=x, y=y, client=np.arange(40) % 10)
    bundle = task_builder.build(root / "spec.textproto", output_dir=root / "bundle")
    task_builder.simulate(bundle, root / "data.npz", task_builder.SimulationOptions(run_dir=root / "run"))
    return root


@pytest.fixture(autouse=True)
def here(project, tmp_path, monkeypatch):
    monkeypatch.chdir(folder := shutil.copytree(project, tmp_path / "here"))
    return folder


@pytest.fixture
def run(capfd):
    def run(command):
        capfd.readouterr()
        return cli.run(command.split()), capfd.readouterr().err

    return run


def model_of(spec):
    (line,) = (each for each in pathlib.Path(spec).read_text().splitlines() if "path:" in each)
    return (pathlib.Path(spec).parent / line.split('"')[1]).resolve()


def before(monkeypatch, module, name, action):
    work = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *given, **named: (action(), work(*given, **named))[1])


@pytest.mark.parametrize(
    ("command", "module", "work", "name"),
    [
        (f"{PLAN} --output=spec.textproto", planning, "plan_spec", "spec.textproto"),
        (f"{PLAN} --output=best.textproto", planning, "plan_spec", "best.textproto"),
        (f"{INIT} --output=first.textproto", starter, "starter_spec", "first.textproto"),
    ],
    ids=["plan in place", "plan", "init"],
)
def test_an_edit_made_meanwhile_is_kept_and_so_is_the_result(
    run, here, monkeypatch, command, module, work, name
):
    before(monkeypatch, module, work, lambda: (here / name).write_text(SPEC + "# Mine."))
    status, err = run(command)
    kept = name.replace(".", ".new.")
    assert (status, kept in err, (here / name).read_text()) == (2, True, SPEC + "# Mine.")
    assert run(f"check --config={kept}")[0] == 0


def test_an_edit_made_during_a_search_is_kept_and_so_is_the_best_spec(here):
    (here / "spec.new.textproto").write_text("taken")
    with pytest.raises(InputError, match=r"spec\.new2\.textproto"):
        task_builder.tune(
            "spec.textproto",
            "data.npz",
            TuneOptions(trials=1, output="spec.textproto"),
            on_trial=lambda *_: (here / "spec.textproto").write_text(SPEC + "# Mine."),
        )
    assert (here / "spec.textproto").read_text() == SPEC + "# Mine."
    assert "tune` chose" in (here / "spec.new2.textproto").read_text()


def test_a_resumed_search_replaces_its_own_specs_and_no_edited_one(here):
    def tune(trials, **more):
        return task_builder.tune(
            "spec.textproto", "data.npz", TuneOptions(trials=trials, run_dir="t", **more)
        )

    for trials in (1, 3):
        tune(trials, output="best.textproto")
    assert [each.name for each in here.glob("t/spec*")] == ["spec.textproto"]
    (here / "t/spec.textproto").write_text(edit := (here / "t/spec.textproto").read_text() + "# Mine.")
    assert tune(4).spec == pathlib.Path("t/spec.new.textproto")
    assert (here / "t/spec.textproto").read_text() == edit


@pytest.mark.parametrize("command", [PLAN, TUNE])
def test_another_spec_is_not_replaced(run, here, command):
    (here / "other.textproto").write_text(other := SPEC.replace("epsilon: 8", "epsilon: 1"))
    status, err = run(f"{command} --output=other.textproto")
    assert (status, "will not be replaced" in err, (here / "other.textproto").read_text()) == (2, True, other)


def test_a_planned_copy_is_replaced_only_from_its_own_spec_and_until_it_is_edited(run, here):
    command, best = f"{PLAN} --output=best.textproto", here / "best.textproto"
    assert run(command)[0] == 0
    (here / "spec.textproto").write_text(SPEC.replace("epsilon: 8", "epsilon: 4"))
    assert run(command)[0] == 0 and "epsilon: 4" in best.read_text()
    shutil.copy("spec.textproto", "other.textproto")
    assert run(command.replace("=spec", "=other"))[0] == 2
    best.write_text(best.read_text().replace("clip_norm: 0.1", "clip_norm: 0.2"))
    assert run(command)[0] == 2 and "clip_norm: 0.2" in best.read_text()


@pytest.mark.parametrize("command", [PLAN, TUNE])
def test_a_rewrite_keeps_the_mode_and_the_line_endings(run, here, command):
    (spec := here / "spec.textproto").write_bytes(SPEC.replace("\n", "\r\n").encode())
    spec.chmod(0o600)
    assert run(f"{command} --output=spec.textproto")[0] == 0
    data = spec.read_bytes()
    assert data.startswith(b"# ") and data.count(b"\n") == data.count(b"\r\n")
    assert spec.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("command", "target"),
    [(PLAN, "spec.textproto"), (PLAN, "a/b/new.textproto"), (INIT, "a/b/new.textproto")],
)
def test_a_spec_written_through_a_link_finds_its_model(run, here, command, target):
    (here / "links").mkdir()
    (link := here / "links/current.textproto").symlink_to(here / target)
    assert run(f"{command} --output={link}")[0] == 0
    assert link.is_symlink() and model_of(target) == here / "model.keras"
    assert target == "spec.textproto" or model_of(link) == here / "model.keras"


@pytest.mark.parametrize(
    "command",
    [
        f"{PLAN} --output=other/best.textproto",
        f"{PLAN} --report=other/model/plan.html",
        "plan --config=other/spec.textproto --output=other/spec.textproto",
        f"{TUNE} --output=other/best.textproto",
        f"{TUNE} --run_dir=other/search",
        f"{INIT} --output=other/new.textproto",
        f"{INIT} --output=link/new.textproto",
        "inspect run --output=other/run.html",
        "audit bundle --output=other/audit.html",
        "simulate bundle --data=data.npz --run_dir=other/run",
        "rehearse bundle --data=data.npz --run_dir=other/manifest.json/run",
        "--config=spec.textproto --output_dir=other/inner",
    ],
)
def test_nothing_is_written_into_any_bundle(run, here, command):
    shutil.copytree("bundle", "other")
    (here / "link").symlink_to("other/model")
    status, err = run(command)
    assert (status, "inside the bundle" in err) == (2, True)
    assert content_hash(here / "other") == content_hash(here / "bundle")


@pytest.mark.parametrize(
    "command",
    [
        "plan --config=../spec.textproto",
        "tune --config=../spec.textproto --data=../data.npz --trials=1",
        "init --saved_model=../../model.keras",
        "audit ../../bundle",
        "simulate ../../bundle --data=../../data.npz",
        "--config=../../spec.textproto",
    ],
)
def test_no_default_place_is_inside_a_bundle(run, here, monkeypatch, command):
    shutil.copytree("bundle", "other")
    monkeypatch.chdir("other/model")
    status, err = run(command.replace("=../data", "=../../data"))
    assert (status, "inside the bundle" in err) == (2, True)
    assert content_hash(here / "other") == content_hash(here / "bundle")


def test_no_artifact_is_uploaded_into_a_bundle(run, here, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(here / "state"))
    urls = 'artifact_building { plan_url: "bundle/a" client_plan_url: "bundle/b" checkpoint_url: "bundle/c" }'
    (here / "spec.textproto").write_text(SPEC.replace("runtime_config", f"{urls} runtime_config"))
    assert run("--config=spec.textproto --targets=odp --output_dir=for_odp")[0] == 0
    status, err = run("upload for_odp --build_artifact_only")
    assert (status, "inside the bundle" in err, (here / "bundle/a").exists()) == (2, True, False)


def test_a_rebuild_keeps_an_edit_inside_the_bundle(run, here):
    spec = here / "bundle/spec.textproto"
    spec.write_text(edit := spec.read_text().replace('"mine"', '"ours"'))
    status, err = run("--config=spec.textproto --output_dir=bundle")
    assert (status, "changes to 'spec.textproto'" in err, spec.read_text()) == (2, True, edit)
    spec.unlink()
    assert run("--config=spec.textproto --output_dir=bundle")[0] == 0


@pytest.mark.parametrize(
    ("command", "made"),
    [
        ("--config=~/spec.textproto --saved_model=~/model.keras --output_dir=~/b", ["b"]),
        ("plan --config=~/spec.textproto --output=~/p --report=~/p.html", ["p", "p.html"]),
        ("init --saved_model=~/model.keras --data=~/data.npz --output=~/p", ["p"]),
        (
            "tune --config=~/spec.textproto --data=~/data.npz --trials=1 --run_dir=~/r --output=~/p",
            ["p", "r"],
        ),
        ("simulate ~/bundle --data=~/data.npz --run_dir=~/r", ["r"]),
        ("inspect ~/run --output=~/p.html", ["p.html"]),
        ("inspect ~/bundle", []),
    ],
)
def test_a_tilde_is_the_home_folder(run, here, tmp_path, monkeypatch, command, made):
    monkeypatch.setenv("XDG_CACHE_HOME", os.environ.get("XDG_CACHE_HOME", os.path.expanduser("~/.cache")))
    monkeypatch.setenv("HOME", str(here))
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    status, err = run(command)
    assert status == 0, err
    assert os.listdir() == [] and all((here / name).exists() for name in made)


@pytest.mark.parametrize(
    "command",
    [
        f"{PLAN} --output=specs/",
        f"{PLAN} --report=specs.html/",
        f"{TUNE} --output=specs/",
        f"{INIT} --output=specs/",
        f"{INIT} --output=run",
        "inspect run --output=specs.html/",
        "audit bundle --output=specs.html/",
        "export bundle --checkpoint=run --output=specs.npz",
    ],
)
def test_a_folder_is_no_file(run, here, command):
    status, err = run(command)
    assert (status, "names a folder" in err, list(here.glob("specs*"))) == (2, True, [])


@pytest.mark.parametrize(
    "flags", ["--output=s.json", "--output=s.binpb", "--output=s --population_name=a/../b"]
)
def test_init_points_into_no_file_that_it_did_not_write(run, here, flags):
    status, err = run(f"{INIT} {flags}")
    assert (status, " | " in err, list(here.glob("s.*"))) == (2, False, [])
    assert "population" in err or "ends in .textproto" in err


def test_a_large_file_in_a_pages_place_is_not_read(run):
    assert run(PLAN)[0] == 0  # So that no import is measured.
    with open("large.html", "wb") as file:
        file.truncate(size := 200 << 20)
    tracemalloc.start()
    try:
        assert run(f"{PLAN} --report=large.html")[0] == 2
        assert tracemalloc.get_traced_memory()[1] < size / 10
    finally:
        tracemalloc.stop()


ON_A_FULL_DISK = """
import contextlib, json, os, pathlib, shutil, subprocess, sys
from task_builder import cli

os.mkdir("full")
subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16k", "none", "full"], check=True)
shutil.copy("spec.textproto", "full")
with contextlib.suppress(OSError):
    pathlib.Path("full/filler").write_bytes(bytes(1 << 20))
for command in json.loads(sys.argv[1]):
    status = cli.run(command.split())
    is_intact = pathlib.Path("full/spec.textproto").read_text() == pathlib.Path("spec.textproto").read_text()
    print(status, sorted(os.listdir("full")), is_intact, "=====", file=sys.stderr, flush=True)
"""


def test_a_full_disk_is_explained_and_leaves_no_half_of_a_spec(here):
    commands = [f"{each} --output=full/new" for each in (PLAN, INIT, TUNE)]
    commands.append("plan --config=full/spec.textproto --output=full/spec.textproto")
    run_isolated([sys.executable, "-c", ON_A_FULL_DISK, json.dumps(commands)], here / "log", 300)
    results = (here / "log").read_text().split("=====")[:-1]
    assert len(results) == len(commands)
    for said in results:
        assert "error: the disk is full" in said and "has 0.0 MB free" in said, said
        assert said.endswith("1 ['filler', 'spec.textproto'] True "), said
