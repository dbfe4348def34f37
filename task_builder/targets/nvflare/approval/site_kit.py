"""A site's startup kit: its name, the check that `approve` adds to it, and the jobs that the check lets through."""

import contextlib
import dataclasses
import json
import os
import pathlib
from collections.abc import Iterator

from task_builder.runtime.files import locked, staged
from task_builder.runtime.stored import NewerFormatError, from_plain, to_plain, versioned
from task_builder.support.diagnostics import InputError, TaskBuilderError
from task_builder.support.user_files import user_path
from task_builder.targets.nvflare.approval import gate

_SETTINGS = "startup/fed_client.json"
_MODULE = "task_builder_gate"
# NVFlare adds the components of a file so named to the parent process's, so no file of the kit need change.
_RESOURCES = "task_builder__p_resources.json"
_DEPLOYER = "app_deployer"


@dataclasses.dataclass(frozen=True)
class ApprovedJob:
    """The server's admins may be able to read the kit, so this holds nothing about the site's data."""

    job_hash: str
    name: str
    unit: str
    epsilon: float | None  # None unless the site adds the noise.
    delta: float | None
    approved_at: str


@dataclasses.dataclass(frozen=True)
class SiteKit:
    folder: pathlib.Path
    site: str

    @property
    def local(self) -> pathlib.Path:
        return self.folder / "local"

    @property
    def has_gate(self) -> bool:
        return (self.local / _RESOURCES).exists()

    def approvals(self) -> dict[str, ApprovedJob]:
        path = self.local / gate.APPROVALS
        try:
            jobs = versioned(path.read_bytes(), gate.FORMAT_VERSION)["jobs"]
            return {key: from_plain(ApprovedJob, job | {"job_hash": key}) for key, job in jobs.items()}
        except FileNotFoundError:
            return {}
        except OSError as failure:
            raise InputError.of(f"cannot read this file: {failure.strerror}", at=path) from None
        except NewerFormatError as failure:
            raise InputError.of(f"this file {failure}", "use the release that wrote it", at=path) from None
        except (ValueError, KeyError, TypeError, AttributeError):
            help = "restore it, or delete it and approve each job again"
            raise InputError.of("this file is damaged, so the site runs no job", help, at=path) from None

    def require_no_other_deployer(self) -> None:
        """NVFlare does not start with two."""
        main = self.local / "resources.json"
        paths = [main if main.exists() else self.local / "resources.json.default"]
        for folder in (self.local, self.folder / "startup"):
            paths += [*folder.glob("*__resources.json"), *folder.glob("*__p_resources.json")]
        for path in set(paths) - {self.local / _RESOURCES}:
            try:
                ids = [each.get("id") for each in json.loads(path.read_bytes()).get("components", ())]
            except (OSError, ValueError, TypeError, AttributeError):
                raise InputError.of("this file of the kit is missing or damaged", at=path) from None
            if _DEPLOYER in ids:
                message = f"this site has an {_DEPLOYER} of its own, and the check of approvals must be that"
                raise InputError.of(message, "remove that component", at=path)

    def allow(self, job: ApprovedJob) -> bool:
        """Returns whether the check is new or has changed, so that the site must be restarted."""
        component = {"id": _DEPLOYER, "path": f"{_MODULE}.{gate.ApprovalGate.__name__}", "args": {}}
        files = {  # The code goes first, since a site does not start with a component that it cannot import.
            self.local / "custom" / f"{_MODULE}.py": pathlib.Path(gate.__file__).read_bytes(),
            self.local / _RESOURCES: _as_json({"format_version": 2, "components": [component]}),
        }
        with self._changing() as jobs:
            stale = [path for path in files if not (path.exists() and path.read_bytes() == files[path])]
            for path in stale:
                _write(path, files[path])
            jobs[job.job_hash] = job
        return bool(stale)

    def withdraw(self, start: str) -> ApprovedJob:
        """`start` is a job's hash, or enough of it."""
        with self._changing() as jobs:
            found = [key for key in jobs if start and key.startswith(start)]
            if len(found) != 1:
                message = f"{len(found) or 'no'} approved jobs have a hash that starts with {start[:64]!r}"
                raise InputError.of(message, "`build_task approve --list` shows them", at=self.folder)
            return jobs.pop(found[0])

    @contextlib.contextmanager
    def _changing(self) -> Iterator[dict[str, ApprovedJob]]:
        try:
            with locked(self.local, wait=True):
                yield (jobs := self.approvals())
                stored = {key: to_plain(job) for key, job in jobs.items()}
                _write(
                    self.local / gate.APPROVALS,
                    _as_json({"format_version": gate.FORMAT_VERSION, "jobs": stored}),
                )
        except OSError as failure:
            raise TaskBuilderError.of(f"cannot write here: {failure.strerror}", at=self.local) from None


def read_site_kit(path: str | os.PathLike[str]) -> SiteKit:
    folder = user_path(path).absolute()

    def refusal(reason: str) -> InputError:
        help = (
            f"give --nvflare the folder that `nvflare provision` made for this site, which holds {_SETTINGS}"
        )
        return InputError.of(f"this is not a site's kit: {reason}", help, at=folder)

    try:
        # In a hierarchy, the names of the site's parents come before its own.
        site = json.loads((folder / _SETTINGS).read_bytes())["client"]["fqsn"].rpartition(".")[2]
    except OSError as failure:
        raise refusal(f"cannot read {_SETTINGS}: {failure.strerror}") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise refusal(f"{_SETTINGS} is damaged, or is not from NVFlare 2.9") from None
    if not (folder / "local").is_dir():
        raise refusal("it has no folder named local")
    return SiteKit(folder, site)


def _as_json(value: object) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()


def _write(path: pathlib.Path, content: bytes) -> None:
    path.parent.mkdir(exist_ok=True)
    with staged(path) as new:
        new.write_bytes(content)
