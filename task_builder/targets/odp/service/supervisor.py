"""Runs one worker under the limits, and leaves none of its processes behind.

Memory is measured, not capped with RLIMIT_AS: TensorFlow reserves several times the address space that it uses,
and more on a machine with more cores.
"""

import contextlib
import ctypes
import importlib
import os
import pathlib
import resource
import select
import signal
import socket
import tempfile
import time
import traceback
from collections.abc import Callable
from typing import NoReturn

import psutil

from task_builder.targets.odp.service.jobs import Job, Settings

TEMPLATE = "task_builder.targets.odp.service.template"
READY = "ready"
_POLL_SECONDS = 0.1
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def report_ready(server: socket.socket) -> None:
    importlib.import_module(TEMPLATE)  # The fork server passes over an ImportError in silence.
    server.sendall(READY.encode())


def run(job: Job, settings: Settings, server: socket.socket) -> None:
    from task_builder.targets.odp.service.worker import answer  # The server itself never imports TensorFlow.

    os.setsid()  # Ctrl-C is for the server, which then stops the rest in order.
    supervise(job, settings, server, lambda: answer(job, settings))


def fork(work: Callable[[], None]) -> int:
    """Returns the id of a child that does the work and exits."""
    return os.fork() or _work_and_exit(work)


def _work_and_exit(work: Callable[[], None]) -> NoReturn:
    try:
        work()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def supervise(job: Job, settings: Settings, server: socket.socket, work: Callable[[], None]) -> None:
    """Tells the server why the worker ended. If the server hangs up, or dies, the worker is killed."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)  # The worker's own children become ours to wait for.

    def confined() -> None:
        server.close()
        _confine(job)
        work()

    worker = fork(confined)
    with contextlib.suppress(OSError):
        os.setpgid(worker, worker)  # As the worker does too, since either may run first.
    try:
        ending = _watch(worker, settings, server)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(worker, signal.SIGKILL)
        with contextlib.suppress(ChildProcessError):
            while True:
                os.waitpid(-worker, 0)
    with contextlib.suppress(OSError):
        server.sendall(ending.encode())


def _confine(job: Job) -> None:
    os.setpgid(0, 0)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core would hold the noise's seed.
    with contextlib.suppress(OSError):  # If the machine runs out of memory, the kernel should take this one.
        pathlib.Path("/proc/self/oom_score_adj").write_text("1000")
    tempfile.tempdir = os.environ["TMPDIR"] = str(job.folder)


def _watch(worker: int, settings: Settings, server: socket.socket) -> str:
    deadline = time.monotonic() + settings.max_seconds
    # WNOWAIT keeps the worker's id, and so its group's, from being reused before the group is killed.
    while not (end := os.waitid(os.P_PID, worker, os.WEXITED | os.WNOHANG | os.WNOWAIT)):
        if select.select([server], [], [], _POLL_SECONDS)[0]:
            return "the server is stopping"
        if time.monotonic() > deadline:
            return f"it took more than the limit of {settings.max_seconds:,} s"
        if _resident_bytes() > settings.max_memory_mib << 20:
            return f"it needed more than the limit of {settings.max_memory_mib:,} MiB of memory"
    if end.si_code == os.CLD_EXITED:
        return f"its worker exited with status {end.si_status}"
    return f"its worker died of signal {end.si_status} ({signal.strsignal(end.si_status)})"


def _resident_bytes() -> int:
    total = 0
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total
