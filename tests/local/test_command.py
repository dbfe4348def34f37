"""`build_task simulate` in a process of its own."""

import contextlib
import os
import pty
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

from task_builder.bundle.contents import read_round
from task_builder.runtime.data import write_records
from tests import builds
from tests.local import runs

pytestmark = pytest.mark.slow
# Runs the command, then prints its status, its peak memory in KiB and which large libraries it loaded.
_OBSERVED = """
import re, sys
from task_builder import cli
status = cli.run(sys.argv[1:])
peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
print(status, peak, *(name for name in ("tensorflow", "tensorflow_federated") if name in sys.modules))
"""


def observe(*flags):
    command = [sys.executable, "-c", _OBSERVED, "simulate", runs.bundle("noisy").path, *map(str, flags)]
    status, peak, *loaded = (
        subprocess.run(command, capture_output=True, text=True).stdout.splitlines()[-1].split()
    )
    return int(status), int(peak), loaded


def test_a_killed_run_resumes_to_the_same_weights_and_metrics(tmp_path):
    data = runs.write_clients(tmp_path / "data.npz", builds.make_clients([5] * 10))
    folder = tmp_path / "killed"
    flags = ("--data", data, "--seed", 7, "--run_dir", folder)
    with runs.start_command("noisy", *flags) as process:
        assert any(line.startswith("round 1/300  train/loss ") for line in process.stderr)
        while len((folder / "metrics.csv").read_text().splitlines()) < 5:  # Past the first checkpoint.
            assert process.poll() is None
        process.kill()
    (folder / "checkpoints" / ".round_0000002.ckp.partial").write_bytes(b"as a kill during a save leaves")

    command = [*runs.COMMAND, *map(str, (runs.bundle("noisy").path, *flags))]
    terminal, far_end = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "200"}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=far_end, text=True, env=environment
    ) as process:
        os.close(far_end)
        shown = b""
        with contextlib.suppress(OSError), open(terminal, "rb", buffering=0) as screen:
            while part := screen.read(4096):
                shown += part
        summary = process.stdout.read()
    assert process.returncode == 0
    for text in ("seeded, so it is not private", "Resuming the run", "━", "eval/loss"):
        assert text in shown.decode()
    assert summary.startswith("Simulated 300 rounds (seeded: not private).")
    assert summary.endswith(f"Report: {folder / 'report.html'}\n")

    whole = runs.run("noisy", data, tmp_path / "whole", seed=7)
    resumed = folder / "checkpoints" / whole.checkpoint.name
    np.testing.assert_array_equal(runs.weights(resumed), runs.weights(whole.checkpoint))
    assert (folder / "metrics.csv").read_text() == (whole.path / "metrics.csv").read_text()
    assert not list(folder.rglob(".*"))


def test_mistakes_are_refused_before_tensorflow_loads(tmp_path):
    (tmp_path / "notes.txt").touch()
    for flags in (("--data", tmp_path / "typo"), ("--data", tmp_path, "--run_dir", tmp_path)):
        assert observe(*flags)[::2] == (2, [])


def test_peak_memory_is_flat_in_the_number_of_clients(tmp_path):
    schema = read_round(runs.bundle("noisy"), "training").schema
    # Each example carries an unused feature of 4 kB, so that holding every client would take 120 MB.
    ballast = tf.train.Example()
    ballast.features.feature["ballast"].bytes_list.value.append(b"." * 4000)
    examples = [
        each + ballast.SerializeToString() for each in builds.to_examples(schema, builds.make_clients()[0])
    ]
    write_records(tmp_path / "one.tfrecord", examples)
    peaks = []
    for clients in (1_000, 10_000):
        (data := tmp_path / str(clients)).mkdir()
        for index in range(clients):
            os.link(tmp_path / "one.tfrecord", data / f"{index}.tfrecord")
        status, peak, loaded = observe("--data", data, "--rounds", clients // 100, "--run_dir", f"{data}.run")
        assert (status, loaded) == (0, ["tensorflow"])
        peaks.append(peak)
    assert peaks[1] - peaks[0] < 15_000
