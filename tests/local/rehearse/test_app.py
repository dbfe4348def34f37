"""`rehearse --app`, and the example app in plans/draw."""

import json
import os
import pathlib
import runpy
import shutil
import subprocess
import sys
import types

import jwt
import numpy as np
import pytest
import requests
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

import task_builder
from task_builder.local.rehearse import app
from tests.local.rehearse.strokes import drawings
from tests.namespace import run_isolated

pytestmark = pytest.mark.slow
ROOT = pathlib.Path(__file__).parents[3]
PLAN = ROOT / "plans/draw"


@pytest.fixture
def host(tmp_path):
    for name in ("index.html", "main.js", ".env"):
        (tmp_path / name).write_text(name)
    with app.AppHost(tmp_path, "task", {"rounds": 9}, lambda: 2, lambda _: None).serving(1, 100) as serving:
        yield serving


def test_only_the_secret_address_gives_a_token(host):
    origin = host.address.rsplit("/", 2)[0]
    for address, text in ((host.address, "index.html"), (f"{origin}/main.js", "main.js")):
        assert requests.get(address, timeout=30).text == text
    for path in ("", "rehearsal.json", "other/rehearsal.json", ".env"):
        assert requests.get(f"{origin}/{path}", timeout=30).status_code == 404
    assert requests.get(host.address, headers={"Host": "example.com"}, timeout=30).status_code == 404


def test_each_browser_is_one_device_whose_origin_the_gateway_allows(host):
    with requests.Session() as one, requests.Session() as other:
        given = [each.get(f"{host.address}rehearsal.json").json() for each in (one, one, other)]
    names = [jwt.decode(each["token"], options={"verify_signature": False})["sub"] for each in given]
    assert names[0] == names[1] != names[2]
    assert given[0].items() >= {"populationName": "task", "rounds": 9, "roundsDone": 2}.items()
    headers = {"Origin": host.address.rsplit("/", 2)[0], "Authorization": f"Bearer {given[0]['token']}"}
    answer = requests.post(f"{given[0]['url']}/job", json={"job_name": "task"}, headers=headers, timeout=30)
    assert answer.json()["status"] == "NO_JOB"
    assert answer.headers["Access-Control-Allow-Origin"] == headers["Origin"]


def test_browsers_get_a_head_start_in_each_round(tmp_path, monkeypatch):
    now, done = 0, 0
    monkeypatch.setattr(app, "time", types.SimpleNamespace(monotonic=lambda: now))
    host, left = app.AppHost(tmp_path, "task", {}, lambda: done, lambda _: None), []
    for moment in ((0, 0), (2, 0), (5, 0), (6, 1), (9, 1)):
        now, done = moment
        left.append(host.head_start_left())
    assert left == [3, 1, 0, 3, 0]


def to_pixels(strokes):
    script = f"""import {{ readFileSync }} from "node:fs";
        import {{ toPixels }} from "{(PLAN / "app/src/pixels.js").as_uri()}";
        console.log(JSON.stringify(JSON.parse(readFileSync(0)).map(toPixels)));"""
    command = ["node", "--input-type=module", "--eval", script]
    return np.array(json.loads(subprocess.check_output(command, input=json.dumps(strokes).encode())))


def test_a_model_of_scikit_learns_digits_reads_drawings_of_any_size_and_place():
    digits, (labels, strokes) = load_digits(), zip(*drawings(20), strict=True)
    model = LogisticRegression(C=0.1).fit(digits.data / 16, digits.target)
    assert model.score(to_pixels(strokes), labels) > 0.8
    dot, dash = to_pixels([[[[0.5, 0.5]]], [[[0, 0.2], [1, 0.2]]]])
    assert 0 < dot.sum() < dash.sum()


def test_the_example_app_trains_and_predicts_from_the_packed_package(tmp_path):
    built = shutil.ignore_patterns("node_modules", "dist", "data", "*.keras")
    for name in ("plans/draw", "task_builder/browser", "tools"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=built)
    for name in ("Makefile", "package.json", "package-lock.json"):
        shutil.copy(ROOT / name, tmp_path)
    subprocess.run(["make", "plans/draw/app/dist/index.html"], cwd=tmp_path, check=True, timeout=600)
    plan = tmp_path / "plans/draw"
    runpy.run_path(str(plan / "make_inputs.py"))["make_inputs"](plan)
    bundle = task_builder.build(plan / "spec.textproto", output_dir=tmp_path / "bundle")

    flags = [bundle.path, "--data", plan / "data/devices.npz", "--app", plan / "app/dist", "--rounds", "4"]
    command = [sys.executable, "-m", "tests.local.rehearse.scenes", "with_the_example_app", *flags]
    environment, log = {**os.environ, "PYTHONPATH": str(ROOT)}, tmp_path / "output.txt"
    assert run_isolated(command, log, 600, cwd=tmp_path, env=environment) == 0, log.read_text()[-4000:]
    assert json.loads((tmp_path / "outcome.json").read_text())["rounds"] == 4
