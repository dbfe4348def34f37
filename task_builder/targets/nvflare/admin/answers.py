"""What a job says of its task: while it runs, or in the file that it leaves."""

import dataclasses
import json
from typing import Any

from task_builder.runtime.server.activity import Activity
from task_builder.runtime.server.population import Population
from task_builder.runtime.stored import NewerFormatError, require_readable
from task_builder.support.diagnostics import InputError, TaskBuilderError, printable
from task_builder.targets.nvflare.admin.jobs import Job, State
from task_builder.targets.nvflare.admin.server import Server
from task_builder.targets.nvflare.job.progress import FORMAT_VERSION, Progress

_LONGEST_FAILURE = 1000


@dataclasses.dataclass(frozen=True)
class Answer:
    job: Job
    failure: str
    progress: Progress | None
    activity: Activity | None
    is_refused: bool
    account: str | None  # The population's, as JSON.

    @property
    def is_over(self) -> bool:
        """The task."""
        return bool(self.progress and (self.progress.is_finished or self.progress.is_stopped))

    def population(self) -> Population | None:
        try:
            return Population.from_json(json.loads(self.account)) if self.account else None
        except (ValueError, KeyError, TypeError, AttributeError):
            raise TaskBuilderError.of(f"job {self.job.id} left a damaged account of it") from None


def answer_of(server: Server, job: Job, *, with_weights: bool = False) -> Answer | None:
    """None for a job that was lost or killed."""
    if job.state is State.RUNNING:
        return _read(server.ask(job, with_weights=with_weights), job)
    fields = None if job.state is State.LOST else server.last_answer(job)
    return None if fields is None else _read(fields, job)


def _read(fields: dict[str, Any], job: Job) -> Answer:
    try:
        require_readable(fields["format_version"], FORMAT_VERSION)
        return Answer(
            job,
            printable(str(fields["failure"])[:_LONGEST_FAILURE]),
            Progress(**fields["progress"]) if "progress" in fields else None,
            Activity(**fields["activity"]) if "activity" in fields else None,
            bool(fields.get("is_refused")),
            fields.get("population"),
        )
    except NewerFormatError:
        raise InputError.of(f"a newer task_builder built job {job.id}", "upgrade task_builder") from None
    except (KeyError, TypeError):
        raise TaskBuilderError.of(f"job {job.id} gave an answer that is not its progress") from None
