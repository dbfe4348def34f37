"""The job in a bundle, and the copy of it that is submitted."""

import dataclasses
import json
import pathlib
from collections.abc import Mapping

from task_builder.bundle.manifest import FileHash, listing_hash
from task_builder.bundle.reading import Bundle, read_verified
from task_builder.runtime.server.rules import Rules
from task_builder.support.diagnostics import InputError, choice_help, quoted
from task_builder.targets.nvflare.job.settings import ASSETS, LABEL

JOB_TARGETS = ("edge", "nvflare")
_META = "meta.json"


@dataclasses.dataclass(frozen=True)
class JobFolder:
    bundle: Bundle
    target: str
    rules: Rules
    files: Mapping[str, FileHash]  # By path within the job.

    @property
    def fingerprint(self) -> str:
        return listing_hash(self.files)

    @property
    def identity(self) -> str:
        """Jobs with the same name and identity share a ledger. The first release's rules have none."""
        return self.rules.identity or self.fingerprint

    @property
    def reports_progress(self) -> bool:
        return any(name.endswith("/job/reporter.py") for name in self.files)

    @property
    def can_be_watched(self) -> bool:
        """Whether its job says when the task is over, and can be told to end it."""
        return any(name.endswith("/server/activity.py") for name in self.files)

    def copy_into(self, parent: pathlib.Path, upload_id: str, *, stops: bool = False) -> pathlib.Path:
        """NVFlare signs a job's folder in place, which would change the bundle."""
        copy = parent / self.target
        for name in self.files:
            data = read_verified(self.bundle, f"{self.target}/{name}")
            if name == _META:
                label = {"identity": self.identity, "upload_id": upload_id, "watch": self.can_be_watched}
                changes = {LABEL: label | {"stops": True}, "min_clients": 1} if stops else {LABEL: label}
                data = json.dumps(json.loads(data) | changes, indent=2).encode()
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            (copy / name).write_bytes(data)
        return copy


def choose_job(bundle: Bundle, target: str | None) -> JobFolder:
    if target is not None and target not in JOB_TARGETS:
        raise InputError.of(f"--target cannot be {quoted(target)}", choice_help(target, JOB_TARGETS))
    wanted = (target,) if target else JOB_TARGETS
    built = [name for name in wanted if bundle.has(name, _META)]
    if not built:
        names = " or ".join(wanted)
        raise InputError.of(
            f"the bundle has no {names} job", f"build it with {names} among --targets", at=bundle.path
        )
    if len(built) > 1:
        help = f"choose with {' or '.join(f'--target={name}' for name in built)}"
        raise InputError.of("the bundle has both an edge job and an nvflare job", help, at=bundle.path)
    prefix = f"{built[0]}/"
    files = {
        n.removeprefix(prefix): record for n, record in bundle.manifest.files.items() if n.startswith(prefix)
    }
    return JobFolder(bundle, built[0], Rules.load(bundle.path / built[0] / "app" / ASSETS), files)
