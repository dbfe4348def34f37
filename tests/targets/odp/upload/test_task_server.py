"""No test here sends anything to the hosts that it names."""

import contextlib

import pytest

from task_builder.proto.tasks_pb2 import Task
from task_builder.support.diagnostics import InputError
from task_builder.support.storage import credentials
from task_builder.targets.odp.upload.task_server import TaskServer
from tests.targets.odp.upload.stand_in import TaskManagement


@pytest.mark.parametrize(
    "url",
    [
        "host:80",
        "ftp://host",
        "https://",
        "https://me:s3cret@host",
        "https://host?key=s3cret",
        "http://h:x",
        "http://[a",
    ],
)
def test_a_bad_address_is_refused_without_being_repeated(storage, url):
    with pytest.raises(InputError, match="not an address") as refusal:
        TaskServer(url)
    assert "s3cret" not in str(refusal.value)


def test_spellings_of_one_address_are_one_destination(storage):
    assert TaskServer("HTTPS://Tasks.invalid:443/api/").url == "https://tasks.invalid/api"
    assert TaskServer("http://[::1]:8082").url == "http://[::1]:8082"


def test_a_token_is_not_sent_in_the_clear_or_quoted(storage, monkeypatch):
    monkeypatch.setenv(credentials.UPLOAD_TOKEN, "s3cret")
    for host in ("tasks.invalid", "127.0.0.1.invalid", "localhost.invalid"):
        with pytest.raises(InputError, match="unencrypted"):
            TaskServer(f"http://{host}")
    monkeypatch.setenv(credentials.UPLOAD_TOKEN, "Bearer s3cret")
    with pytest.raises(InputError, match="token alone") as refusal:
        TaskServer("https://tasks.invalid")
    assert "s3cret" not in str(refusal.value)


def test_default_credentials_are_for_remote_https_alone(storage, monkeypatch):
    monkeypatch.setattr(credentials, "default_identity_token", lambda audience: f"for {audience}")
    assert TaskServer("https://tasks.invalid/api")._token == "for https://tasks.invalid"
    assert TaskServer("http://tasks.invalid")._token is None
    assert TaskServer("https://localhost")._token is None


def test_a_population_stays_one_part_of_the_path(storage, monkeypatch):
    monkeypatch.setenv(
        "http_proxy", storage.url
    )  # Not used for loopback, where a token travels in the clear.
    monkeypatch.setenv("no_proxy", "")
    with contextlib.closing(TaskManagement(storage)) as server:
        client, name = TaskServer(server.url), "../a/b:c?d#é"
        created = client.create(Task(population_name=name, correlation_id="ours"))
        assert client.tasks_of(name) == [created]
        assert client.tasks_of("a") == []
    assert not storage.seen
