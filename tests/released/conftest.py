import pathlib
import tarfile

import pytest

ARCHIVE = pathlib.Path(__file__).with_name("a16a46b.tar.xz")


@pytest.fixture
def released(tmp_path, monkeypatch):
    """The working directory, with what the first release wrote in it."""
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="tar")
    monkeypatch.chdir(tmp_path)
    return tmp_path
