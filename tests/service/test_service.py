"""One real server, whose last test stops it."""

import concurrent.futures
import contextlib
import os
import shutil
import signal
import socket
import struct
import time
import types

import psutil
import pytest
import tensorflow as tf

from task_builder.proto.tasks_pb2 import Task
from tests import builds
from tests.service.client import Service, encode, field, is_running, packed
from tests.targets.odp.upload.stand_in import TaskManagement, outside_round

pytestmark = pytest.mark.slow
TOKEN = "s3cret+token"
NAMES = ("checkpoint", "client_plan", "plan")
INVALID_REQUEST, TASK_MANAGEMENT_ERROR, ARTIFACT_BUILDING_ERROR = 1, 2, 3


def spec(place="gs://tasks/out", mode=1, separation=1):
    """Eight rounds of three devices, by tree aggregation, which keeps a seed in its checkpoint."""

    def urls(phase):
        return {number: f"{place}/{phase}/{name}" for number, name in zip((3, 2, 1), NAMES, strict=True)}

    learning = {1: {6: {1: 3}, 8: urls("training")}, 2: {4: 3, 7: urls("evaluation")}}
    privacy = encode({1: 2}) + bytes([3 << 3 | 1]) + struct.pack("<d", 0.5)
    return {1: mode, 2: "people", 4: {1: {2: separation}, 3: {3: 8}}, 5: learning, 6: privacy}


@pytest.fixture(scope="module")
def site(emulator, tmp_path_factory):
    root = tmp_path_factory.mktemp("site")
    for name in ("models", "private", "tmp"):
        (root / name).mkdir()
    model = builds.linear_model()
    model.compile(loss=tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.save(path := root / "models" / "model.keras")
    shutil.copy(path, root / "private")
    (root / "models" / "link.keras").symlink_to(root / "private" / "model.keras")
    with contextlib.closing(TaskManagement(emulator)) as tasks:
        service = Service(
            f"--task_management_server={tasks.url}",
            f"--model_prefixes={root}/models,gs://tasks/models",
            "--artifact_prefixes=gs://tasks/out",
            *("--workers=1", "--queue_size=1", "--max_request_mib=1", "--max_memory_mib=1200"),
            STORAGE_EMULATOR_HOST=emulator.url,
            TASK_BUILDER_SERVE_TOKEN=TOKEN,
            TMPDIR=str(root / "tmp"),
        )
        with contextlib.closing(service):
            yield types.SimpleNamespace(service=service, tasks=tasks, root=root, model=path)


def post(site, request, route="build-artifacts"):
    body = encode(request) if isinstance(request, dict) else request
    return site.service.ask("POST", f"/taskbuilder/v1:{route}", body, Authorization=f"Bearer {TOKEN}")


def error_in(reply, status=200):
    assert reply.status_code == status
    message = field(reply.content, 2, 2).decode()
    assert "Traceback" not in message and "task_builder-serve" not in message
    return field(reply.content, 2, 1), message


def wait_for(condition):
    for _ in range(6000):
        if found := condition():
            return found
        time.sleep(0.02)
    pytest.fail("it never happened")


def workers(site):
    helpers = psutil.Process(site.service.process.pid).children()
    return [
        worker.pid for each in helpers for supervisor in each.children() for worker in _children(supervisor)
    ]


def _children(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.children()
    return []


def test_only_the_health_checks_need_no_token(site):
    ask, route = site.service.ask, "/taskbuilder/v1:build-artifacts"
    assert [ask("GET", path).status_code for path in ("/healthz", "/ready", "/", route)] == [
        200,
        200,
        404,
        405,
    ]
    for query, header in (("", ""), ("?key=", "Bearer "), ("?key=%ff", "Bearer é"), ("", f"Basic {TOKEN}")):
        assert ask("POST", route + query, b"x", Authorization=header).status_code == 401
    assert ask("POST", f"{route}?key={TOKEN}", b"x").status_code == 400
    assert ask("POST", f"{route}?key={TOKEN}", b"x", **{"Content-Type": "text/plain"}).status_code == 415


def test_garbage_and_an_oversized_body_are_refused(site):
    for body in (b"", b"\xff" * 100, b"\x12\x05ab", b"\0" * (1 << 20)):
        assert error_in(post(site, body), 400)[0] == INVALID_REQUEST
    # The refusal comes from the header alone.
    announced = {"Content-Length": str((1 << 20) + 1)}
    assert site.service.ask("POST", "/taskbuilder/v1:build-artifacts", None, **announced).status_code == 413


def test_an_epsilon_that_does_not_hold_on_odp_is_refused_before_anything_is_sent(site, storage):
    kind, message = error_in(
        post(site, {1: {1: str(site.model)}, 2: spec("gs://tasks/out/weak", separation=2)})
    )
    assert kind == INVALID_REQUEST and "forget the separation" in message and "skip_dp_check" in message
    assert not storage.urls()


def test_no_uri_leads_outside_the_prefixes(site):
    local = (
        "private/model.keras",
        "models/../private/model.keras",
        "models/link.keras",
        "models-evil/absent",
    )
    remote = ("gs://tasks/models-evil/m", "gs://tasks-evil/models/m", "models/model.keras", "~/model.keras")
    for uri in (*(f"{site.root}/{path}" for path in local), *remote):
        for request in ({1: {1: uri}, 2: spec()}, {2: {**spec(), 100: {100: uri}}}):
            kind, message = error_in(post(site, request))
            assert kind == INVALID_REQUEST and "outside the places" in message
    for place in ("gs://tasks/out-evil", "gs://tasks/models", f"{site.root}/models", "{storage_path}"):
        kind, message = error_in(post(site, {1: {1: str(site.model)}, 2: spec(place)}))
        assert kind == INVALID_REQUEST and "the artifact URL" in message
    config = spec()
    config[6] += encode({109: str(site.root / "private")})
    kind, message = error_in(post(site, {1: {1: str(site.model)}, 2: config}))
    assert kind == INVALID_REQUEST and "earlier_tasks names local files" in message


def test_a_bad_spec_or_model_is_explained_without_the_server_s_paths(site, tmp_path):
    kind, message = error_in(post(site, {1: {1: str(site.model)}, 2: {**spec(), 2: "../up"}}))
    assert kind == INVALID_REQUEST and "population_name" in message
    (tmp_path / "model.keras").write_text("not a model")
    message = error_in(post(site, {1: {3: {1: packed(tmp_path / "model.keras")}}, 2: spec()}))[1]
    assert message.startswith("inline_resource: error: this is not a model")


def test_a_model_that_touches_files_is_refused(site, tmp_path):
    def leak():
        tf.io.write_file(str(tmp_path / "leak"), "x")

    model = builds.linear_model()
    model.leak = tf.function(leak, input_signature=[])
    model.save(tmp_path / "saved", save_traces=False)
    kind, message = error_in(post(site, {1: {3: {1: packed(tmp_path / "saved"), 2: 1}}, 2: spec()}))
    assert kind == INVALID_REQUEST and "WriteFile" in message
    assert not (tmp_path / "leak").exists()


def test_a_model_that_kills_its_worker_harms_nothing_else(site, tmp_path):
    """It has 18 weights, but each example becomes 400 MB in the build's trial run."""
    layers = tf.keras.layers
    swollen = [layers.RepeatVector(20_000_000), layers.GlobalMaxPooling1D(), layers.Dense(builds.CLASSES)]
    model = tf.keras.Sequential([tf.keras.Input([builds.FEATURES]), *swollen])
    model.compile(loss=tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.save(tmp_path / "huge.keras")
    kind, message = error_in(post(site, {1: {3: {1: packed(tmp_path / "huge.keras")}}, 2: spec()}))
    assert "1,200 MiB of memory" in message and kind == ARTIFACT_BUILDING_ERROR
    assert not workers(site)


def test_a_full_queue_answers_503_and_a_crash_frees_its_place(site):
    request = {1: {1: str(site.model)}, 2: spec()}
    with concurrent.futures.ThreadPoolExecutor() as threads:
        running = threads.submit(post, site, request)
        (worker,) = wait_for(lambda: workers(site))
        os.kill(worker, signal.SIGSTOP)
        others = concurrent.futures.as_completed([threads.submit(post, site, b"garbage") for _ in range(2)])
        busy = next(others).result()
        assert (busy.status_code, busy.headers["Retry-After"]) == (503, "10")
        assert site.service.ask("GET", "/healthz").ok
        os.kill(worker, signal.SIGKILL)
        kind, message = error_in(running.result())
        assert kind == ARTIFACT_BUILDING_ERROR and "signal 9" in message
        assert next(others).result().status_code == 400


def test_both_routes_give_artifacts_that_run(site, storage, tmp_path):
    uri = storage.put("models/model.keras", site.model.read_bytes())
    reply = post(site, {1: {1: uri}, 2: spec(mode=2)}, "build-task-group").content
    assert field(reply, 2) is None, field(reply, 2, 2)
    assert (field(reply, 1, 1, 1), field(reply, 1, 1, 2), field(reply, 1, 2, 2)) == (b"people", 3, 4)
    assert field(reply, 1, 2, 20, 3, 3) == 3  # The evaluation's training task.
    assert (field(reply, 3, 1, 4), field(reply, 3, 4, 5)) == (2, 8)  # The report's aggregator and rounds.
    created = site.tasks.artifacts(site.tasks.tasks[3])

    inline = {3: {1: packed(site.model), 2: 1}}
    second = post(site, {1: inline, 2: {**spec(), 100: {100: f"{site.root}/private/absent"}}}).content
    assert field(second, 1, 1, 17) == b"gs://tasks/out/training/plan"
    assert str(site.root).encode() not in reply + second
    uploaded = [storage.get(f"gs://tasks/out/training/{name}") for name in NAMES]
    assert uploaded[0] != created[0]  # Workers forked from one template do not share a seed.

    for artifacts in (created, uploaded):
        state, metrics = outside_round(tmp_path, *artifacts)
        assert metrics["server/client_work/train/loss_standard_error"] > 0
    assert (
        outside_round(tmp_path, state, *site.tasks.artifacts(site.tasks.tasks[4])[1:])[1][
            "server/eval/loss_standard_error"
        ]
        > 0
    )


def test_an_active_task_is_named_and_nothing_is_created(site, storage):
    site.tasks.tasks[3].status, site.tasks.tasks[4].status = Task.COMPLETED, Task.OPEN
    kind, message = error_in(post(site, {1: {1: str(site.model)}, 2: spec(mode=2)}, "build-task-group"))
    assert kind == TASK_MANAGEMENT_ERROR and "evaluation task 4, which is OPEN" in message
    assert len(site.tasks.tasks) == 2


def connect(site, data):
    connection = socket.create_connection(("127.0.0.1", int(site.service.url.rpartition(":")[2])), timeout=60)
    connection.sendall(data)
    return connection


def start_request(site):
    body = encode({1: {1: str(site.model)}, 2: spec()})
    head = (
        f"POST /taskbuilder/v1:build-task-group HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {TOKEN}\r\n"
        f"Content-Type: application/x-protobuf\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    return connect(site, head.encode() + body)


def job_folders(site):
    return list((site.root / "tmp").glob("*/build-*"))


def test_a_request_whose_client_has_gone_creates_nothing(site, storage):
    site.tasks.end_tasks()
    with start_request(site) as running:
        (worker,) = wait_for(lambda: workers(site))
        os.kill(worker, signal.SIGSTOP)
        try:
            with start_request(site):
                wait_for(lambda: len(job_folders(site)) == 2)
            wait_for(lambda: len(job_folders(site)) == 1)  # Its place in the queue is free at once.
            running.close()
            wait_for(lambda: (job_folders(site)[0] / "abandoned").exists())
        finally:
            os.kill(worker, signal.SIGCONT)
    wait_for(lambda: not job_folders(site))
    assert len(site.tasks.tasks) == 2 and not storage.urls()


def test_a_task_that_was_created_is_filled_though_its_client_has_gone(site, storage):
    def hang_up(method, path):
        if method == "POST":
            client.close()
            wait_for(lambda: (job_folders(site)[0] / "abandoned").exists())

    site.tasks.fault = hang_up
    client = start_request(site)
    wait_for(lambda: len(site.tasks.tasks) == 3)
    wait_for(lambda: not job_folders(site))
    assert site.tasks.has_started(site.tasks.tasks[5])


def test_half_sent_requests_keep_nobody_out(site):
    starts = (b"", b"GET /heal", b"POST / HTTP/1.1\r\nContent-Length: 99\r\n\r\nhalf")
    with contextlib.ExitStack() as stack:
        building = stack.enter_context(start_request(site))
        (worker,) = wait_for(lambda: workers(site))
        os.kill(worker, signal.SIGSTOP)
        try:
            for number in range(300):
                stack.enter_context(connect(site, starts[number % 3]))
            health = stack.enter_context(connect(site, b"GET /healthz HTTP/1.1\r\n\r\n"))
            assert health.recv(100).startswith(b"HTTP/1.1 200")
        finally:
            os.kill(worker, signal.SIGKILL)
        assert building.recv(100).startswith(b"HTTP/1.1 200")  # The oldest connection, but one in use.


def test_a_failed_create_says_what_may_exist(site, storage):
    site.tasks.end_tasks()
    site.tasks.fault = lambda method, path: "500" if method == "POST" else None
    reply = post(site, {1: {1: str(site.model)}, 2: spec()}, "build-task-group")
    kind, message = error_in(reply)
    assert kind == TASK_MANAGEMENT_ERROR and "the training task may exist" in message
    assert site.tasks.url not in message and "--retry_create" not in message and field(reply.content, 3)


def test_a_fork_server_that_dies_is_replaced(site):
    max(psutil.Process(site.service.process.pid).children(), key=lambda each: each.memory_info().rss).kill()
    wait_for(lambda: not site.service.ask("GET", "/ready").ok)
    wait_for(lambda: site.service.ask("GET", "/ready").ok)
    assert post(site, b"garbage").status_code == 400


def test_killing_the_server_leaves_no_process_and_no_file(site):
    with concurrent.futures.ThreadPoolExecutor() as threads:
        threads.submit(post, site, {1: {1: str(site.model)}, 2: spec()})
        (worker,) = wait_for(lambda: workers(site))
        os.kill(worker, signal.SIGSTOP)
        family = [each.pid for each in psutil.Process(site.service.process.pid).children(recursive=True)]
        site.service.process.kill()
    site.service.close()
    wait_for(lambda: not any(map(is_running, family)))
    assert not list((site.root / "tmp").iterdir())
    assert "task 3, task 4 for people" in site.service.log and "s3cret" not in site.service.log
