"""The server's end of an edge job. All the task's rounds happen inside one task of NVFlare's edge workflow."""

import math
import pathlib
import threading
import time
from typing import TYPE_CHECKING

from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import Shareable
from nvflare.edge.assessor import Assessment, Assessor

from ....runtime.edge.messages import Notice, Report
from ....runtime.server.errors import JobError
from . import settings
from .settings import PAYLOAD
from .workspace import assets_of, server_dir_of

if TYPE_CHECKING:
    from ....runtime.edge.root import Root

_FAREWELL_SECONDS = 5  # For the leaves to tell devices that the task is done.


class RoundsAssessor(Assessor):
    def __init__(self) -> None:
        super().__init__()
        self._root: Root | None = None
        self._is_stopped = False
        self._failure = ""
        self._end = math.inf

    def start_task(self, fl_ctx: FLContext) -> Shareable:
        try:
            assets = assets_of(fl_ctx)
            threading.Thread(target=self._run, args=(assets, server_dir_of(fl_ctx)), daemon=True).start()
        except JobError as failure:
            self._failure = str(failure)
        return Shareable()

    def _run(self, assets: pathlib.Path, server_dir: pathlib.Path) -> None:
        try:
            seconds = "a whole number of seconds"
            device = settings.whole_number(settings.DEVICE_TIMEOUT, 120, seconds)
            round_ = settings.whole_number(settings.ROUND_TIMEOUT, 1200, seconds)
            inviting = settings.whole_number(settings.INVITING_TIMEOUT, 10, seconds)
            from ....runtime.edge.root import Root, Timeouts

            self._root = Root(assets, Timeouts(device, round_, inviting))
            if not self._is_stopped:
                self._root.run(server_dir)
            self._end = time.monotonic() + _FAREWELL_SECONDS
        except (JobError, OSError) as failure:
            self._failure = str(failure)
        except Exception as fault:
            self._failure = f"the rounds stopped with {type(fault).__name__}: {fault}"
            raise

    def process_child_update(self, update: Shareable, fl_ctx: FLContext) -> tuple[bool, Shareable]:
        notice = self._root.exchange(Report(**update[PAYLOAD])) if self._root else Notice()
        return True, Shareable({PAYLOAD: vars(notice)})

    def assess(self, fl_ctx: FLContext) -> Assessment:
        if self._failure:  # NVFlare counts a workflow that ends as a success. Only a panic fails the job.
            self.system_panic(self._failure, fl_ctx)
        is_over = self._failure or time.monotonic() >= self._end
        return Assessment.WORKFLOW_DONE if is_over else Assessment.CONTINUE

    def end_task(self, fl_ctx: FLContext) -> None:
        self._is_stopped = True
        if self._root:
            self._root.stop()
        if not self._failure and self._end == math.inf:
            self.system_panic("the job ended before the task's last round; submit it again to go on", fl_ctx)
