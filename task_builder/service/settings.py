"""What the operator chooses."""

import dataclasses
from collections.abc import Sequence


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """Each has the meaning of `build_task serve`'s flag of the same name."""

    host: str = "127.0.0.1"
    port: int = 5000
    task_management_server: str | None = None
    model_prefixes: Sequence[str] = ()
    artifact_prefixes: Sequence[str] = ()
    workers: int = 2
    queue_size: int = 8
    max_seconds: int = 600
    max_memory_mib: int = 4096
    max_request_mib: int = 256
