"""The README's and the tutorials' commands run as they are written, and the manual's links lead somewhere."""

import os
import pathlib
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

from task_builder.support.toolchain.browser import browser_files
from tests import builds, tutorial
from tests.namespace import run_isolated

pytestmark = pytest.mark.slow
ROOT = tutorial.ROOT
MANUAL = sorted(ROOT.glob("docs/*.md"))
BESIDE_THE_CODE = ("*.md", "task_builder/**/*.md", "tools/**/*.md", "plans/*.md", "plans/*/*.md")
PAGES = [*MANUAL, *sorted(page for pattern in BESIDE_THE_CODE for page in ROOT.glob(pattern))]


@pytest.mark.parametrize("route", tutorial.ROUTES)
def test_the_tutorial_runs(route, tmp_path):
    browser_files()  # The namespace has no network to fetch them over.
    command, log = [sys.executable, "-m", "tests.tutorial", route], tmp_path / "output.txt"
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "XDG_STATE_HOME": str(tmp_path / "state")}
    status = run_isolated(command, log, 900, cwd=tmp_path, env=environment)
    assert status == 0, log.read_text()[-4000:]


def test_a_device_trains_through_nginx_after_the_four_commands_until_the_task_is_stopped(tmp_path):
    more = """population_name: "my_task" mode: TRAINING_ONLY
        policies { model_release_policy { num_max_training_rounds: 9 } }"""
    privacy = "noise_multiplier: 3 metrics_share: 0.1 max_participations: 2"
    spec = builds.make_spec(process="runtime_config { report_goal: 1 }", privacy=privacy, more=more)
    builds.build(tmp_path / "out/my_task", spec, targets=["edge"])
    x, y = builds.make_clients()[1]
    np.savez(tmp_path / "examples.npz", x=x, y=y)
    command, log = [sys.executable, "-m", "tests.deploying"], tmp_path / "output.txt"
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "XDG_STATE_HOME": str(tmp_path / "state")}
    assert run_isolated(command, log, 600, cwd=tmp_path, env=environment) == 0, log.read_text()[-4000:]


def test_the_readmes_routes_are_the_tutorials_commands():
    set_up, app, hospitals = (code.splitlines() for _, code in tutorial.blocks(ROOT / "README.md"))
    assert tutorial.commands("\n".join(set_up)) == [["make", "demo"], ["make", "test"]]
    assert app[0] == "source .venv/bin/activate"
    assert "\n".join(app[1:]) in tutorial.APP.read_text()
    assert set(hospitals) <= set(tutorial.HOSPITALS.read_text().splitlines())


def test_the_manual_is_short():
    assert sum(len(page.read_text().split()) for page in MANUAL) < 30_000


def test_make_demo_ends_with_a_report(tmp_path):
    shutil.copy(ROOT / "Makefile", tmp_path)
    shutil.copytree(
        ROOT / "plans/digits", tmp_path / "plans/digits", ignore=shutil.ignore_patterns("*.keras", "data")
    )
    in_this_environment = [f"BIN={pathlib.Path(sys.executable).parent}", "READY="]
    done = subprocess.run(
        ["make", "demo", *in_this_environment], cwd=tmp_path, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    assert (tmp_path / re.findall(r"Report: (.*)", done.stdout)[-1]).is_file()


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_each_link_has_its_file_and_heading(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", prose(target))
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], (
                name
            )


def test_each_page_that_the_source_names_exists():
    patterns = (
        "task_builder/**/*.py",
        "task_builder/**/*.js",
        "tools/**/*.py",
        "protos/**/*.proto",
        "plans/*/*.textproto",
    )
    sources = [path.read_text() for pattern in patterns for path in ROOT.glob(pattern)]
    named = {name for text in sources for name in re.findall(r"docs/[\w/-]+\.md", text)}
    assert named
    assert [name for name in named if not (ROOT / name).is_file()] == []
