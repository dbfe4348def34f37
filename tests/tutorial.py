"""Follows one of the two tutorials in the working directory. test_manual.py runs this in its own network."""

import contextlib
import os
import pathlib
import re
import shlex
import shutil
import subprocess
import sys
import time

import numpy as np

import task_builder
from tests.local.rehearse.scenes import with_a_tab

ROOT = pathlib.Path(__file__).parents[1]
APP, HOSPITALS = ROOT / "docs/tutorial.md", ROOT / "docs/hospitals.md"
ACCURACY = "eval/sparse_categorical_accuracy"


def blocks(page):
    return re.findall(r"(?s)```(\w+)\n(.*?)```", page.read_text())


def commands(code):
    return [shlex.split(line, comments=True) for line in code.splitlines()]


def run(program, *arguments):
    path = pathlib.Path(sys.executable).with_name(program)
    said = subprocess.run([path, *arguments], stdout=subprocess.PIPE, text=True, check=True).stdout
    print(said, flush=True)
    return said


@contextlib.contextmanager
def in_background(words, sign, text=""):
    """Returns once the file `sign` has the text."""
    program = shutil.which(words[0], path=f"{pathlib.Path(sys.executable).parent}:{os.environ['PATH']}")
    with subprocess.Popen([program, *words[1:]]) as process:
        try:
            deadline = time.monotonic() + 300
            while not (sign.exists() and text in sign.read_text()):
                assert process.poll() is None and time.monotonic() < deadline
                time.sleep(0.2)
            yield
        finally:
            process.terminate()


def app():
    said, folder = {}, pathlib.Path.cwd()
    with contextlib.ExitStack() as stack:
        for kind, code in blocks(APP):
            for words in commands(code) if kind == "sh" else [["python", "-c", code]]:
                if words[-1] == "--run":
                    stack.enter_context(
                        in_background(words, folder / "servers/root/state/watch.log", "watching")
                    )
                    continue
                said[words[1]] = with_a_tab(words[2:]) if words[1] == "rehearse" else run(*words)

    assert re.match(r"The least noise: BLT, at a separation of 154", said["plan"])
    assert float(re.search(rf"{ACCURACY}_exact .* → ([\d.]+)", said["simulate"])[1]) > 0.9
    assert "trained, sent" in said["rehearse"]["page"]
    # The server's own figure is noised, so the model is scored here.
    run(
        "build_task",
        "export",
        "out/my_task",
        "--checkpoint",
        said["rehearse"]["checkpoint"],
        "--output",
        "model.npz",
    )
    rows, weights = np.loadtxt("examples.csv", delimiter=",", skiprows=1), np.load("model.npz")
    accuracy = np.mean(
        (rows[:, :-1] @ weights["trainable/0"] + weights["trainable/1"]).argmax(1) == rows[:, -1]
    )
    print(f"The rehearsed model scores {accuracy:.1%}")
    assert accuracy > 0.7 and said["rehearse"]["metrics"][ACCURACY]
    assert re.search(r"waiting|running", said["status"])


def in_a_shell(code):
    path = f"{pathlib.Path(sys.executable).parent}:{os.environ['PATH']}"
    done = subprocess.run(
        ["sh", "-ec", code], stdout=subprocess.PIPE, text=True, env=os.environ | {"PATH": path}
    )
    print(done.stdout, flush=True)
    done.check_returncode()
    return done.stdout


def hospitals():
    tables, init, simulate, approve, start, upload, fetch = (code for _, code in blocks(HOSPITALS))
    run("python", "-c", tables)
    in_a_shell(init)
    said = in_a_shell(simulate)
    assert "Each patient at North and South" in said
    assert 0.74 < float(re.search(r"All sites +([\d.]+)", said)[1]) < 0.82
    assert in_a_shell(approve).count("Approved ") == 2
    with in_background(*commands(start), pathlib.Path("study/root/state/watch.log"), "watching"):
        in_a_shell(upload)
        deadline = time.monotonic() + 300
        while task_builder.status("out/readmissions", "study/admin").state != "completed":
            assert time.monotonic() < deadline
            time.sleep(3)
        assert re.search(r"Rounds done +10 of 10", in_a_shell(fetch))
    predict = """
import tensorflow as tf
from trained_keras_columns import prepare
print(*tf.keras.models.load_model("trained.keras")(prepare({"age": [25, 85], "smoker": ["no", "yes"]})).numpy()[:, 0])
"""
    young, old = map(float, run("python", "-c", predict).split())
    assert young < 0.1 and old > 0.25  # The true risks are 0.01 and 0.43.


ROUTES = {"app": app, "hospitals": hospitals}

if __name__ == "__main__":
    ROUTES[sys.argv[1]]()
