import json
import pathlib
import tarfile

import pytest

from tests.targets.nvflare.conftest import no_settings, session

__all__ = ["no_settings", "session"]


def _unpacked(commit, folder, monkeypatch):
    with tarfile.open(pathlib.Path(__file__).with_name(f"{commit}.tar.xz")) as archive:
        archive.extractall(folder, filter="tar")
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def released(tmp_path, monkeypatch):
    """The working directory, with what the first release wrote in it."""
    return _unpacked("a16a46b", tmp_path, monkeypatch)


@pytest.fixture
def second_release(tmp_path, monkeypatch):
    """The working directory, with what the second release wrote in it."""
    return _unpacked("fe71b7c", tmp_path, monkeypatch)


@pytest.fixture
def computed(second_release):
    """Values that the second release itself worked out from its files."""
    return json.loads((second_release / "computed.json").read_text())


@pytest.fixture(params=["a16a46b", "fe71b7c"])
def each_release(request, tmp_path, monkeypatch):
    return _unpacked(request.param, tmp_path, monkeypatch)
