"""Where TensorFlow Federated 0.87 and TensorFlow 2.14 run together.

The Makefile runs this file with whatever Python it finds. So it imports nothing from the
package, and keeps to syntax that Python 3.6 reads.
"""

import os
import platform
import sys

_OLDEST_GLIBC = (2, 31)


def why_unsupported() -> str:
    """Returns the empty string on a supported platform."""
    system, machine = platform.system(), platform.machine()
    if (system, machine) != ("Linux", "x86_64"):
        found = f"{'macOS' if system == 'Darwin' else system} on {machine}"
        return _message(found, "use a linux/amd64 container, virtual machine or WSL")
    library = _c_library()
    if not library.startswith("glibc ") or tuple(map(int, library[6:].split(".")[:2])) < _OLDEST_GLIBC:
        return _message(f"Linux with {library}", "use Debian 11, Ubuntu 20.04, RHEL 9 or later")
    if platform.python_version_tuple()[:2] != ("3", "11"):
        return _message(f"Python {platform.python_version()}", "install Python 3.11 and use that")
    return ""


def _c_library() -> str:
    try:
        return os.confstr("CS_GNU_LIBC_VERSION") or "no glibc"
    except (ValueError, OSError):
        return "no glibc"


def _message(found: str, way_out: str) -> str:
    return (
        "the compiler needs Python 3.11 on x86-64 Linux with glibc 2.31 or later, for TensorFlow Federated, "
        f"but this is {found}; {way_out}"
    )


if __name__ == "__main__":
    sys.exit(why_unsupported() or None)
