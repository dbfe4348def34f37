import concurrent.futures
import threading
import time
import types

import pytest

from task_builder.support.diagnostics import InputError, TaskBuilderError
from task_builder.targets.odp.upload import lease
from tests.runtime.edge.tree import until
from tests.targets.odp.upload.racing import contents, race, send

pytestmark = pytest.mark.slow
LOCK = "run/.task_builder.lock"


@pytest.fixture(params=["bucket", "folder"])
def root(request, storage, tmp_path):
    return "gs://tasks/run" if request.param == "bucket" else tmp_path / "run"


@pytest.fixture
def clock(monkeypatch, storage):
    """A waiter's. While `is_held`, it moves only after a write, so a holder that is slow to renew loses nothing."""
    clock = types.SimpleNamespace(now=0.0, writes=0, is_held=False, monotonic=lambda: clock.now)

    def sleep(_):
        time.sleep(0.01)
        writes = sum(method == "POST" for method, _, _ in storage.seen)
        if writes > clock.writes or not clock.is_held:
            clock.now, clock.writes = clock.now + lease.EXPIRY_SECONDS / 4, writes

    clock.sleep = sleep
    monkeypatch.setattr(lease, "time", clock)
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.05)
    return clock


def before(title, action):
    return lambda stage: title in stage and action()


def test_an_upload_that_is_overtaken_stops_and_replaces_nothing(root, storage):
    overtake = before("checkpoint", lambda: send(b"second", root, replace=False))
    with pytest.raises(InputError, match="another upload"):
        send(b"first", root, replace=False, progress=overtake)
    assert contents(root, storage) == [b"second"] * 3


def test_a_replacement_waits_for_the_one_under_way(root, storage, clock):
    seconds, clock.is_held = [], True
    with concurrent.futures.ThreadPoolExecutor() as threads:

        def start_second():
            waiting = threading.Event()
            seconds.append(
                threads.submit(send, b"second", root, replace=True, progress=before("Waiting", waiting.set))
            )
            seconds[0].add_done_callback(lambda _: waiting.set())
            assert waiting.wait(60)
            if isinstance(root, str):
                until(lambda: clock.now > 3 * lease.EXPIRY_SECONDS)
            assert not seconds[0].done()

        send(b"first", root, replace=True, progress=before("device plan", start_second))
    seconds[0].result()
    assert contents(root, storage) == [b"second"] * 3
    assert storage.get(f"gs://tasks/{LOCK}") is None


def test_a_killed_replacement_s_lock_runs_out(storage, clock):
    storage.put(LOCK, b"a killed upload")
    stages = []
    send(b"first", "gs://tasks/run", replace=True, progress=stages.append)
    assert stages[0].startswith("Waiting") and len(storage.urls()) == 3


def test_a_replacement_that_lost_its_lock_writes_no_more(storage):
    take_over = before("device plan", lambda: storage.put(LOCK, b"another upload"))
    with pytest.raises(TaskBuilderError, match="taken over"):
        send(b"first", "gs://tasks/run", replace=True, progress=take_over)
    assert contents("gs://tasks/run", storage) == [b"first", None, None]
    assert storage.get(f"gs://tasks/{LOCK}") == b"another upload"


@pytest.mark.parametrize("replace", [(False, False), (False, True), (True, True)])
def test_racing_uploads_leave_one_whole_set(root, storage, clock, replace):
    for number in range(3):
        succeeded = race(f"{root}/{number}", replace)
        (owner,) = set(contents(f"{root}/{number}", storage))
        assert owner in succeeded
        assert len(succeeded) == {0: 1, 2: 2}.get(sum(replace), len(succeeded))
