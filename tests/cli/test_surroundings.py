"""A full disk, a closed output, an early Ctrl-C, a kill, and file names that would steer a terminal."""

import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from google.protobuf import text_format

import task_builder
from task_builder import cli
from task_builder.runtime import files
from tests import builds
from tests.namespace import run_isolated

pytestmark = pytest.mark.slow
MAIN = "from task_builder.cli import main; main()"
FEATURES = 5000  # The weights take 60 kB.
CHECKPOINT = "bundle/odp/training/checkpoint.ckp"
ESCAPES = "a\x1b[2J\x9b\x07\r\u202e"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root, model = tmp_path_factory.mktemp("task"), builds.linear_model(FEATURES)
    model.save(root / "model.keras")
    urls = 'artifact_building { plan_url: "up/a" client_plan_url: "up/b" checkpoint_url: "up/c" }'
    more = 'mode: TRAINING_ONLY model { path: "model.keras" } targets: ["tff", "odp"]'
    spec = builds.make_spec(privacy="noise_multiplier: 0 metrics_share: 0.1", process=urls, more=more)
    (root / "spec.textproto").write_text(text_format.MessageToString(spec))
    task_builder.build(root / "spec.textproto", model=model, output_dir=root / "bundle")
    x = np.random.default_rng(0).normal(size=(3, FEATURES)).astype(np.float32)
    np.savez(root / "data.npz", x=x, y=np.zeros((3, 1), int), client=np.arange(3))
    return root


@pytest.fixture(autouse=True)
def in_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)


def shell(arguments, **settings):
    """`arguments` may hold redirections."""
    command = f'"$0" -c "{MAIN}" {arguments}'
    return subprocess.run(
        ["sh", "-c", command, sys.executable], stderr=subprocess.PIPE, text=True, **settings
    )


# One process for all the commands, since each would take seconds to load TensorFlow.
ON_A_SMALL_DISK = """
import json, os, subprocess, sys, tempfile
from task_builder import cli

os.mkdir("small")
for number, (is_temporary, command) in enumerate(json.loads(sys.argv[1])):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32k", "none", "small"], check=True)
    tempfile.tempdir = os.path.abspath("small") if is_temporary else None
    status = cli.run(command.replace("OUT", f"roomy{number}" if is_temporary else "small").split())
    print(f"{command}: status {status}\\n=====", file=sys.stderr, flush=True)
"""


def test_a_full_disk_is_called_a_full_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    writers = [
        "--config spec.textproto --output_dir OUT/bundle",
        "simulate bundle --data data.npz --rounds 1 --run_dir OUT/run",
        *(f"export bundle --checkpoint {CHECKPOINT} --output OUT/m{kind}" for kind in ("", ".h5", ".npz")),
    ]
    others = ["init --saved_model model.keras --output OUT/spec", "upload bundle --build_artifact_only"]
    cases = [(False, each) for each in writers] + [(True, each) for each in writers + others]
    run_isolated([sys.executable, "-c", ON_A_SMALL_DISK, json.dumps(cases)], tmp_path / "log", 600)
    for (is_temporary, _), said in zip(
        cases, (tmp_path / "log").read_text().split("=====")[:-1], strict=True
    ):
        assert "error: the disk is full" in said and said.endswith("status 1\n"), said
        assert "damaged" not in said and "fault in" not in said
        assert ("(TMPDIR) has 0.0 MB free" in said) == is_temporary


@pytest.mark.parametrize("arguments", ["--help", "check --config spec.textproto", "inspect bundle"])
def test_an_output_that_is_full_or_closed_gives_no_traceback(arguments):
    full = shell(f"{arguments} >/dev/full")
    assert full.returncode == 1
    assert full.stderr.endswith("error: cannot write to standard output: No space left on device\n")

    closed = shell(f"{arguments} >&- <&-")
    assert closed.returncode == 0 and "error:" not in closed.stderr.lower()

    reader, writer = os.pipe()
    os.close(reader)
    unread = shell(arguments, stdout=writer)
    os.close(writer)
    assert unread.returncode == 1 and "error:" not in unread.stderr.lower()


@pytest.mark.parametrize("redirection", ["2>&-", "2>/dev/full"])
def test_a_result_is_given_though_its_warnings_cannot_be(redirection):
    done = shell(f"check --config spec.textproto --format=json {redirection}", stdout=subprocess.PIPE)
    assert done.returncode == 0 and json.loads(done.stdout)["diagnostics"]


@pytest.mark.parametrize(
    "module", ["argparse", "task_builder.support.toolchain", "task_builder.cli.commands.check"]
)
def test_ctrl_c_while_the_command_loads(module):
    hook = (
        f"lambda event, of: event == 'import' and of[0] == '{module}' and signal.raise_signal(signal.SIGINT)"
    )
    program = f"import signal, sys; sys.addaudithook({hook}); {MAIN}"
    done = subprocess.run([sys.executable, "-c", program, "--help"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "build_task: interrupted\n")


def test_the_next_export_clears_away_what_a_killed_one_left(tmp_path):
    for name in ("out", "tmp"):
        (tmp_path / name).mkdir()

    def export(name, prelude=""):
        flags = ["export", "bundle", "--checkpoint", CHECKPOINT, "--output", tmp_path / "out" / name]
        environment = os.environ | {"TMPDIR": str(tmp_path / "tmp")}
        return subprocess.run([sys.executable, "-c", prelude + MAIN, *flags], env=environment).returncode

    # While it converts, nothing of the model has been written yet.
    die = "tf.lite.TFLiteConverter.from_concrete_functions = lambda *_: os.kill(os.getpid(), 9)"
    assert export("first.tflite", f"import os, tensorflow as tf; {die}; ") == -signal.SIGKILL
    assert os.listdir(tmp_path / "out") and os.listdir(tmp_path / "tmp")
    assert export("second.npz") == 0
    assert (os.listdir(tmp_path / "out"), os.listdir(tmp_path / "tmp")) == (["second.npz"], [])


def test_clearing_away_spares_live_folders_and_other_people_s(tmp_path):
    for name in ("ours-notes", ".theirs.building-1"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").touch()
    with files.scratch(tmp_path, "ours-"), files.staged(tmp_path / "first") as first:
        first.touch()
        before = set(tmp_path.iterdir())
        with files.scratch(tmp_path, "ours-"), files.staged(tmp_path / "second", sweep=True) as second:
            second.touch()
        assert len(before) == 4 and set(tmp_path.iterdir()) == {*before, tmp_path / "second"}


@pytest.mark.parametrize(
    "arguments",
    [
        ["check", "--config", "NAME.textproto"],
        ["check", "--config", "NAME.textproto", "--format=json"],
        ["check", "--config", "spec.textproto", "NAME"],
        ["check", "--NAME"],
        ["inspect", "NAME"],
        ["--config", "spec.textproto", "--targets=tff", "--output_dir", "NAME.bundle"],
        ["export", "bundle", "--checkpoint", "NAME", "--output", "m.npz"],
        ["export", "bundle", "--checkpoint", CHECKPOINT, "--output", "NAME.npz"],
        ["simulate", "bundle", "--data", "NAME.textproto"],
        ["init", "--saved_model", "NAME.keras", "--output", "new", "--verbose"],
    ],
    ids=" ".join,
)
def test_no_file_name_steers_the_terminal(folder, capfd, arguments):
    (folder / f"{ESCAPES}.textproto").write_text((folder / "spec.textproto").read_text())
    cli.run([argument.replace("NAME", ESCAPES) for argument in arguments])
    out, err = capfd.readouterr()
    assert "[2J" in out + err and not set(ESCAPES[1:]) - set("[2J") & set(out + err)
    if "--format=json" in arguments:
        assert "[2J" in json.loads(out)["diagnostics"][0]["file"]
