"""The server's end of an edge job. All the task's rounds happen inside one task of NVFlare's edge workflow."""

import math
import threading
import time
from typing import TYPE_CHECKING

from nvflare.apis.fl_constant import FLContextKey
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import Shareable
from nvflare.edge.assessor import Assessment, Assessor

from ....runtime.edge.messages import Notice, Report
from ....runtime.server.errors import JobError, TaskOver
from .reporter import ProgressReporter, ServerJob, reporter_of
from .settings import PAYLOAD, Settings

if TYPE_CHECKING:
    from ....runtime.edge.root import Root
    from ....runtime.edge.unmasking import KeyholderClient

# Once the task is over: for the leaves to hear of it, and the longest wait for one that has not yet reported.
_FAREWELL_SECONDS, _LONGEST_FAREWELL = 5, 60


def _keyholder(own: Settings) -> "KeyholderClient":
    from ....runtime.edge.unmasking import KeyholderClient

    if not (own.keyholder_url and own.keyholder_certificate and own.root_certificate):
        raise JobError(
            "this task has secure aggregation, so the root needs the settings keyholder_url, keyholder_certificate "
            "and root_certificate; `build_task deploy --keyholder HOST --keyholder_key keyholder.pub` writes them"
        )
    return KeyholderClient(own.keyholder_url, own.keyholder_certificate, own.root_certificate)


class RoundsAssessor(Assessor):
    def __init__(self) -> None:
        super().__init__()
        self._root: Root | None = None
        self._leaves: list[str] = []
        self._is_stopped = False
        self._failure = ""
        self._end = math.inf

    def start_task(self, fl_ctx: FLContext) -> Shareable:
        nodes = fl_ctx.get_prop(FLContextKey.CLIENT_HIERARCHY).nodes
        self._leaves = [name for name, node in nodes.items() if not node.children]
        try:
            threading.Thread(
                target=self._run, args=(ServerJob.of(fl_ctx), reporter_of(fl_ctx)), daemon=True
            ).start()
        except JobError as failure:
            self._failure, self._end = str(failure), 0
        return Shareable()

    def _run(self, job: ServerJob, reporter: ProgressReporter) -> None:
        farewell = 0
        try:
            from ....runtime.edge.root import Root, Timeouts

            own = job.settings
            timeouts = Timeouts(own.device_timeout, own.round_timeout, own.inviting_timeout)
            self._root = root = Root(job.assets, timeouts, lambda: _keyholder(own))
            if not self._is_stopped:
                reporter.run(job, root, lambda: root.run(job.server_dir))
            farewell = _LONGEST_FAREWELL
        except (JobError, OSError) as failure:
            self._failure, farewell = str(failure), _LONGEST_FAREWELL if isinstance(failure, TaskOver) else 0
        except Exception as fault:
            self._failure = f"the rounds stopped with {type(fault).__name__}: {fault}"
            raise
        finally:
            self._end = time.monotonic() + farewell

    def process_child_update(self, update: Shareable, fl_ctx: FLContext) -> tuple[bool, Shareable]:
        notice = self._root.exchange(Report(**update[PAYLOAD])) if self._root else Notice()
        return True, Shareable({PAYLOAD: vars(notice)})

    def assess(self, fl_ctx: FLContext) -> Assessment:
        now = time.monotonic()
        if self._root and self._root.has_told(self._leaves):
            self._end = min(self._end, now + _FAREWELL_SECONDS)
        return Assessment.WORKFLOW_DONE if now >= self._end else Assessment.CONTINUE

    def end_task(self, fl_ctx: FLContext) -> None:
        self._is_stopped = True
        if self._root:
            self._root.stop()
        if self._failure:  # NVFlare counts a workflow that ends as a success. Only a panic fails the job.
            self.system_panic(self._failure, fl_ctx)
        elif self._end == math.inf:
            self.system_panic("the job ended before the task's last round; submit it again to go on", fl_ctx)
