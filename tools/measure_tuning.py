"""Prints the tuning table of plans/README.md: from settings that are far off, and from those of `init`."""

import argparse
import json
import os
import pathlib
import runpy
import subprocess
import sys
import tempfile
import time

import task_builder
from task_builder.runtime.round.kernels import set_tensorflow_defaults
from task_builder.spec.text.editing import edited
from task_builder.spec.text.reading import read_spec
from tools.measure_accuracy import PLANS, print_header, print_row, spread

OFF = 30
DIRECTIONS = ((1, 1, 1), (-1, -1, -1), (-1, 1, 1), (1, -1, -1))  # Up or down, for each of SETTINGS.
SETTINGS = {
    "federated_learning.learning_process.client_learning_rate": 0.2,
    "federated_learning.learning_process.server_learning_rate": 1.0,
    "differential_privacy.clip_norm": 0.5,
}
SEEDS = (1, 2, 3)  # The search's own is 0.
ACCURACY = "eval/sparse_categorical_accuracy_exact"


def command(folder: pathlib.Path, *arguments: object) -> str:
    line = [str(pathlib.Path(sys.executable).with_name("build_task")), *map(str, arguments)]
    return subprocess.run(line, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout


def tune(spec: pathlib.Path, data: str, *flags: str) -> tuple[pathlib.Path, list[str]]:
    """The best spec, and the cells for the settings before and after and for the time."""
    before, began = os.times(), time.monotonic()
    found = json.loads(
        command(spec.parent, "tune", "--config", spec, "--data", data, "--format=json", *flags)
    )
    seconds, after = time.monotonic() - began, os.times()
    cpu = after.children_user + after.children_system - before.children_user - before.children_system
    start = next(trial for trial in found["trials"] if trial["is_start"])
    cells = [
        ", ".join(f"{value:g}" for value in each["settings"].values()) for each in (start, found["best"])
    ]
    return spec.parent / found["spec"], [*cells, f"{cpu:.0f} s", f"{seconds:.0f} s"]


def simulated(
    spec: pathlib.Path, data: pathlib.Path, held_out: pathlib.Path, cohort: int, seeds: tuple[int, ...]
) -> str:
    """The whole task's accuracy, on examples that the search never saw."""
    scratch = pathlib.Path(tempfile.mkdtemp(dir=spec.parent))
    config = read_spec(spec).config
    rounds = config.policies.model_release_policy.num_max_training_rounds
    config.federated_learning.evaluation.checkpoint_selector = f"every_{rounds}_round"
    options = task_builder.Options(targets=["tff"])
    bundle = task_builder.build(
        config, options, model=spec.parent / config.model.path, output_dir=scratch / "out"
    )
    found = []
    for seed in seeds:
        run = task_builder.SimulationOptions(
            seed=seed, cohort=cohort, eval_data=held_out, run_dir=scratch / str(seed)
        )
        found.append(100 * task_builder.simulate(bundle, data, run).metrics[ACCURACY][-1][1])
    return spread(found)


def digits(folder: pathlib.Path) -> None:
    runpy.run_path(str(PLANS / "digits/make_inputs.py"))["make_inputs"](folder)
    (plan := folder / "spec.textproto").write_bytes((PLANS / "digits/spec.textproto").read_bytes())
    data = (folder / "data", folder / "data/held_out.npz")
    print_row("The plan", "", "", "", simulated(plan, *data, 10, SEEDS), "")
    for directions in DIRECTIONS:
        pairs = zip(SETTINGS.items(), directions, strict=True)
        changes = {path: float(f"{value * OFF**direction:.3g}") for (path, value), direction in pairs}
        spec = folder / "off.textproto"
        spec.write_bytes(edited(read_spec(plan), changes, spec, "Far off."))
        best, cells = tune(spec, "data")
        print_row(*cells, simulated(spec, *data, 10, SEEDS[:1]), simulated(best, *data, 10, SEEDS))


def keyboard(folder: pathlib.Path, text: str) -> None:
    runpy.run_path(str(PLANS / "keyboard/make_inputs.py"))["make_inputs"](folder, text)
    command(folder, "init", "--saved_model=model.keras")
    spec = folder / "spec.textproto"
    best, cells = tune(spec, "data/training.npz", "--rounds=40", "--cohort=5", "--trials=15")
    data = (folder / "data/training.npz", folder / "data/held_out.npz")
    print_row(*cells, *(simulated(each, *data, 5, SEEDS[:1]) for each in (spec, best)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("play", nargs="?", type=pathlib.Path, help="measure plans/keyboard, on this text")
    play = parser.parse_args().play
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    set_tensorflow_defaults()
    print_header("Start", "Chosen", "CPU time", "Wall time", "Accuracy before", "Accuracy after")
    with tempfile.TemporaryDirectory() as scratch:
        if play:
            keyboard(pathlib.Path(scratch), play.read_text(encoding="utf-8-sig"))
        else:
            digits(pathlib.Path(scratch))


if __name__ == "__main__":
    main()
