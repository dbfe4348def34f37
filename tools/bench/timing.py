"""Medians of wall time or CPU time, with peak memory."""

import contextlib
import dataclasses
import os
import pathlib
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

PEERS = pathlib.Path(__file__).with_name("peers")
PEERS_PYTHON = pathlib.Path(sys.prefix, "peers", "bin", "python")  # `make bench` sets it up.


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


def warmed_up(measures: Sequence[Callable[[], Figure]], repeats: int) -> list[Figure]:
    """For short calls, which set themselves up in their first run."""
    in_turns(measures, 1)
    return in_turns(measures, 3 * repeats)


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


def call(
    function: Callable[[], Any], clock: Callable[[], float] = time.perf_counter, parts: int = 1
) -> Callable[[], Figure]:
    def measure() -> Figure:
        started = clock()
        function()
        return Figure((clock() - started) / parts, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)

    return measure


def cpu_call(function: Callable[[], Any], parts: int = 1) -> Callable[[], Figure]:
    """The CPU time of all threads, for one of the function's equal parts."""
    return call(function, time.process_time, parts)


@contextlib.contextmanager
def peer(script: str, *arguments: Any) -> Iterator[Callable[[], Figure]]:
    """Starts a script of peers/. One thread is PyTorch's best setting for CPU time."""
    with subprocess.Popen(
        [PEERS_PYTHON, "-W", "ignore", PEERS / f"{script}.py", *map(str, arguments)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        text=True,
    ) as process:

        def measure() -> Figure:
            assert process.stdin and process.stdout
            print(file=process.stdin, flush=True)
            return Figure(float(process.stdout.readline()), 0)

        yield measure
