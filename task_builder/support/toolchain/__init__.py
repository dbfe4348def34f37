"""Checks the platform, keeps the cache folder, and makes TensorFlow Federated importable.

Its releases pin a jaxlib that can no longer be installed, so it cannot be a declared dependency. We declare
what it really needs, and fetch its own wheel without dependencies.
"""

import contextlib
import dataclasses
import errno
import hashlib
import importlib
import importlib.util
import os
import pathlib
import subprocess
import sys
from collections.abc import Callable

from task_builder.support.diagnostics import TaskBuilderError
from task_builder.support.toolchain import platforms

NO_FETCH_VARIABLE = "TASK_BUILDER_NO_FETCH"


@dataclasses.dataclass(frozen=True)
class Wheel:
    name: str
    version: str
    module: str
    sha256: str

    @property
    def pin(self) -> str:
        return f"{self.name}=={self.version}"


WHEELS = (
    Wheel(
        "tensorflow-federated",
        "0.87.0",
        "tensorflow_federated",
        "7d6f66b4afb5fdf94fc790fd4610b9e216b2f124a2643d7852ed44e5ed218c56",
    ),
    Wheel(
        "google-vizier",
        "0.1.11",
        "vizier",
        "05e163e842679cbad066cab548af5f211b29e1b3b355121e85dc02e96fe616ee",
    ),
)


def require_supported_platform() -> None:
    if problem := platforms.why_unsupported():
        help = "task_builder's Dockerfile makes such a container; check, plan, inspect and the device client need none"
        raise TaskBuilderError.of(problem, help)


def ensure_tff(announce: Callable[[str], None]) -> None:
    """Call before importing tensorflow_federated. `announce` is told of a download, or of a wait for one."""
    if all(map(_is_importable, WHEELS)):
        return
    require_supported_platform()
    folder = _cache_folder()
    try:
        if not folder.is_dir():
            _fetch(folder, announce)
    except OSError as problem:
        raise TaskBuilderError.of(
            f"cannot keep TensorFlow Federated in {folder.parent}: {problem.strerror or problem}",
            "set XDG_CACHE_HOME to a writable folder with 1 GB free",
        ) from problem
    sys.path.insert(0, str(folder))  # First, to come before any other version in the environment.
    importlib.invalidate_caches()
    if not all(map(_is_importable, WHEELS)):
        raise TaskBuilderError.of(
            f"the copy of TensorFlow Federated in {folder} is damaged", "delete that folder and run again"
        )


def _is_importable(wheel: Wheel) -> bool:
    """Whether importing finds this very version: left to itself, pip falls back to an ancient TFF."""
    spec = importlib.util.find_spec(wheel.module)
    if spec is None or spec.origin is None:
        return False
    site = pathlib.Path(spec.origin).parent.parent
    return (site / f"{wheel.name.replace('-', '_')}-{wheel.version}.dist-info").is_dir()


def cache_root() -> pathlib.Path:
    cache = os.environ.get("XDG_CACHE_HOME", "")
    if not os.path.isabs(cache):
        cache = os.path.expanduser("~/.cache")
    return pathlib.Path(cache, "task_builder").absolute()


def fetching_is_forbidden() -> bool:
    return os.environ.get(NO_FETCH_VARIABLE, "") not in ("", "0")


def _cache_folder() -> pathlib.Path:
    digest = hashlib.sha256(_requirements().encode()).hexdigest()[:12]
    return cache_root() / f"tff-{WHEELS[0].version}-{digest}"


def _requirements() -> str:
    return "".join(f"{wheel.pin} --hash=sha256:{wheel.sha256}\n" for wheel in WHEELS)


def _by_hand() -> str:
    return f"pip install --no-deps {' '.join(wheel.pin for wheel in WHEELS)}"


def _fetch(folder: pathlib.Path, announce: Callable[[str], None]) -> None:
    """Makes `folder` appear whole or not at all."""
    # Not at the top, so that Windows gets as far as require_supported_platform.
    from task_builder.runtime.files import locked, staged

    if fetching_is_forbidden():
        raise TaskBuilderError.of(
            f"TensorFlow Federated {WHEELS[0].version} is not installed, and {NO_FETCH_VARIABLE} forbids "
            "fetching it",
            f"run `build_task setup` without that variable, or `{_by_hand()}`",
        )
    folder.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        try:
            lock = stack.enter_context(locked(folder.parent / "lock"))
        except BlockingIOError:
            announce("Waiting for another build to fetch TensorFlow Federated")
            lock = stack.enter_context(locked(folder.parent / "lock", wait=True))
        if not folder.is_dir():
            announce(
                f"Fetching TensorFlow Federated {WHEELS[0].version} into {folder} (once; 300 MB on disk)"
            )
            with staged(folder, sweep=True, durable=False) as site:
                _run_pip(site, lock)


def _run_pip(site: pathlib.Path, lock: int) -> None:
    staging = site.parent
    (staging / "requirements.txt").write_text(_requirements())
    options = ["--no-deps", "--require-hashes", "--only-binary=:all:", "--no-user", "--no-input", "--quiet"]
    paths = [f"--target={site}", f"--requirement={staging / 'requirements.txt'}"]
    result = subprocess.run(
        [sys.executable, "-P", "-m", "pip", "install", "--disable-pip-version-check", *options, *paths],
        env={**os.environ, "TMPDIR": str(staging), "PIP_REQUIRE_VIRTUALENV": "0"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        pass_fds=[lock],  # If we are killed, pip holds the lock until it has stopped writing.
    )
    if result.returncode:
        for number in (errno.ENOSPC, errno.EDQUOT):
            if os.strerror(number) in result.stderr:
                raise OSError(number, os.strerror(number))
        if "No module named pip" in result.stderr:
            message = "fetching TensorFlow Federated needs pip, which is not in this environment"
            help = f"install task_builder with its dependencies, which include pip; or `uv {_by_hand()}`"
            raise TaskBuilderError.of(message, help)
        last_words = "".join(f"\n    {line.strip()}" for line in result.stderr.strip().splitlines()[-6:])
        raise TaskBuilderError.of(
            f"pip could not fetch TensorFlow Federated:{last_words}",
            f"check the network and pip's settings, then run `build_task setup`; or `{_by_hand()}`",
        )
