"""Lets an NVFlare site run only the jobs that its steward has approved with `build_task approve`.

That command copies this file into the site's kit, so it needs only NVFlare and the standard library. It runs in the
site's parent process, which loads nothing of a job.
"""

import hashlib
import io
import json
import pathlib
import zipfile
from collections.abc import Iterable, Mapping
from typing import Any

from nvflare.apis.app_deployer_spec import AppDeployerSpec
from nvflare.apis.event_type import EventType
from nvflare.apis.fl_component import FLComponent
from nvflare.apis.fl_constant import FLContextKey
from nvflare.apis.fl_context import FLContext
from nvflare.apis.workspace import Workspace
from nvflare.private.fed.utils.app_deployer import AppDeployer

FORMAT_VERSION = 1
APPROVALS = "task_builder_approvals.json"  # In the kit's local folder.
# A submission adds these to each folder. They differ every time, and are only ever read as signatures.
_SIGNATURES = (".__nvfl_sig.json", ".__nvfl_submitter.crt")
# The server rewrites a job's meta.json, so that cannot be hashed. These entries would change how a site runs the
# job, as by another image or interpreter, and no build sets one.
_LAUNCH_SETTINGS = (
    "launcher_spec",
    "resource_spec",
    "scope",
    "custom_props",
    "stats_pool_config",
    "edge_method",
)


class Refusal(Exception):
    """The server is told its message."""


def app_hash(entries: Iterable[tuple[str, bytes]]) -> str:
    """Of the files that a site is sent, by their paths in the app. A folder's path ends in a slash."""
    files: dict[str, str] = {}
    folders: set[str] = set()  # Python imports even an empty one.
    for name, content in entries:
        path = pathlib.PurePosixPath(name)
        folders.update(map(str, path.parents))
        if name.endswith("/"):
            folders.add(str(path))
        elif name in files:
            raise Refusal("the job has two files of one name")
        elif path.name not in _SIGNATURES:
            files[name] = hashlib.sha256(content).hexdigest()
    return hashlib.sha256(json.dumps([sorted(files.items()), sorted(folders)]).encode()).hexdigest()


def require_plain_launch(meta: Mapping[str, Any]) -> None:
    if found := [name for name in _LAUNCH_SETTINGS if meta.get(name)]:
        raise Refusal(f"the job's meta.json sets {', '.join(found)}, which no approval covers")


def _require_approved(local: pathlib.Path, job_hash: str) -> None:
    try:
        stored = json.loads((local / APPROVALS).read_bytes())
        if stored["format_version"] != FORMAT_VERSION:
            raise Refusal(f"this site's {APPROVALS} has a format that its check cannot read")
        approved = stored["jobs"].keys()
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        raise Refusal(f"this site's {APPROVALS} is missing or damaged, so it runs no job") from None
    if job_hash not in approved:
        raise Refusal(f"this site's steward has not approved the job with the hash {job_hash}")


class ApprovalGate(FLComponent, AppDeployerSpec):
    """As the site's app deployer, it sees a job's bytes before they reach the workspace."""

    def __init__(self) -> None:
        super().__init__()
        self._deployed: dict[str, tuple[pathlib.Path, str]] = {}  # By job id, until it is launched.

    def deploy(
        self,
        workspace: Workspace,
        job_id: str,
        job_meta: dict,
        app_name: str,
        app_data: bytes,
        fl_ctx: FLContext,
    ) -> str:
        """Returns why not, or nothing."""
        self._deployed.pop(job_id, None)
        local = pathlib.Path(workspace.get_site_config_dir())
        try:
            if job_meta.get("job_id") != job_id:  # The launcher takes the job's code from that id's folder.
                raise Refusal("the job's meta.json names another job")
            require_plain_launch(job_meta)
            with zipfile.ZipFile(io.BytesIO(app_data)) as app:
                job_hash = app_hash((entry.filename, app.read(entry)) for entry in app.infolist())
            _require_approved(local, job_hash)
        except Exception as failure:
            return self._refuse(job_id, failure)
        if problem := AppDeployer().deploy(workspace, job_id, job_meta, app_name, app_data, fl_ctx):
            return problem
        self._deployed[job_id] = local, job_hash
        return ""

    def handle_event(self, event_type: str, fl_ctx: FLContext) -> None:
        """A server may also ask to start a folder that was deployed before this check, or before a withdrawal."""
        if event_type != EventType.BEFORE_JOB_LAUNCH:
            return
        job_id = None
        try:
            meta = fl_ctx.get_prop(FLContextKey.JOB_META)
            if (job_id := meta.get("job_id")) not in self._deployed:
                raise Refusal("the job's files did not pass this site's check on their way in")
            require_plain_launch(meta)
            _require_approved(*self._deployed.pop(job_id))
        except Exception as failure:
            # NVFlare goes on after a handler's exception. It stops unless it is offered exactly one real launcher.
            offered = fl_ctx.get_prop(FLContextKey.JOB_LAUNCHER) or []
            fl_ctx.set_prop(FLContextKey.JOB_LAUNCHER, [*offered, self], private=True, sticky=False)
            self._refuse(job_id, failure)

    def _refuse(self, job_id: object, failure: Exception) -> str:
        reason = f"the job could not be checked ({type(failure).__name__})"
        if isinstance(failure, Refusal):
            reason = str(failure)
        self.logger.error(f"Refused the job {job_id!a}: {reason}")
        return reason
