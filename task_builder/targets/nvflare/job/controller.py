"""The server's end of the job."""

import dataclasses
from collections.abc import Sequence

from nvflare.apis.client import Client
from nvflare.apis.controller_spec import ClientTask, Task, TaskCompletionStatus
from nvflare.apis.fl_constant import FLContextKey
from nvflare.apis.fl_context import FLContext
from nvflare.apis.impl.controller import Controller
from nvflare.apis.job_def import JobMetaKey
from nvflare.apis.shareable import Shareable
from nvflare.apis.signal import Signal
from nvflare.app_common.decomposers import numpy_decomposers

from ....runtime.round.graphs import TRAINING
from ....runtime.server.activity import Activity
from ....runtime.server.errors import CUT_SHORT, MADE_WAY, BadReply, JobError
from ....runtime.server.replies import Readiness, Reply, Request
from . import messages, settings
from .reporter import ServerJob, reporter_of

_ENDED_IN_ORDER = (TaskCompletionStatus.OK, TaskCompletionStatus.TIMEOUT, TaskCompletionStatus.CLIENT_DEAD)


class RoundsController(Controller):
    def __init__(self) -> None:
        super().__init__()
        numpy_decomposers.register()

    def start_controller(self, fl_ctx: FLContext) -> None:
        # The job has waited for its sites. From now on, NVFlare would give a round up when one of them dies.
        if meta := fl_ctx.get_prop(FLContextKey.JOB_META):
            meta[JobMetaKey.MIN_CLIENTS.value] = 1

    def stop_controller(self, fl_ctx: FLContext) -> None:
        pass

    def control_flow(self, abort_signal: Signal, fl_ctx: FLContext) -> None:
        # NVFlare counts a workflow that returns as a success, even after an abort. Only a panic fails the job.
        try:
            job = ServerJob.of(fl_ctx)
            network = _Network(self, fl_ctx, abort_signal, job.settings.site_timeout)
            from ....runtime.server.sites import run_task

            reporter_of(fl_ctx).run(job, network, lambda: run_task(job.assets, job.server_dir, network))
        except (JobError, OSError) as failure:
            self.system_panic(str(failure), fl_ctx)

    def process_result_of_unknown_task(
        self, client: Client, task_name: str, client_task_id: str, result: Shareable, fl_ctx: FLContext
    ) -> None:
        self.log_warning(fl_ctx, f"{client.name} answered too late; its reply is dropped")


@dataclasses.dataclass
class _Network:
    controller: Controller
    fl_ctx: FLContext
    abort_signal: Signal
    timeout: int
    is_leaving: bool = False
    asked: frozenset[str] = frozenset()  # The sites whose answers the server waits for.

    def leave(self) -> None:
        self.is_leaving = True

    def activity(self) -> Activity:
        """It does not say who has answered: how long a site takes may depend on its data."""
        return Activity(
            f"the answers of {', '.join(sorted(self.asked))}" if self.asked else "the server's own work"
        )

    def sites(self) -> list[str]:
        return sorted({client.name for client in self.fl_ctx.get_engine().get_clients()})

    def poll(self, sites: Sequence[str]) -> dict[str, Readiness]:
        answers = self._send(settings.POLL, messages.poll_message(self.timeout), sites)
        return {site: messages.read_readiness(answer) for site, answer in answers.items()}

    def ask(self, request: Request, sites: Sequence[str]) -> dict[str, Reply | BadReply]:
        name = settings.TRAIN if request.phase == TRAINING else settings.VALIDATE
        answers = self._send(name, messages.task_message(request, self.timeout), sites)
        return {site: messages.read_reply(request, answer) for site, answer in answers.items()}

    def _send(self, name: str, message: Shareable, sites: Sequence[str]) -> dict[str, Shareable]:
        if self.is_leaving:
            raise JobError(MADE_WAY)
        answers: dict[str, Shareable] = {}

        def receive(client_task: ClientTask, fl_ctx: FLContext) -> None:
            answers[client_task.client.name], client_task.result = client_task.result, None

        task = Task(name, message, timeout=self.timeout, result_received_cb=receive)
        self.asked = frozenset(sites)
        self.controller.broadcast_and_wait(
            task, self.fl_ctx, list(sites), min_responses=len(sites), abort_signal=self.abort_signal
        )
        self.asked = frozenset()
        if self.abort_signal.triggered or task.completion_status not in _ENDED_IN_ORDER:
            raise JobError(CUT_SHORT)
        return dict(answers)
