import fcntl
import hashlib
import importlib.util
import os
import pathlib
import platform
import subprocess
import sys
import threading
import tomllib
import venv
import zipfile

import pytest

from task_builder.support import toolchain
from task_builder.support.diagnostics import TaskBuilderError


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """Puts a small local wheel in TFF's place, and keeps pip off the network."""
    path = tmp_path / "stand_in-1.0-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr("stand_in/__init__.py", "")
        metadata = "Metadata-Version: 2.1\nName: stand-in\nVersion: 1.0\nRequires-Dist: not-installable\n"
        wheel.writestr("stand_in-1.0.dist-info/METADATA", metadata)
        wheel.writestr("stand_in-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("stand_in-1.0.dist-info/RECORD", "")
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    monkeypatch.setattr(toolchain, "WHEELS", (toolchain.Wheel("stand-in", "1.0", "stand_in", digest),))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "my cache"))
    monkeypatch.delenv(toolchain.NO_FETCH_VARIABLE, raising=False)
    return tmp_path / "my cache" / "task_builder"


def found_in(folder):
    return importlib.util.find_spec("stand_in").origin.startswith(str(folder))


def test_nothing_happens_when_tff_is_installed(monkeypatch):
    monkeypatch.setenv(toolchain.NO_FETCH_VARIABLE, "1")
    toolchain.ensure_tff(pytest.fail)


def test_fetches_once_past_a_killed_fetch_and_an_older_version(cache, tmp_path, monkeypatch):
    for leftover in (
        cache / f".{toolchain._cache_folder().name}.building-x/new/stand_in",
        tmp_path / "old" / "stand_in",
    ):
        leftover.mkdir(parents=True)
        (leftover / "__init__.py").write_text("stale")
    sys.path.insert(0, str(tmp_path / "old"))
    monkeypatch.setenv("PIP_USER", "1")
    messages = []
    toolchain.ensure_tff(messages.append)
    assert len(messages) == 1
    assert found_in(cache)
    assert [path.read_text() for path in cache.glob("**/__init__.py")] == [""]

    del sys.path[0]  # As in a new process.
    monkeypatch.setenv(toolchain.NO_FETCH_VARIABLE, "1")
    toolchain.ensure_tff(pytest.fail)
    assert found_in(cache)

    next(cache.glob("**/__init__.py")).unlink()
    with pytest.raises(TaskBuilderError, match="delete that folder"):
        toolchain.ensure_tff(pytest.fail)


def test_builds_that_start_together_fetch_once(cache):
    cache.mkdir(parents=True)
    messages, waiting = [], threading.Semaphore(0)

    def announce(message):
        messages.append(message.split()[0])
        waiting.release()

    builds = [threading.Thread(target=toolchain.ensure_tff, args=[announce]) for _ in range(2)]
    with open(cache / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for build in builds:
            build.start()
            assert waiting.acquire(timeout=60)
    for build in builds:
        build.join()
    assert messages == ["Waiting", "Waiting", "Fetching"]
    assert found_in(cache)


def test_a_wheel_with_another_hash_is_refused(cache, tmp_path):
    with zipfile.ZipFile(next(tmp_path.glob("*.whl")), "a") as wheel:
        wheel.writestr("stand_in/extra.py", "")
    with pytest.raises(TaskBuilderError, match="DO NOT MATCH THE HASHES"):
        toolchain.ensure_tff(print)
    assert [path.name for path in cache.iterdir()] == ["lock"]


def test_the_variable_forbids_fetching(cache, monkeypatch):
    monkeypatch.setenv("TASK_BUILDER_NO_FETCH", "1")
    with pytest.raises(TaskBuilderError, match=r"(?s)forbids.*pip install --no-deps stand-in==1.0"):
        toolchain.ensure_tff(pytest.fail)
    assert not cache.exists()


def test_a_cache_that_cannot_be_made(cache):
    cache.parent.write_text("a file")
    with pytest.raises(TaskBuilderError, match="XDG_CACHE_HOME"):
        toolchain.ensure_tff(pytest.fail)


def test_an_installer_that_brings_no_pip_is_asked_for_it():
    project = tomllib.loads((pathlib.Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    assert any(line.startswith("pip;") for line in project["dependencies"])


def test_a_missing_pip_is_not_blamed_on_the_network(cache, tmp_path):
    venv.create(tmp_path / "bare", with_pip=False)
    done = subprocess.run(
        [tmp_path / "bare/bin/python", "-c", "from task_builder.cli import main; main()", "setup"],
        env=os.environ | {"PYTHONPATH": str(pathlib.Path(__file__).parents[1])},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1 and "needs pip" in done.stderr and "network" not in done.stderr


def test_a_full_cache_is_not_blamed_on_the_network(cache, monkeypatch):
    said = "ERROR: Could not install packages due to an OSError: [Errno 28] No space left on device"
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: subprocess.CompletedProcess([], 1, "", said))
    with pytest.raises(TaskBuilderError, match=r"(?s)No space left on device.*XDG_CACHE_HOME"):
        toolchain.ensure_tff(print)


@pytest.mark.parametrize(
    ("module", "function", "value", "found"),
    [
        (platform, "system", "Darwin", "macOS on x86_64"),
        (platform, "machine", "aarch64", "Linux on aarch64"),
        (platform, "python_version_tuple", ("3", "12", "1"), "install Python 3.11"),
        (os, "confstr", "glibc 2.4", "Linux with glibc 2.4"),
        (os, "confstr", None, "no glibc"),
    ],
)
def test_unsupported_platforms(monkeypatch, module, function, value, found):
    toolchain.require_supported_platform()
    monkeypatch.setattr(module, function, lambda *_: value)
    with pytest.raises(TaskBuilderError, match=found):
        toolchain.require_supported_platform()
