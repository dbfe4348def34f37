"""The server's component that `build_task status` talks to."""

import contextlib
import dataclasses
import json
import pathlib
from typing import Any

from nvflare.apis.event_type import EventType
from nvflare.apis.fl_component import FLComponent
from nvflare.apis.fl_constant import FLContextKey
from nvflare.apis.fl_context import FLContext

from ....runtime.files import locked, write_private
from ....runtime.server.errors import JobError
from ....runtime.server.ledger_file import read_account
from ....runtime.server.rules import Rules
from . import progress
from .workspace import assets_of, drop_message_statistics, server_dir_of


class ProgressReporter(FLComponent):
    """Answers an app command while the job runs, and leaves its last answer in the job's workspace."""

    def __init__(self) -> None:
        super().__init__()
        self._failure = ""

    def handle_event(self, event_type: str, fl_ctx: FLContext) -> None:
        if event_type == EventType.START_RUN:
            fl_ctx.get_engine().register_app_command(progress.TOPIC, self._on_command)
        elif event_type == EventType.FATAL_SYSTEM_ERROR:
            self._failure = self._failure or str(fl_ctx.get_prop(FLContextKey.EVENT_DATA))
        elif event_type == EventType.END_RUN:
            drop_message_statistics()
            answer = self._answer(fl_ctx, with_weights=True, is_last=True)
            folder = fl_ctx.get_workspace().get_run_dir(fl_ctx.get_job_id())
            write_private(pathlib.Path(folder, progress.FILE), json.dumps(answer).encode())

    def _on_command(self, topic: str, request: dict[str, bool], fl_ctx: FLContext) -> dict[str, Any]:
        return self._answer(fl_ctx, with_weights=request["weights"], is_last=False)

    def _answer(self, fl_ctx: FLContext, *, with_weights: bool, is_last: bool) -> dict[str, Any]:
        rules = Rules.load(assets_of(fl_ctx))
        answer: dict[str, Any] = {"format_version": progress.FORMAT_VERSION, "failure": self._failure}
        try:
            server_dir = server_dir_of(fl_ctx)
            if is_last:
                progress.wait_until_closed(server_dir, rules)
            found = progress.read_progress(server_dir, rules, with_weights=with_weights)
        except (JobError, OSError) as failure:
            return answer | {"failure": self._failure or str(failure)}
        folder = server_dir / rules.name
        answer["progress"] = dataclasses.asdict(found)
        # The progress is worth having without it. If another job has the population, this word would soon be stale.
        with contextlib.suppress(JobError, OSError), locked(folder) if is_last else contextlib.nullcontext():
            answer["population"] = json.dumps(dataclasses.asdict(read_account(folder)))
        return answer
