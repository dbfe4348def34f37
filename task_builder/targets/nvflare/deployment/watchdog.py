"""Runs a command until it ends or standard input closes, and then kills every process that it started.

NVFlare gives each job a session of its own, so no process group holds them all. The other end of standard input
closes however its owner ends, even by SIGKILL. This file is run as a script, and imports nothing of ours.
"""

import contextlib
import ctypes
import os
import subprocess
import sys
import threading

import psutil

_PR_SET_CHILD_SUBREAPER = 36


def keep(command: list[str]) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # Orphans stay our descendants.
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL)

    def kill_when_input_closes() -> None:
        os.read(0, 1)
        _kill_descendants()

    threading.Thread(target=kill_when_input_closes, daemon=True).start()
    child.wait()
    with contextlib.suppress(ChildProcessError):  # Raised once none is left.
        while True:
            _kill_descendants()
            os.wait()


def _kill_descendants() -> None:
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


if __name__ == "__main__":
    keep(sys.argv[1:])
