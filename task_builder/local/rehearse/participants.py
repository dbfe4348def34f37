"""What a job runs with."""

import dataclasses
from collections.abc import Mapping

from task_builder.local.rehearse.cluster import Environment


@dataclasses.dataclass(frozen=True)
class Progress:
    rounds_done: int
    rounds: int
    metrics: Mapping[str, float]  # The latest value of each.


@dataclasses.dataclass(frozen=True)
class Participants:
    """The settings of NVFlare's server and clients. Sites need no more; devices are also looked after."""

    server: Environment
    clients: Mapping[str, Environment]

    def wait_until_present(self) -> None:
        """Called before the job is submitted."""

    def attend(self, progress: Progress) -> None:
        """Called again and again while the job runs. Raises what keeps a participant from its work."""

    def have_model(self, rounds_done: int) -> bool:
        """Whether all that go on serving a model after the job have this one."""
        return True
