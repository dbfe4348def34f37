"""Follows docs/tutorial.md in the working directory. test_manual.py runs this in its own network."""

import contextlib
import pathlib
import re
import shlex
import subprocess
import sys

import numpy as np

from task_builder.local.rehearse.cluster import local_cluster
from task_builder.targets.nvflare.job import settings
from tests.local.rehearse.scenes import with_a_tab

ROOT = pathlib.Path(__file__).parents[1]
PAGE = ROOT / "docs/tutorial.md"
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


def main():
    said, folder = {}, pathlib.Path.cwd()
    with contextlib.ExitStack() as stack:
        for kind, code in blocks(PAGE):
            for words in commands(code) if kind == "sh" else [["python", "-c", code]]:
                if words[1] == "upload":
                    server = {settings.SERVER_DIR: str(folder / "ledgers")}
                    leaves = {"leaf-1": {settings.EDGE_KEY: settings.NO_KEY}}
                    cluster = stack.enter_context(local_cluster(folder / "cluster", server, leaves))
                    (folder / "admin_kit").symlink_to(cluster.admin_kit)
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


if __name__ == "__main__":
    main()
