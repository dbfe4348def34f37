"""Runs a program in a network namespace that has only loopback, and leaves none of its processes behind.

TFF's executor and NVFlare both listen on every interface, and TFF's outlives Python.
"""

import fcntl
import os
import pathlib
import socket
import struct
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

# With a process namespace too, all that the program started ends when it does.
_UNSHARE = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
if os.geteuid():
    _UNSHARE.append("--map-root-user")
_SET_INTERFACE_FLAGS, _UP = 0x8914, 0x1


def can_isolate() -> bool:
    try:
        return subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


def run_isolated(command: Sequence[Any], log: pathlib.Path, timeout: float, **settings: Any) -> int:
    """Returns the exit status. The output goes to a file, since a stray process would hold a pipe open."""
    inside = [*_UNSHARE, sys.executable, "-I", __file__, *command]
    with log.open("w") as output:
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        return subprocess.run(inside, timeout=timeout, **streams, **settings).returncode


if __name__ == "__main__":  # Inside the namespace, where loopback starts out down.
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    sys.exit(subprocess.run(sys.argv[1:]).returncode)
