"""Prints the hospitals' table of plans/README.md: what `init` and `tune` reach, beside pooled training."""

import argparse
import csv
import os
import pathlib
import runpy
import subprocess
import sys
import tempfile
from collections.abc import Sequence

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import task_builder
from task_builder.runtime.raw_columns import NUMBER, prepared
from task_builder.spec.resolve.data import data_settings
from task_builder.spec.text.reading import read_spec
from tools.measure_accuracy import PLANS, print_header, print_row

RUNS = 3  # Of each spec, with different noise.
_FRESH = 1000  # Added to a table's seed, for people that neither training nor tuning has seen.


class Study:
    def __init__(self, folder: pathlib.Path, seed: int) -> None:
        self._folder, self.table, self.spec = folder, folder / "visits.csv", folder / "spec.textproto"
        write_table = runpy.run_path(str(PLANS / "hospitals/make_inputs.py"))["write_table"]
        write_table(self.table, seed)
        write_table(folder / "fresh.csv", seed + _FRESH)
        _run("init", "--sites=5", f"--data={self.table}", "--public_data", f"--output={self.spec}")

    def _scratch(self) -> pathlib.Path:
        return pathlib.Path(tempfile.mkdtemp(dir=self._folder))

    def tuned(self, trials: int, metric: str = "auto") -> pathlib.Path:
        output = self._folder / "tuned.textproto"
        flags = (
            f"--trials={trials}",
            f"--metric={metric}",
            f"--output={output}",
            f"--run_dir={self._scratch()}",
        )
        _run("tune", f"--config={self.spec}", f"--data={self.table}", *flags)
        return output

    def scores(self, spec: pathlib.Path, seeds: Sequence[int]) -> tuple[float, float]:
        """The mean AUC on the fresh people, and their mean risk."""
        bundle, found = task_builder.build(spec, output_dir=self._scratch()), []
        for seed in seeds:
            options = task_builder.SimulationOptions(seed=seed, run_dir=self._scratch())
            run, output = task_builder.simulate(bundle, self.table, options), self._scratch() / "trained.npz"
            task_builder.export(bundle, run.checkpoint, output)
            x, y = self._examples(self._folder / "fresh.csv")
            with np.load(output) as weights:
                logits = np.ravel(x @ weights["trainable/0"] + weights["trainable/1"])
            found.append((roc_auc_score(y, logits), np.mean(1 / (1 + np.exp(-logits)))))
        area, risk = np.mean(found, axis=0)
        return float(area), float(risk)

    def pooled(self) -> tuple[float, float]:
        """The same for scikit-learn, with every site's rows and no noise."""
        x, y = self._examples(self._folder / "fresh.csv")
        risks = LogisticRegression(max_iter=1000).fit(*self._examples(self.table)).predict_proba(x)[:, 1]
        return float(roc_auc_score(y, risks)), float(risks.mean())

    def _examples(self, path: pathlib.Path) -> tuple[np.ndarray, np.ndarray]:
        columns = data_settings(read_spec(self.spec).config).columns
        with path.open(newline="") as file:
            rows = list(csv.DictReader(file))
        raw = {
            each.name: [
                float(row[each.name] or "nan") if each.kind == NUMBER else row[each.name] for row in rows
            ]
            for each in columns
        }
        return prepared(columns, raw), np.array([int(row["readmitted"]) for row in rows])


def _run(*arguments: str) -> None:
    command = pathlib.Path(sys.executable).with_name("build_task")
    subprocess.run([command, *arguments], stdout=subprocess.DEVNULL, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", type=int, default=3)
    parser.add_argument("--trials", type=int, default=task_builder.TuneOptions.trials)
    parser.add_argument("--metric", default="auto")
    flags = parser.parse_args()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    print_header("Table", "Pooled", "After `init`", "After `tune`")
    found = []
    for seed in range(flags.tables):
        with tempfile.TemporaryDirectory() as scratch:
            study = Study(pathlib.Path(scratch), seed)
            specs = (study.spec, study.tuned(flags.trials, flags.metric))
            found.append([study.pooled(), *(study.scores(spec, range(1, RUNS + 1)) for spec in specs)])
        print_row(str(seed), *(f"{area:.3f}, {risk:.1%}" for area, risk in found[-1]))
    print_row("Mean", *(f"{area:.3f}, {risk:.1%}" for area, risk in np.mean(found, axis=0)))


if __name__ == "__main__":
    main()
