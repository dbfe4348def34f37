"""Where a running job finds its own files, where its server keeps tasks, and what its workspace must not get."""

import pathlib

from cryptography import x509
from nvflare.apis.fl_context import FLContext
from nvflare.fuel.f3.stats_pool import StatsPoolManager

from ....runtime.server.errors import JobError
from . import settings

_SIMULATOR_JOB = "simulate_job"


def assets_of(fl_ctx: FLContext) -> pathlib.Path:
    return pathlib.Path(fl_ctx.get_workspace().get_app_dir(fl_ctx.get_job_id()), settings.ASSETS)


def kit_of(fl_ctx: FLContext) -> pathlib.Path:
    return pathlib.Path(fl_ctx.get_workspace().get_root_dir())


def settings_of(fl_ctx: FLContext) -> settings.Settings:
    return settings.Settings.load(kit_of(fl_ctx))


def server_dir_of(fl_ctx: FLContext) -> pathlib.Path:
    if folder := settings_of(fl_ctx).server_dir:
        return folder
    if fl_ctx.get_job_id() == _SIMULATOR_JOB:  # It empties its workspace, so each run starts afresh.
        return kit_of(fl_ctx) / "tasks"
    raise JobError(
        f"set {settings.SERVER_DIR} on the server to a private folder that outlives jobs: "
        "it holds the checkpoints, and the ledger that keeps a task within its privacy budget"
    )


def certificate_ends(kit: pathlib.Path) -> float:
    """When the first of a kit's certificates does, or 0 if it has none."""
    files = [*kit.glob("startup/*.crt"), *kit.glob("startup/rootCA.pem"), *kit.glob("local/*.crt")]
    certificates = (x509.load_pem_x509_certificate(path.read_bytes()) for path in files)
    return min((each.not_valid_after_utc.timestamp() for each in certificates), default=0.0)


def drop_message_statistics() -> None:
    """Call this as the job ends. NVFlare would then write its messages' sizes, which show how many were drawn."""
    for name in list(StatsPoolManager.pools):
        StatsPoolManager.delete_pool(name)
