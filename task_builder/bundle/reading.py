"""Opens a bundle, and checks each of its files against the manifest."""

import dataclasses
import hashlib
import json
import os
import pathlib
from collections.abc import Iterator
from typing import Any

from google.protobuf import json_format

from task_builder.bundle import layout
from task_builder.bundle.manifest import FileHash, Manifest, read_manifest
from task_builder.bundle.migration import plan_from_report
from task_builder.privacy.plan import PrivacyPlan
from task_builder.proto.report_pb2 import TaskReport
from task_builder.proto.spec_pb2 import TaskConfig, TaskMode
from task_builder.runtime.stored import from_plain
from task_builder.spec.text.reading import read_spec
from task_builder.support import toolchain
from task_builder.support.diagnostics import InputError, Location, error
from task_builder.support.user_files import user_path


@dataclasses.dataclass(frozen=True)
class Bundle:
    """A built task, whose files were all intact when it was opened."""

    path: pathlib.Path
    manifest: Manifest = dataclasses.field(repr=False)
    report: TaskReport = dataclasses.field(repr=False)

    def has(self, *parts: str) -> bool:
        """Whether the build wrote this file or folder, such as has("odp", "training")."""
        prefix = "/".join(parts) + "/"
        return any(f"{name}/".startswith(prefix) for name in self.manifest.files)

    @property
    def finds_statistics(self) -> bool:
        return self.report.task.mode == TaskMode.STATISTICS

    def training_process(self) -> Any:
        """A tff.templates.IterativeProcess, which also has `get_model_weights`."""
        return self._process(layout.TRAINING)

    def evaluation_process(self) -> Any:
        """A tff.templates.IterativeProcess, whose `next` takes the training state and returns it unchanged."""
        return self._process(layout.EVALUATION)

    def _process(self, phase: str) -> Any:
        if not self.has("tff", phase):
            help = f"build it with tff among --targets, and a mode that includes {phase}"
            raise InputError.of(f"the bundle has no {phase} process", help, at=self.path)
        toolchain.ensure_tff(lambda message: None)
        from task_builder.bundle.processes import read_process

        return read_process(self.path / "tff" / phase)


def load_bundle(path: Bundle | str | os.PathLike[str]) -> Bundle:
    """Opens a bundle, or verifies an open one again. InputError names each missing or changed file."""
    folder = path.path if isinstance(path, Bundle) else user_path(path)
    manifest = read_manifest(folder)
    report, faults = TaskReport(), list(_faults(folder, manifest))
    if not faults:
        try:
            json_format.Parse((folder / layout.REPORT_JSON).read_bytes(), report, ignore_unknown_fields=True)
        except (json_format.ParseError, TypeError, ValueError):
            faults = [f"{layout.REPORT_JSON} is not a task report"]
    if faults:
        help = "restore the bundle from a good copy, or delete it and build it again"
        raise InputError(*(error(fault, help, location=Location(str(folder))) for fault in faults))
    return Bundle(folder, manifest, report)


def read_config(bundle: Bundle) -> TaskConfig:
    """The spec as the build resolved it."""
    return read_spec(bundle.path / layout.SPEC).config


def read_plan(bundle: Bundle) -> PrivacyPlan:
    """Of a bundle that has a guarantee."""
    if layout.PRIVACY_PLAN not in bundle.manifest.files:
        return plan_from_report(bundle.report, read_config(bundle))
    return from_plain(PrivacyPlan, json.loads(read_verified(bundle, layout.PRIVACY_PLAN)))


def read_verified(bundle: Bundle, name: str) -> bytes:
    """A file's bytes, checked again: a build may have replaced the bundle since it was opened."""
    if record := bundle.manifest.files.get(name):
        data = (bundle.path / name).read_bytes()
        if hashlib.sha256(data).hexdigest() == record.sha256:
            return data
    help = "run this again when no build is writing the bundle, or build it again"
    message = f"{name} is not the file that the manifest lists"
    raise InputError.of(message, help, at=bundle.path)


def _faults(folder: pathlib.Path, manifest: Manifest) -> Iterator[str]:
    for name in (layout.REPORT_JSON, layout.SPEC):
        if name not in manifest.files:
            yield f"{name} is not in the manifest"
    for name, expected in manifest.files.items():
        try:
            if not (folder / name).is_file():
                yield f"{name} is missing"
            elif (found := FileHash.of(folder / name)).size != expected.size:
                fault = "is cut short" if found.size < expected.size else "has changed"
                yield f"{name} {fault}: it has {found.size:,} bytes, not {expected.size:,}"
            elif found != expected:
                yield f"{name} has changed since it was built"
        except PermissionError:
            help = "run this as the bundle's owner: its checkpoints are owner-only, since they hold the noise's secret"
            raise InputError.of(f"cannot read {name}", help, at=folder) from None
        except OSError as failure:
            yield f"cannot read {name}: {failure.strerror}"
