"""Where a running job finds its own files, where its server keeps tasks, and what its workspace must not get."""

import pathlib

from nvflare.apis.fl_context import FLContext
from nvflare.fuel.f3.stats_pool import StatsPoolManager

from ....runtime.server.errors import JobError
from . import settings

_SIMULATOR_JOB = "simulate_job"


def assets_of(fl_ctx: FLContext) -> pathlib.Path:
    return pathlib.Path(fl_ctx.get_workspace().get_app_dir(fl_ctx.get_job_id()), settings.ASSETS)


def server_dir_of(fl_ctx: FLContext) -> pathlib.Path:
    if folder := settings.path_setting(settings.SERVER_DIR):
        return folder
    if fl_ctx.get_job_id() == _SIMULATOR_JOB:  # It empties its workspace, so each run starts afresh.
        return pathlib.Path(fl_ctx.get_workspace().get_root_dir(), "tasks")
    raise JobError(
        f"set {settings.SERVER_DIR} on the server to a private folder that outlives jobs: "
        "it holds the checkpoints, and the ledger that keeps a task within its privacy budget"
    )


def drop_message_statistics() -> None:
    """Call this as the job ends. NVFlare would then write its messages' sizes, which show how many were drawn."""
    for name in list(StatsPoolManager.pools):
        StatsPoolManager.delete_pool(name)
