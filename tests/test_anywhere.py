"""What needs no compiler runs with only the packages that pip installs everywhere.

LIGHT_PYTHON may name the interpreter of a real such environment. Otherwise this one poses as a Mac's.
"""

import importlib.metadata
import json
import os
import pathlib
import subprocess
import sys
import tomllib

import numpy as np
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import task_builder.cli
from task_builder.support import toolchain
from tests import builds, numpy_rounds
from tests.runtime.edge import tree as edge
from tests.targets.litert.programs import Case
from tools.lock_requirements import closure

pytestmark = pytest.mark.slow
ROOT = pathlib.Path(__file__).parents[1]
WHERE = "needs Python 3.11 on x86-64 Linux"


def requirements(system, machine, python):
    lines = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    platform = {"sys_platform": system, "platform_machine": machine, "python_version": python}
    return {
        each.name for each in map(Requirement, lines) if not each.marker or each.marker.evaluate(platform)
    }


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Runs a script in that environment."""
    folder, program, start = tmp_path_factory.mktemp("elsewhere"), os.environ.get("LIGHT_PYTHON"), ""
    if not program:
        installed = {pin.partition("==")[0] for pin in closure(requirements("darwin", "arm64", "3.13"))}
        absent = [
            module
            for module, packages in importlib.metadata.packages_distributions().items()
            if installed.isdisjoint(map(canonicalize_name, packages)) and module != "task_builder"
        ]
        program = sys.executable
        start = (
            f"import platform, sys; sys.path.insert(0, {str(ROOT)!r}); platform.system = lambda: 'Darwin'\n"
            f"sys.modules.update(dict.fromkeys(set({absent}) - sys.stdlib_module_names))\n"
        )

    def run(script, *arguments):
        command = [program, "-I", "-c", start + script, *arguments]
        return subprocess.run(command, cwd=folder, capture_output=True, encoding="utf-8", timeout=120)

    return run


@pytest.fixture(scope="module")
def build_task(python):
    return lambda *arguments: python("from task_builder.cli import main; main()", *arguments)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return builds.build(tmp_path_factory.mktemp("bundle"), builds.make_spec(), targets=["litert"])


@pytest.mark.parametrize(
    ("platform", "expected"),
    [
        (("linux", "x86_64", "3.11"), {"tensorflow", "ai-edge-litert"}),
        (("linux", "x86_64", "3.13"), {"ai-edge-litert"}),
        (("linux", "aarch64", "3.11"), {"ai-edge-litert"}),
        (("darwin", "arm64", "3.11"), {"ai-edge-litert"}),
        (("darwin", "x86_64", "3.11"), set()),
        (("linux", "x86_64", "3.15"), set()),
    ],
)
def test_pip_is_asked_only_for_what_has_wheels(platform, expected):
    assert requirements(*platform) & {"tensorflow", "ai-edge-litert"} == expected


@pytest.fixture
def here_and_there(build_task, capfd, monkeypatch):
    """What a command prints beside the compiler, and without it."""
    monkeypatch.setenv("COLUMNS", "100")

    def run(*arguments):
        assert task_builder.cli.run(arguments) == 0
        here, there = capfd.readouterr(), build_task(*arguments)
        assert (there.returncode, there.stderr) == (0, here.err)
        return here.out, there.stdout

    return run


@pytest.mark.parametrize("format_", ["text", "json"])
def test_inspect_says_the_same(here_and_there, bundle, format_):
    here, there = here_and_there("inspect", str(bundle.path), f"--format={format_}")
    assert here == there != ""


@pytest.mark.parametrize("mechanism", builds.MECHANISMS)
def test_check_finds_the_same_noise(here_and_there, tmp_path, mechanism):
    """Another SciPy finds other BLT coefficients, which are as good."""
    spec = builds.make_spec(mechanism, more="policies { model_release_policy { dp_target_epsilon: 4 } }")
    spec.differential_privacy.ClearField("noise_multiplier")
    spec.federated_learning.learning_process.runtime_config.report_goal = 1000
    (tmp_path / "spec").write_text(str(spec))
    printed = here_and_there("check", f"--config={tmp_path / 'spec'}", "--format=json")
    here, there = (json.loads(text)["privacy"] for text in printed)
    for name in ("verdict", "epsilon", "noise_multiplier"):
        assert there[name] == pytest.approx(here[name], rel=1e-5)


def test_plan_makes_the_same_choice(here_and_there, tmp_path):
    flags = [f"--config={ROOT / 'plans/digits/spec.textproto'}", f"--report={tmp_path / 'plan.html'}"]
    here, there = (json.loads(text)["choices"][0] for text in here_and_there("plan", *flags, "--format=json"))
    assert there["changes"] == here["changes"]
    assert there["noise"] == pytest.approx(here["noise"], rel=1e-3)


def test_the_device_client_runs_a_round(python, bundle):
    script = """
import json, sys, numpy, task_builder
broadcast = numpy.fromfile(sys.argv[1] + "/first_broadcast.bin", "<f4")
print(task_builder.DeviceClient(sys.argv[1]).run(broadcast, json.loads(sys.argv[2])).tolist())
"""
    case = Case(bundle)
    examples = case.examples(7)
    done = python(script, case.folder, json.dumps({name: rows.tolist() for name, rows in examples.items()}))
    assert done.returncode == 0, done.stderr
    np.testing.assert_allclose(json.loads(done.stdout), case.expected(examples), rtol=1e-5, atol=1e-5)


def test_devices_join_a_task(python, tmp_path):
    script = """
import concurrent.futures, json, sys, task_builder
limits = task_builder.DeviceLimits(allow_no_guarantee=True)
with concurrent.futures.ThreadPoolExecutor(3) as pool:
    devices = json.loads(sys.argv[2])
    list(pool.map(lambda given: task_builder.join_task(sys.argv[1], "test", limits=limits, **given), devices))
"""
    clients = builds.make_clients()
    devices = [
        {"examples": {"x": x.tolist(), "y": y.tolist()}, "token": edge.token(str(index))}
        for index, (x, y) in enumerate(clients)
    ]
    with edge.Tree(edge.bundle(rounds=1, more="mode: TRAINING_ONLY"), tmp_path) as tree:
        done = python(script, tree.urls[0], json.dumps(devices))
    assert done.returncode == 0, done.stderr
    expected = numpy_rounds.train(numpy_rounds.Recipe(), clients)[0][0]
    np.testing.assert_allclose(tree.weights(1), expected, atol=1e-5, rtol=0)


def test_a_device_predicts(python, tmp_path):
    script = """
import sys, task_builder
predictor = task_builder.Predictor(sys.argv[1], "test", token=sys.argv[2])
predictor.refresh()
print(predictor.predict({"x": [[1, 0, 0, 0, 0]]}).class_indices)
"""
    with edge.Tree(edge.bundle(rounds=1, more="mode: TRAINING_ONLY"), tmp_path) as tree:
        edge.until(lambda: tree.gateways[0].tasks[0].announcement.model)
        done = python(script, tree.urls[0], edge.token("reader"))
    assert done.stdout == f"{np.argmax(builds.linear_model()(np.eye(1, 5)), axis=1)}\n", done.stderr


def test_without_litert_the_device_client_names_it(bundle, monkeypatch):
    monkeypatch.setitem(sys.modules, "ai_edge_litert.interpreter", None)
    with pytest.raises(task_builder.DeviceError, match="needs the package ai-edge-litert"):
        task_builder.DeviceClient(bundle.path / "litert/training")


_ARGUMENTS = {
    "build": "--config=spec",
    "init": "--saved_model=model",
    "simulate": "bundle --data=data",
    "export": "bundle --checkpoint=checkpoint --output=model",
    "upload": "bundle",
    "audit": "bundle",
    "tune": "--config=spec --data=data",
    "rehearse": "bundle --data=data",
    "status": "bundle --nvflare=kit",
    "deploy": "--output=servers",
    "watch": "--nvflare=kit",
    "stop": "bundle --nvflare=kit",
}


@pytest.mark.parametrize(
    "command", sorted(task_builder.cli.COMMANDS.keys() - {"check", "inspect", "keyholder", "plan"})
)
def test_each_other_command_says_where_it_can_run(build_task, command):
    done = build_task(command, *_ARGUMENTS.get(command, "").split())
    assert done.returncode == 1 and WHERE in done.stderr and "Dockerfile" in done.stderr, done.stderr


@pytest.mark.parametrize(
    "call",
    [
        "build(bundle + '/spec.textproto', Options(skip_dp_check=True), model=bundle)",
        "simulate(bundle, bundle)",
        "export(bundle, bundle + '/spec.textproto', 'model.npz')",
        "upload(bundle, UploadOptions(build_artifact_only=True))",
        "rehearse(bundle, bundle)",
        "status(bundle, bundle)",
        "approve(bundle, bundle)",
    ],
)
def test_so_does_each_function(python, bundle, call):
    done = python(f"import sys; from task_builder import *; bundle = sys.argv[1]; {call}", bundle.path)
    assert f"TaskBuilderError: build_task: error: the compiler {WHERE}" in done.stderr


def test_the_dockerfile_installs_the_wheels_that_would_be_fetched():
    assert " ".join(wheel.pin for wheel in toolchain.WHEELS) in (ROOT / "Dockerfile").read_text()
