import gzip
import os
import pathlib
import stat
import sys
import types

import google.auth.exceptions
import pytest
import requests
from hypothesis import given, settings
from hypothesis import strategies as st

import task_builder
from task_builder.api import fetching
from task_builder.support.diagnostics import InputError, TaskBuilderError
from task_builder.support.storage import credentials, gcs
from task_builder.support.storage.places import BucketPath, is_under, parse_place, path_inside
from task_builder.targets.odp.upload.store import Holds, Store

SPEC = pathlib.Path(__file__).parents[1] / "spec" / "text" / "clean.textproto"
PLACE = BucketPath("tasks", "a b/ü#?%.pb")


def once(fault, when):
    faults = [fault]
    return lambda method, path: faults.pop() if faults and when(method, path) else None


@pytest.mark.parametrize(
    ("url", "is_inside"),
    [
        ("gs://models/team", True),
        ("gs://models/team/a/b/", True),
        ("gs://models/team-evil/a", False),
        ("gs://models-evil/team/a", False),
        ("gs://models", False),
        ("{root}/open/new/file", True),
        ("{root}/open-evil/file", False),
        ("{root}/open/../closed", False),
        ("{root}/open/link/file", False),
    ],
)
def test_prefixes_compare_whole_resolved_components(tmp_path, url, is_inside):
    (tmp_path / "open").mkdir()
    (tmp_path / "open" / "link").symlink_to(tmp_path)
    prefixes = (parse_place("gs://models/team/"), parse_place(f"{tmp_path}/open/"))
    assert is_under(parse_place(url.format(root=tmp_path)), prefixes) == is_inside


@pytest.mark.parametrize(
    "url", ["", "gs://", "gs://a/b/../c", "gs://a?x/b", "gs:/a/b", "GS://a/b", "s3://u:secret@a/b", "a\nb"]
)
def test_bad_places_are_refused(url):
    with pytest.raises(InputError) as refusal:
        parse_place(url)
    assert "secret" not in str(refusal.value)


@settings(derandomize=True, database=None)
@given(st.lists(st.sampled_from(["..", ".", "", "a", "...", "\0"]), max_size=5).map("/".join))
def test_no_name_leaves_its_folder(name):
    try:
        path = path_inside(pathlib.Path("/no/such/folder"), name)
    except InputError:
        assert name.startswith("/") or ".." in name.split("/") or "\0" in name
    else:
        assert path.resolve().is_relative_to("/no/such/folder")


@pytest.mark.parametrize("size", [1, 1_200_000])  # The library sends a large file by another protocol.
def test_a_write_can_be_compared_and_removed(storage, tmp_path, size):
    store, data = Store(), b"payload" * size
    for place in (PLACE, tmp_path / "new" / "file"):
        assert store.compare(place, data) is Holds.NOTHING
        store.write(place, data)
        assert store.compare(place, data) is Holds.THE_SAME
        assert store.compare(place, b"other") is Holds.SOMETHING_ELSE
        store.write(place, gzip.compress(data))
        assert store.compare(place, data) is Holds.THE_SAME
        store.remove(place)
        assert store.compare(place, data) is Holds.NOTHING


def test_local_files_are_private_and_folders_are_left_alone(tmp_path):
    Store().write(tmp_path / "file", b"seed")
    assert stat.S_IMODE((tmp_path / "file").stat().st_mode) == 0o600
    with pytest.raises(InputError, match="is a folder"):
        Store().compare(tmp_path, b"")
    with pytest.raises(InputError, match="cannot write"):
        Store().write(tmp_path / "file" / "below", b"")


@pytest.mark.parametrize("fault", ["500", "time-out", "dropped", "lost reply", "damaged request"])
def test_a_passing_fault_in_a_write_is_retried(storage, monkeypatch, fault):
    storage.fault = once(fault, lambda method, path: method == "POST")
    send = requests.Session.send

    def impatient_once(session, request, **settings):
        """Only the request that gets no answer has a short time-out."""
        is_first = request.method == "POST" and not any(method == "POST" for method, _, _ in storage.seen)
        return send(
            session, request, **settings | ({"timeout": (60, 1)} if is_first and fault == "time-out" else {})
        )

    monkeypatch.setattr(requests.Session, "send", impatient_once)
    Store().write(BucketPath("tasks", "file"), b"payload")
    assert storage.get("gs://tasks/file") == b"payload"
    assert [method for method, _, _ in storage.seen].count("POST") == 2


@pytest.mark.parametrize("size", [gcs.CHUNK_BYTES, gcs.CHUNK_BYTES + 1, 2 * gcs.CHUNK_BYTES])
def test_a_write_s_time_out_grows_with_what_it_sends(storage, monkeypatch, size):
    send, allowed, data = requests.Session.send, [], os.urandom(size)

    def noting(session, request, **settings):
        allowed.append((len(request.body or b""), settings["timeout"]))
        return send(session, request, **settings)

    monkeypatch.setattr(requests.Session, "send", noting)
    Store().write(BucketPath("tasks", "file"), data)
    assert storage.get("gs://tasks/file") == data
    assert max(int(headers["Content-Length"] or 0) for _, _, headers in storage.seen) < gcs.CHUNK_BYTES + 1000
    sent, timeouts = max(allowed, key=lambda each: each[0])
    assert sent >= gcs.CHUNK_BYTES and min(timeouts) > sent / gcs.SLOWEST_BYTES_PER_SECOND


@pytest.mark.parametrize("size", [1, 1_200_000])
def test_creating_replaces_nothing_and_knows_its_own_lost_write(storage, size):
    def is_last_request(method, path):
        last_chunk = f"-{len(data) - 1}/" in storage.seen[-1][2].get("Content-Range", "")
        return last_chunk or "uploadType=multipart" in path

    data = b"payload" * size
    storage.fault = once("lost reply", is_last_request)
    Store().create(BucketPath("tasks", "ours"), data)
    assert storage.get("gs://tasks/ours") == data

    def overtake(method, path):
        if is_last_request(method, path):
            storage.put("theirs", b"first")

    storage.fault = overtake
    with pytest.raises(InputError, match="another upload"):
        Store().create(BucketPath("tasks", "theirs"), data)
    assert storage.get("gs://tasks/theirs") == b"first"


def test_a_policy_s_refusal_is_not_taken_for_another_upload(storage):
    storage.fault = lambda method, path: (412, {}, b"{}") if method == "POST" else None
    with pytest.raises(TaskBuilderError, match="status 412"):
        Store().create(PLACE, b"payload")
    with pytest.raises(TaskBuilderError, match="status 412"), Store().alone_at([PLACE], pytest.fail):
        pass


def test_damage_on_the_way_is_never_kept(storage):
    storage.fault = lambda method, path: "damaged request"
    with pytest.raises(TaskBuilderError, match="checksum"):
        Store().write(PLACE, b"payload")
    assert not storage.urls()
    url = storage.put("model.keras", b"payload")
    storage.fault = lambda method, path: "damaged reply"
    with pytest.raises(TaskBuilderError, match="checksum"), fetching.fetched_model(url):
        pass


def test_a_refusal_is_explained_and_not_retried(storage):
    storage.fault = lambda method, path: (403, {}, b"{}")
    with pytest.raises(TaskBuilderError, match=r"(?s)status 403.*rights"):
        Store().write(PLACE, b"payload")
    assert [method for method, _, _ in storage.seen].count("POST") == 1
    storage.reset()
    with pytest.raises(InputError, match="bucket, does not exist"):
        Store().write(BucketPath("absent", "file"), b"payload")


def test_a_spec_reads_as_it_does_from_disk(storage):
    plain = storage.put("team/spec.textproto", SPEC.read_bytes())
    packed = storage.put("packed.textproto", gzip.compress(SPEC.read_bytes()), contentEncoding="gzip")
    assert task_builder.check(plain).privacy == task_builder.check(SPEC).privacy
    assert fetching.fetch_spec(plain).folder == "gs://tasks/team"
    assert fetching.fetch_spec(packed).config == fetching.fetch_spec(plain).config


def test_a_missing_or_oversized_spec_is_refused(storage):
    large = b"#" * (2 << 20)
    with pytest.raises(InputError, match="no such object"):
        fetching.fetch_spec("gs://tasks/absent.textproto")
    with pytest.raises(InputError, match="limit of 1 MiB"):
        fetching.fetch_spec(storage.put("large.textproto", large))
    assert not any("alt=media" in path for _, path, _ in storage.seen)
    with pytest.raises(InputError, match="limit of 1 MiB"):
        fetching.fetch_spec(storage.put("bomb.textproto", gzip.compress(large), contentEncoding="gzip"))


def test_a_model_is_a_file_or_a_folder(storage):
    for name in ("m/saved_model.pb", "m/variables/data", "m2/other", "m.keras"):
        storage.put(name, name.encode())
    with fetching.fetched_model("gs://tasks/m.keras") as path:
        assert (path.name, path.read_bytes()) == ("m.keras", b"m.keras")
    with fetching.fetched_model("gs://tasks/m/") as path:
        files = {str(file.relative_to(path)): file.read_bytes() for file in path.rglob("*") if file.is_file()}
    assert files == {"saved_model.pb": b"m/saved_model.pb", "variables/data": b"m/variables/data"}
    assert not path.exists()


def test_a_folder_whose_listing_has_no_checksums_is_read_and_still_checked(storage, monkeypatch):
    """As under a customer-managed key."""
    find_below = gcs.Gcs.find_below

    def without_checksums(*arguments):
        return [setattr(blob, "crc32c", None) or blob for blob in find_below(*arguments)]

    monkeypatch.setattr(gcs.Gcs, "find_below", without_checksums)
    storage.put("m/saved_model.pb", b"payload")
    with fetching.fetched_model("gs://tasks/m/") as path:
        assert (path / "saved_model.pb").read_bytes() == b"payload"
    storage.fault = lambda method, path: "damaged reply"
    with (
        pytest.raises(TaskBuilderError, match="checksum does not match"),
        fetching.fetched_model("gs://tasks/m/"),
    ):
        pass


@pytest.mark.parametrize(
    ("sizes", "complaint"),
    [
        ({}, "no model at this URL"),
        ({"m/": 0}, "no model at this URL"),
        ({"m/../../out": 1}, "leads out"),
        ({"m//etc/out": 1}, "leads out"),
        ({"m/a": 2 << 30, "m/b": 1}, "larger than the limit"),
        ({f"m/{number}": 1 for number in range(1001)}, "more than 1,000 files"),
    ],
)
def test_a_bad_listing_is_refused_before_any_download(storage, monkeypatch, sizes, complaint):
    blobs = [types.SimpleNamespace(name=name, size=size) for name, size in sizes.items()]
    monkeypatch.setattr(gcs.Gcs, "find_below", lambda *_: blobs)  # The emulator cannot hold such names.
    with pytest.raises(InputError, match=complaint), fetching.fetched_model("gs://tasks/m"):
        pass


def test_without_the_library_there_is_one_message(monkeypatch):
    monkeypatch.setitem(sys.modules, "google.cloud.storage", None)
    with pytest.raises(TaskBuilderError, match=r"task_builder\[gcs\]"):
        fetching.fetch_spec("gs://tasks/spec.textproto")


def test_credentials_come_from_the_environment_before_google_s_default(storage, monkeypatch):
    def no_default():
        raise google.auth.exceptions.DefaultCredentialsError

    monkeypatch.setenv(credentials.STORAGE_TOKEN, "secret")
    Store().write(PLACE, b"payload")
    assert not any(headers["Authorization"] for _, _, headers in storage.seen)  # An emulator is sent none.

    monkeypatch.delenv("STORAGE_EMULATOR_HOST")
    monkeypatch.setattr(credentials, "default_storage_credentials", no_default)
    monkeypatch.setattr(gcs, "require_library", lambda: types.SimpleNamespace(Client=dict))
    assert gcs.Gcs()._client["credentials"].token == "secret"
    monkeypatch.delenv(credentials.STORAGE_TOKEN)
    with pytest.raises(TaskBuilderError, match="found no credentials"):
        _ = gcs.Gcs()._client
