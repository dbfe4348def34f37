"""Prints the words table of plans/README.md: python -m tools.measure_vocabulary PLAY.txt"""

import argparse
import collections
import csv
import pathlib
import re
import runpy
import shutil
import tempfile

import task_builder
from task_builder.runtime.round.kernels import set_tensorflow_defaults
from task_builder.spec.statistics import read_statistics
from tools.measure_accuracy import PLANS

PLAN = PLANS / "keyboard"


def main(play: pathlib.Path, folder: pathlib.Path) -> None:
    runpy.run_path(str(PLAN / "make_inputs.py"))["make_inputs"](folder, play.read_text(encoding="utf-8-sig"))
    data, uses, holders = folder / "data/phones.csv", collections.Counter[str](), collections.defaultdict(set)
    with data.open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            uses.update(words := re.findall("[a-z]+", row["text"].lower()))
            for word in words:
                holders[word].add(row["client"])

    def simulated(name: str, cohort: int | None = None) -> task_builder.Simulation:
        bundle = task_builder.build(shutil.copy(PLAN / f"{name}.textproto", folder), output_dir=folder / name)
        options = task_builder.SimulationOptions(run_dir=folder / "runs" / name, cohort=cohort)
        return task_builder.simulate(bundle, data, options)

    statistics = simulated("vocabulary").statistics
    assert statistics
    found = {word.name for word in read_statistics(statistics).columns[0].words or ()}
    print(f"Words found: {len(found)}")
    print(f"Held by no phone: {sum(not holders[word] for word in found)}")
    print(f"Held by one phone: {sum(len(holders[word]) == 1 for word in found)}")
    for count in (200, 500):
        print(
            f"Of the {count} most used: {sum(word in found for word, _ in uses.most_common(count)) / count:.1%}"
        )
    metrics = simulated("words", cohort=50).metrics
    print(f"Perplexity: {metrics['eval/perplexity_exact'][-1][1]:.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("play", type=pathlib.Path, help="a UTF-8 text file")
    set_tensorflow_defaults()
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args().play, pathlib.Path(scratch))
