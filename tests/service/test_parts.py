import gzip
import io
import os
import pathlib
import signal
import socket
import tarfile
import time
import tomllib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from packaging.requirements import Requirement

from task_builder import cli
from task_builder.support.diagnostics import InputError
from task_builder.targets.odp.service import serving, supervisor
from task_builder.targets.odp.service.app import create_app
from task_builder.targets.odp.service.jobs import Job, Settings
from task_builder.targets.odp.service.unpacking import unpack_model
from tests.service.client import is_running

LIMIT = 1 << 20


def archive(*members):
    """Each is a name and either the content or the settings of its header."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as tar:
        for name, content in members:
            info = tarfile.TarInfo(name)
            for key, value in content.items() if isinstance(content, dict) else [("size", len(content))]:
                setattr(info, key, value)
            tar.addfile(info, io.BytesIO(content) if isinstance(content, bytes) else None)
    return buffer.getvalue()


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("prefix", ["", "./", "model/", "exports/1/"])
def test_a_model_is_found_however_it_was_packed(tmp_path, pack, prefix):
    files = [
        (f"{prefix}saved_model.pb", b"graph"),
        (f"{prefix}variables/data", b"weights"),
        ("._model", b"x"),
    ]
    model = unpack_model(pack(archive((".", {"type": tarfile.DIRTYPE}), *files)), tmp_path / "in", LIMIT)
    assert (model / "saved_model.pb").read_bytes() + (
        model / "variables/data"
    ).read_bytes() == b"graphweights"


@pytest.mark.parametrize(
    ("members", "complaint"),
    [
        ([("../out", b"x")], "leads out"),
        ([("{outside}", b"x")], "leads out"),
        ([("a", {"type": tarfile.SYMTYPE, "linkname": ".."}), ("a/out", b"x")], "is a link"),
        ([("a", {"type": tarfile.LNKTYPE, "linkname": "../out"})], "is a link"),
        ([("a", {"type": tarfile.CHRTYPE})], "special"),
        ([("a", {"type": tarfile.FIFOTYPE})], "special"),
        ([("a", b"x"), ("a", b"y")], "cannot unpack"),
        ([("a", b"x"), ("a/b", b"y")], "cannot unpack"),
        ([("a/" * 1500 + "b", b"x")], "cannot unpack|damaged"),
        ([("a", {"size": 1 << 40})], "more than the limit"),
        ([("a", bytes(600_000)), ("b", bytes(600_000))], "more than the limit"),
        ([("a", {"pax_headers": {"comment": "x" * 2 * LIMIT}})], "more than the limit"),
        ([(str(number), b"") for number in range(1001)], "more than 1,000"),
    ],
)
def test_a_bad_archive_is_refused(tmp_path, members, complaint):
    data = archive(*((name.format(outside=tmp_path / "out"), content) for name, content in members))
    with pytest.raises(InputError, match=complaint):
        unpack_model(gzip.compress(data), tmp_path / "in", LIMIT)
    assert os.listdir(tmp_path) == ["in"]


@settings(derandomize=True, database=None, deadline=None)
@given(st.integers(0, 200), st.integers(1, 255), st.booleans())
def test_a_damaged_archive_is_refused_or_read_intact(tmp_path_factory, place, change, is_cut):
    data = bytearray(gzip.compress(archive(("model.keras", b"weights" * 20)), mtime=0))
    data[place % len(data)] ^= change
    try:
        model = unpack_model(
            bytes(data[:place] if is_cut else data), tmp_path_factory.mktemp("a") / "in", LIMIT
        )
    except InputError:
        return
    assert model.read_bytes() == b"weights" * 20


@pytest.mark.parametrize(
    ("limits", "ending"),
    [({"max_seconds": 0}, "more than the limit of 0 s"), ({"max_memory_mib": 1}, "1 MiB"), ({}, "signal 11")],
)
def test_a_worker_s_children_end_with_it(tmp_path, monkeypatch, limits, ending):
    def work():
        (tmp_path / "child").write_text(str(supervisor.fork(lambda: time.sleep(60))))
        (tmp_path / "started").touch()
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)
        time.sleep(60) if limits else signal.raise_signal(signal.SIGSEGV)

    def watch_once_started(*arguments, watch=supervisor._watch):
        while not (tmp_path / "started").exists():
            time.sleep(0.01)
        return watch(*arguments)

    monkeypatch.setattr(supervisor, "_watch", watch_once_started)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        os.waitpid(
            supervisor.fork(lambda: supervisor.supervise(Job(tmp_path), Settings(**limits), theirs, work)), 0
        )
        assert ending in ours.recv(4096, socket.MSG_DONTWAIT).decode()
    assert not is_running(int((tmp_path / "child").read_text()))


@pytest.mark.parametrize(
    ("flag", "complaint"),
    [
        ("--host=0.0.0.0", "no token is set"),
        ("--host=::", "no token is set"),
        ("--host=", "no token is set"),
        ("--workers=0", "from 1 to 64"),
        ("--model_prefixes=/no/such/folder", "does not exist"),
        ("--model_prefixes=s3://models", "cannot use this s3: URL"),
        ("--task_management_server=tasks", "not an address"),
    ],
)
def test_bad_settings_are_refused_before_listening(storage, monkeypatch, capfd, tmp_path, flag, complaint):
    monkeypatch.setattr(serving, "_listener", lambda settings: pytest.fail("it would have listened"))
    assert cli.run(["serve", f"--artifact_prefixes={tmp_path}", flag]) == 2
    assert complaint in capfd.readouterr().err


@pytest.mark.parametrize(
    ("host", "status"), [("localhost:5000", 415), ("[::1]:80", 415), ("page.invalid", 403)]
)
def test_without_a_token_only_loopback_names_are_answered(host, status):
    client = create_app(None, None, lambda line: None).test_client()
    assert client.post("/taskbuilder/v1:build-artifacts", headers={"Host": host}).status_code == status


def test_no_waitress_with_a_known_way_to_exhaust_it_is_accepted():
    project = tomllib.loads((pathlib.Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    (waitress,) = (each for each in map(Requirement, project["dependencies"]) if each.name == "waitress")
    assert "3.0.0" not in waitress.specifier  # CVE-2024-49768 and CVE-2024-49769.
