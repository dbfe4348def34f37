"""What a caller can choose about an upload."""

import dataclasses
import os


@dataclasses.dataclass(frozen=True, kw_only=True)
class UploadOptions:
    """Each has the meaning of `build_task upload`'s flag of the same name."""

    task_management_server: str | None = None
    build_artifact_only: bool = False
    storage_path: str | os.PathLike[str] | None = None
    dry_run: bool = False
    allow_no_guarantee: bool = False
    allow_over_budget: bool = False
    allow_repeat: bool = False
    retry_create: bool = False
