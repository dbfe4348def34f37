"""`watch` and `stop`: keeping a server's tasks running, and ending one."""

import dataclasses
import threading
from collections.abc import Callable

from task_builder.bundle.reading import Bundle, load_bundle
from task_builder.support.user_files import PathLike
from task_builder.targets.nvflare.admin.job_folder import choose_job
from task_builder.targets.nvflare.admin.kit import read_kit


@dataclasses.dataclass(frozen=True)
class Stopped:
    job_id: str  # The task's last.
    rounds_done: int
    was_finished: bool  # It had run to its end, so there was nothing to stop.
    summary: str


def watch(
    nvflare: PathLike,
    *,
    metrics_port: int | None = None,
    notify: Callable[[str], None] | None = None,
    stop: threading.Event | None = None,
) -> None:
    """Submits a server's uploaded tasks again whenever they need it, until `stop` is set.

    It waits for a server that is away. `notify` is told of each change.

    Raises:
      InputError: The kit or the port is at fault.
    """
    kit = read_kit(nvflare)
    from task_builder.targets.nvflare.deployment.services import run_watch  # NVFlare is optional.

    run_watch(kit, "127.0.0.1", metrics_port, notify or (lambda news: None), stop or threading.Event())


def stop(
    bundle: Bundle | PathLike,
    nvflare: PathLike,
    *,
    target: str | None = None,
    progress: Callable[[str], None] | None = None,
) -> Stopped:
    """Ends the bundle's task for good. Its model and its ledger stay, and no job can add a round to it.

    Raises:
      InputError: The bundle or the kit is at fault, or the server has no job of this task.
      TaskBuilderError: The server failed. The same call goes on from there.
    """
    job, kit = choose_job(load_bundle(bundle), target), read_kit(nvflare)
    from task_builder.targets.nvflare.admin.server import connect
    from task_builder.targets.nvflare.admin.stopping import stop_task

    with connect(kit) as server:
        answer = stop_task(server, job, progress or (lambda stage: None))
    assert answer.progress
    rounds, was_finished = answer.progress.rounds_done, answer.progress.is_finished
    outcome = "had already finished" if was_finished else f"is stopped for good, after round {rounds:,}"
    summary = f"The task of {job.rules.name} {outcome}. `build_task status --output` fetches its model."
    return Stopped(answer.job.id, rounds, was_finished, summary)
