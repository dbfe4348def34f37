"""What Prometheus may read of a gateway and of `watch`.

No figure may depend on a secret draw or on a device's data. So there is no count of invitations, results, downloads
or bytes, and none of a process's own figures, such as its CPU time.
"""

import contextlib
import socket
from collections.abc import Callable, Iterable, Iterator

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, Gauge, generate_latest

from task_builder.runtime.edge.gateway import Gateway
from task_builder.runtime.edge.serving import answer, serving
from task_builder.support.diagnostics import InputError
from task_builder.targets.nvflare.admin.jobs import State
from task_builder.targets.nvflare.admin.watching import Watched, Watcher

_PREFIX = "task_builder"


@contextlib.contextmanager
def metrics_server(
    host: str, port: int | None, collect: Callable[[CollectorRegistry], None], is_healthy: Callable[[], bool]
) -> Iterator[None]:
    """It has a port of its own, so that no load balancer passes it on."""

    async def metrics(request: web.Request) -> web.Response:
        collect(registry := CollectorRegistry())
        return web.Response(body=generate_latest(registry), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def health(request: web.Request) -> web.Response:
        return answer("OK") if is_healthy() else answer("ERROR", 503)

    if port is None:
        yield
        return
    try:
        listening = socket.create_server((host, port))
    except (OSError, OverflowError) as failure:
        raise InputError.of(
            f"cannot serve metrics on {host}, port {port}: {failure}", "choose another"
        ) from None
    (application := web.Application()).add_routes([web.get("/metrics", metrics), web.get("/healthz", health)])
    with serving(application, listening):
        yield


def _gauge(
    registry: CollectorRegistry, name: str, help: str, labels: Iterable[str] = ("population",)
) -> Gauge:
    return Gauge(name, help, labels, _PREFIX, registry=registry)


def collect_gateway(gateway: Gateway, registry: CollectorRegistry) -> None:
    served = _gauge(registry, "task_served", "1 if the task's job here is in touch with its root")
    done = _gauge(registry, "task_done", "1 if the task is over")
    for task in gateway.tasks:
        served.labels(task.announcement.population).set(task.is_served)
        done.labels(task.announcement.population).set(task.announcement.is_done)
    help = "Polls, by outcome. None is counted while a task with sampling runs"
    polls = Counter("polls", help, ["outcome"], _PREFIX, registry=registry)
    for outcome, count in gateway.counts.items():
        polls.labels(outcome).inc(count)
    if verifier := gateway.settings.verifier:
        help = "1 if the sign-in service's keys could be read at the last try"
        _gauge(registry, "keys_readable", help, ()).set(not verifier.failure)


def collect_watch(watcher: Watcher, registry: CollectorRegistry) -> None:
    _gauge(registry, "root_up", "1 if NVFlare's server answers", ()).set(watcher.is_connected)
    helps = {
        "job_running": "1 if the task has a running job",
        "jobs": "The jobs that the task has had",
        "task_over": "1 if the task has finished or was stopped",
        "rounds_done": "The rounds in the ledger",
        "rounds": "The task's length",
        "last_round_timestamp_seconds": "When the last round was applied",
        "leaves_serving": "The leaves that serve the task",
        "certificate_end_timestamp_seconds": "When the first certificate of the job's root and leaves ends",
    }
    gauges = {name: _gauge(registry, name, help) for name, help in helps.items()}
    for population, task in watcher.tasks.items():
        for name, value in _figures(task):
            if value is not None:
                gauges[name].labels(population).set(value)


def _figures(task: Watched) -> Iterator[tuple[str, float | None]]:
    yield "job_running", (is_running := task.job.state is State.RUNNING)
    yield "jobs", task.jobs
    if not ((found := task.answer) and found.progress):
        return
    yield "task_over", found.is_over
    yield "rounds_done", found.progress.rounds_done
    yield "rounds", found.progress.rounds
    yield "last_round_timestamp_seconds", found.progress.last_round_at
    if activity := found.activity:
        if activity.serving is not None:
            yield "leaves_serving", len(activity.serving) if is_running and found.job.id == task.job.id else 0
        yield (
            "certificate_end_timestamp_seconds",
            min(filter(None, activity.certificates.values()), default=None),
        )
