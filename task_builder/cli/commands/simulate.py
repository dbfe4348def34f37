"""build_task simulate"""

import argparse
import contextlib
import dataclasses
import math
import os
import time
from collections.abc import Mapping
from typing import Any

from task_builder.cli.console import Console
from task_builder.cli.flags import Parser
from task_builder.diagnostics import Diagnostic
from task_builder.runtime.graphs import STANDARD_ERROR
from task_builder.simulation.metric_names import is_curve, is_released_curve
from task_builder.simulation.options import DEVICE_RUNTIMES, SimulationOptions

_SECONDS_BETWEEN_LINES = 2.0


def add_flags(parser: Parser) -> None:
    parser.add_argument("bundle", metavar="BUNDLE")
    flag = parser.flag
    flag("data", "a table, or a folder with a table or a TFRecord file for each client", required=True)
    flag("eval_data", "held-out data to evaluate on (default: the training clients)", metavar="DATA")
    flag("rounds", "the round to stop after (default: the task's last)", type=int, metavar="N")
    flag("cohort", "let N clients stand in for the report goal; not private", type=int, metavar="N")
    flag("seed", "make the run repeatable; not private", type=int, metavar="N")
    flag(
        "client_column",
        "the column that says whose example a row is (default: the spec's, or %(default)s)",
        default=SimulationOptions.client_column,
        metavar="NAME",
    )
    flag("encoding", "that of the data's text, such as cp1251 (default: a guess)", metavar="NAME")
    flag("split", "pool the data and deal it out to N clients", type=int, metavar="N")
    flag("label_skew", "skew the split: 0.1 is a few classes a client, 100 all", type=float, metavar="ALPHA")
    flag(
        "device_runtime",
        "litert runs the device program, and tflite ODP's flatbuffer (default: %(default)s)",
        choices=DEVICE_RUNTIMES,
        default=SimulationOptions.device_runtime,
    )
    flag("run_dir", "where the run is kept, and resumed from (default: under runs/)", metavar="FOLDER")


def run(flags: argparse.Namespace, console: Console) -> None:
    from task_builder.simulation.simulate import simulate

    console.after_interruption = "run the same command again to resume"
    options = SimulationOptions(
        **{f.name: getattr(flags, f.name) for f in dataclasses.fields(SimulationOptions)}
    )
    # Each core has a client of its own, so sharing an op out between cores only costs time.
    os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
    console.progress("Loading the bundle and the data")
    told = []

    def warn(warning: Diagnostic) -> None:
        if warning not in told:
            told.append(warning)
            console.tell(str(warning))

    with contextlib.closing(_Display(console)) as display:
        simulation = simulate(
            flags.bundle,
            flags.data,
            options,
            notify=lambda sentence: console.tell(f"note: {sentence}"),
            on_round=display.show_round,
            warn=warn,
        )
    for warning in simulation.warnings:
        warn(warning)
    label = " (seeded: not private)" if options.seed is not None else ""
    lines = [f"Simulated {simulation.rounds:,} round{'s' * (simulation.rounds > 1)}{label}."]
    curves = {name: curve for name, curve in simulation.metrics.items() if is_curve(name) and curve}
    for name, curve in curves.items():
        errors = {
            number: f" ± {error:.2g}" for number, error in simulation.metrics.get(name + STANDARD_ERROR, ())
        }
        ends = (
            f"{value:.4g}{errors.get(n, '')} in round {n:,}"
            for n, value in dict.fromkeys((curve[0], curve[-1]))
        )
        lines.append(f"  {name:<{max(map(len, curves))}}  {' → '.join(ends)}")
    console.show("\n".join(lines))
    console.show(f"\nRun: {simulation.path}\nCheckpoint: {simulation.checkpoint}")
    console.show(f"Report: {simulation.path / 'report.html'}")


class _Display:
    """A progress bar over the latest metrics; or, without a terminal, a line now and then."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._latest: dict[str, float] = {}
        self._next_line = 0.0
        self._live: Any = None

    def show_round(self, number: int, last: int, metrics: Mapping[str, float]) -> None:
        if self._console.interrupted:  # A library swallowed it.
            raise KeyboardInterrupt
        self._latest |= {name: value for name, value in metrics.items() if is_released_curve(name)}
        text = "  ".join(f"{n} {'-' if math.isnan(v) else f'{v:.4g}'}" for n, v in self._latest.items())
        if self._console.err.isatty():
            self._draw(number, last, text)
        elif number == last or time.monotonic() >= self._next_line:
            self._console.tell(f"round {number}/{last}  {text}")
            self._next_line = time.monotonic() + _SECONDS_BETWEEN_LINES

    def _draw(self, number: int, last: int, text: str) -> None:
        from rich import console, live, progress
        from rich.text import Text

        if self._live is None:
            terminal = console.Console(file=self._console.err)
            columns = (progress.MofNCompleteColumn(), progress.BarColumn(), progress.TimeRemainingColumn())
            self._bar = progress.Progress("Round", *columns, console=terminal)
            self._task = self._bar.add_task("", total=last, completed=number)
            self._live = live.Live(
                console=terminal, transient=True, redirect_stdout=False, redirect_stderr=False
            )
            self._live.start()
        self._bar.update(self._task, completed=number)
        self._live.update(console.Group(self._bar, Text(text)))

    def close(self) -> None:
        if self._live:
            self._live.stop()
