"""A simulation or a rehearsal in the terminal: its progress, and its result."""

import contextlib
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from task_builder.cli.console import Console
from task_builder.local.runs.metric_names import is_curve, is_released_curve
from task_builder.local.runs.run_folder import BASELINES, Simulation
from task_builder.report.render.terminal import render_sections
from task_builder.report.sections import baselines
from task_builder.runtime.round.graphs import STANDARD_ERROR
from task_builder.support.diagnostics import Diagnostic

_SECONDS_BETWEEN_LINES = 2.0


def played(run: Callable[..., Simulation], flags: Any, options: Any, console: Console) -> Simulation:
    """Calls `simulate` or `rehearse`, and shows its progress."""
    console.after_interruption = "run the same command again to resume"
    console.progress("Loading the bundle and the data")
    with contextlib.closing(RoundDisplay(console)) as display:
        callbacks = {"notify": display.note, "on_round": display.show_round, "warn": display.warn}
        result = run(flags.bundle, flags.data, options, **callbacks)
    for warning in result.warnings:
        display.warn(warning)
    return result


def show_run(heading: str, simulation: Simulation, console: Console) -> None:
    lines = [heading]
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
    if simulation.baselines:
        console.show(f"\n{render_sections([baselines.summary(simulation.baselines)])}")
    console.show(f"\nRun: {simulation.path}\nCheckpoint: {simulation.checkpoint}")
    console.show(f"Report: {simulation.path / 'report.html'}")
    if simulation.baselines:
        console.show(f"Baselines: {simulation.path / BASELINES}")
    if simulation.statistics:
        console.show(f"Statistics: {simulation.statistics}, and {simulation.statistics.with_suffix('.html')}")


class RoundDisplay:
    """A progress bar over the latest metrics; or, without a terminal, a line now and then."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._latest: dict[str, float] = {}
        self._next_line = 0.0
        self._live: Any = None
        self._told: list[Diagnostic] = []

    def note(self, sentence: str) -> None:
        self._console.tell(f"note: {sentence}")

    def warn(self, warning: Diagnostic) -> None:
        """Each is told once."""
        if warning not in self._told:
            self._told.append(warning)
            self._console.tell(str(warning))

    def show_round(self, number: int, last: int, metrics: Mapping[str, float]) -> None:
        if self._console.interrupted:  # A library swallowed it.
            raise KeyboardInterrupt
        self._latest |= {name: value for name, value in metrics.items() if is_released_curve(name)}
        text = "  ".join(f"{n} {'-' if math.isnan(v) else f'{v:.4g}'}" for n, v in self._latest.items())
        if self._console.err.isatty():
            self._draw(number, last, text)
        elif number == last or time.monotonic() >= self._next_line:
            self._console.tell(f"round {number}/{last}  {text}".rstrip())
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


def for_json(curves: Mapping[str, Sequence[tuple[int, float]]]) -> dict[str, list[tuple[int, float | None]]]:
    """JSON has no NaN."""
    return {
        name: [(number, value if math.isfinite(value) else None) for number, value in curve]
        for name, curve in curves.items()
    }
