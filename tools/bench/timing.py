"""Medians of wall time, with peak memory."""

import dataclasses
import os
import resource
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any


@dataclasses.dataclass(frozen=True)
class Figure:
    seconds: float
    peak_mib: float


@dataclasses.dataclass(frozen=True)
class Row:
    name: str
    ours: str
    baseline: str
    result: str
    goal: str
    met: bool
    peak_mib: float


def duration(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


def at_most(name: str, ours: Figure, baseline: Figure, limit: float) -> Row:
    ratio = ours.seconds / baseline.seconds
    times = (duration(ours.seconds), duration(baseline.seconds))
    return Row(
        name, *times, f"{ratio:#.2g}".rstrip(".") + "×", f"≤ {limit:g}×", ratio <= limit, ours.peak_mib
    )


def faster(name: str, ours: Figure, baseline: Figure, least: float) -> Row:
    ratio = baseline.seconds / ours.seconds
    times = (duration(ours.seconds), duration(baseline.seconds))
    return Row(name, *times, f"{ratio:,.1f}× faster", f"≥ {least:g}× faster", ratio >= least, ours.peak_mib)


def and_also(row: Row, result: str, goal: str, met: bool) -> Row:
    return dataclasses.replace(
        row, result=f"{row.result}, {result}", goal=f"{row.goal}, {goal}", met=row.met and met
    )


def median(figures: Sequence[Figure]) -> Figure:
    return Figure(statistics.median(f.seconds for f in figures), max(f.peak_mib for f in figures))


def in_turns(measures: Sequence[Callable[[], Figure]], repeats: int) -> list[Figure]:
    """The median of each. Taking turns lets other work on the machine slow them all alike."""
    turns = [[measure() for measure in measures] for _ in range(repeats)]
    return [median(figures) for figures in zip(*turns, strict=True)]


def command(*arguments: Any, status: int = 0) -> Callable[[], Figure]:
    def measure() -> Figure:
        with tempfile.TemporaryFile("w+") as log:
            started = time.perf_counter()
            process = subprocess.Popen(arguments, stdout=log, stderr=log)
            _, ending, usage = os.wait4(process.pid, 0)
            seconds = time.perf_counter() - started
            process.returncode = os.waitstatus_to_exitcode(ending)
            if process.returncode != status:
                log.seek(0)
                raise RuntimeError(f"{arguments} ended with {process.returncode}:\n{log.read()[-3000:]}")
        return Figure(seconds, usage.ru_maxrss / 1024)

    return measure


def call(function: Callable[[], Any]) -> Callable[[], Figure]:
    def measure() -> Figure:
        started = time.perf_counter()
        function()
        return Figure(
            time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        )

    return measure
