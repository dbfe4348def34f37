"""Runs a program in a network namespace that has only loopback, and leaves none of its processes behind.

TFF's executor and NVFlare both listen on every interface, and TFF's outlives Python.
"""

import contextlib
import fcntl
import os
import pathlib
import signal
import socket
import struct
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

_UNSHARE = ["unshare", "--net"] if os.geteuid() == 0 else ["unshare", "--map-root-user", "--net"]
_SET_INTERFACE_FLAGS, _UP = 0x8914, 0x1


def can_isolate() -> bool:
    try:
        return subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


def run_isolated(command: Sequence[Any], log: pathlib.Path, timeout: float, **settings: Any) -> int:
    """Returns the exit status. The output goes to a file, since a stray process would hold a pipe open."""
    with log.open("w") as output:
        process = subprocess.Popen(
            [*_UNSHARE, sys.executable, "-I", __file__, *command],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
            **settings,
        )
    try:
        return process.wait(timeout)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


if __name__ == "__main__":  # Inside the namespace, where loopback starts out down.
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    os.execvp(sys.argv[1], sys.argv[1:])
