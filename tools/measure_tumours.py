"""Prints the table of plans/README.md that sets record-level privacy beside site-level privacy."""

import argparse
import os
import pathlib
import runpy
import statistics
import sys
import tempfile
from collections.abc import Sequence

import numpy as np
from google.protobuf import text_format

import task_builder
from task_builder.spec.text.reading import read_spec
from task_builder.targets.nvflare.job import settings
from tools.isolation import run_isolated
from tools.measure_accuracy import PLANS, print_header, print_row, spread

SITES, RUNS, SEEDS = 6, 5, 20
_RATE = "federated_learning {{ learning_process {{ client_learning_rate: {} }} }}"
_ROUNDS = "policies {{ model_release_policy {{ num_max_training_rounds: {} }} }}"
_SAME_BUDGET = "mode: TRAINING_ONLY policies { model_release_policy { dp_target_epsilon: 1 dp_delta: 1e-5 } }"


class Hospitals:
    def __init__(self, folder: pathlib.Path) -> None:
        self._folder = folder
        runpy.run_path(str(PLANS / "tumours/make_inputs.py"))["write_inputs"](folder)
        (folder / "clients").mkdir()
        for site in (folder / "data").iterdir():
            (folder / "clients" / f"{site.name}.csv").write_bytes((site / "training.csv").read_bytes())

    def _scratch(self) -> pathlib.Path:
        return pathlib.Path(tempfile.mkdtemp(dir=self._folder))

    def build(self, name: str, changes: str = "") -> task_builder.Bundle:
        spec = text_format.Merge(changes, read_spec(PLANS / "tumours" / f"{name}.textproto").config)
        options = task_builder.Options(targets=["nvflare"], skip_dp_check="noise_multiplier" in changes)
        return task_builder.build(
            spec, options, model=self._folder / "model.keras", output_dir=self._scratch()
        )

    def accuracy(self, bundle: task_builder.Bundle, checkpoint: pathlib.Path, phase: str) -> float:
        """In percent, over all the sites' files of that phase."""
        task_builder.export(bundle, checkpoint, output := self._scratch() / "weights.npz")
        tables = [
            np.loadtxt(path, delimiter=",", skiprows=1) for path in self._folder.glob(f"data/*/{phase}.csv")
        ]
        rows = np.concatenate(tables)
        with np.load(output) as weights:
            logits = rows[:, :-1] @ weights["trainable/0"] + weights["trainable/1"]
        return 100 * float(np.mean((logits > 0) == rows[:, -1:]))

    def simulated(self, bundle: task_builder.Bundle, seeds: Sequence[int], phase: str) -> list[float]:
        options = (task_builder.SimulationOptions(seed=seed, run_dir=self._scratch()) for seed in seeds)
        runs = (task_builder.simulate(bundle, self._folder / "clients", each) for each in options)
        return [self.accuracy(bundle, run.checkpoint, phase) for run in runs]

    def on_nvflare(self, bundle: task_builder.Bundle) -> float:
        folder = self._scratch()
        environment = {
            name: value for name, value in os.environ.items() if not name.startswith("TASK_BUILDER_S")
        }
        environment[settings.SITE_DATA] = str(self._folder / "data/{site}/{phase}.csv")
        command = [
            sys.executable,
            "-m",
            "nvflare.cli",
            "simulator",
            bundle.path / "nvflare",
            "-w",
            folder / "run",
        ]
        if run_isolated(
            [*command, "-n", str(SITES), "-t", str(SITES)], folder / "log", 600, cwd=folder, env=environment
        ):
            sys.exit((folder / "log").read_text()[-3000:])
        (checkpoint,) = folder.glob(f"run/server/tasks/*/*/round_{bundle.report.task.rounds:06d}.ckp")
        return self.accuracy(bundle, checkpoint, "evaluation")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("simulator", "nvflare"))
    only = parser.parse_args().only
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    with tempfile.TemporaryDirectory() as scratch:
        hospitals = Hospitals(pathlib.Path(scratch))
        print_header("Unit", "Run on", "Training accuracy in tuning", "Held-out accuracy")
        if only != "simulator":
            bundle = hospitals.build("spec")
            print_row("Record", "NVFlare", "", spread([hospitals.on_nvflare(bundle) for _ in range(RUNS)]))
        choices: dict[str, dict[object, tuple[str, str]]] = {
            "Record": {rate: ("spec", _RATE.format(rate)) for rate in (0.1, 0.3, 1, 3)},
            "Site": {
                rounds: ("site_level", _SAME_BUDGET + _ROUNDS.format(rounds)) for rounds in (1, 2, 3, 5)
            },
            "No noise": {"": ("spec", "differential_privacy { noise_multiplier: 1e-9 }")},
        }
        for unit, specs in choices.items() if only != "nvflare" else ():
            bundles = {choice: hospitals.build(*spec) for choice, spec in specs.items()}
            tuning = {
                c: statistics.mean(hospitals.simulated(b, range(RUNS), "training"))
                for c, b in bundles.items()
            }
            best = max(tuning, key=tuning.__getitem__)
            tried = ", ".join(f"{choice}: {found:.1f}".lstrip(": ") for choice, found in tuning.items())
            held_out = hospitals.simulated(bundles[best], range(RUNS, RUNS + SEEDS), "evaluation")
            print_row(unit, "Simulator", tried, spread(held_out))


if __name__ == "__main__":
    main()
