"""What an upload takes from a bundle, and the places that it must fill, as a spec or a server names them."""

import dataclasses
import os
from collections.abc import Iterable, Mapping

from google.protobuf import text_format

from task_builder.bundle import layout
from task_builder.bundle.manifest import listing_hash
from task_builder.bundle.reading import Bundle, read_verified
from task_builder.proto.spec_pb2 import TaskConfig
from task_builder.proto.tasks_pb2 import Task
from task_builder.support.diagnostics import InputError, TaskBuilderError, printable
from task_builder.support.storage.places import BucketPath, Place, is_under, parse_place
from task_builder.support.user_files import check_outside_bundles
from task_builder.targets.odp.upload.journal import StuckError

_ODP = "odp"


@dataclasses.dataclass(frozen=True)
class Artifact:
    title: str
    file: str  # In the bundle.
    task_field: str  # Where a Task lists its URLs.
    spec_field: str  # Where artifact_building has its URL.


CHECKPOINT = Artifact("checkpoint", layout.ODP_CHECKPOINT, "init_checkpoint_url", "checkpoint_url")
CLIENT_PLAN = Artifact("device plan", layout.ODP_CLIENT_PLAN, "client_only_plan_url", "client_plan_url")
SERVER_PLAN = Artifact("server plan", layout.ODP_PLAN, "server_phase_url", "plan_url")
# In the order of upload. No task starts without its server plan.
ARTIFACTS = (CHECKPOINT, CLIENT_PLAN, SERVER_PLAN)


@dataclasses.dataclass(frozen=True)
class Artifacts:
    bundle: Bundle
    tasks: Mapping[str, Task]  # By phase, training first.
    files: Mapping[tuple[str, Artifact], bytes] = dataclasses.field(repr=False)  # Less training's checkpoint.
    fingerprint: str

    @property
    def population(self) -> str:
        return next(iter(self.tasks.values())).population_name


def read_artifacts(bundle: Bundle) -> Artifacts:
    phases = [phase for phase in (layout.TRAINING, layout.EVALUATION) if bundle.has(_ODP, phase)]
    if not phases:
        raise InputError.of(
            "the bundle has no ODP plans to upload", "build it with odp among --targets", at=bundle.path
        )
    try:
        tasks = {phase: text_format.Parse(_read(bundle, phase, layout.ODP_TASK), Task()) for phase in phases}
    except (text_format.ParseError, UnicodeDecodeError):
        raise InputError.of(
            f"the bundle's {layout.ODP_TASK} is not a Task", "build it again", at=bundle.path
        ) from None
    files = {
        (phase, artifact): _read(bundle, phase, artifact.file)
        for phase in phases
        for artifact in ARTIFACTS
        if (phase, artifact) != (layout.TRAINING, CHECKPOINT)
    }
    return Artifacts(bundle, tasks, files, _fingerprint(bundle))


def fresh_checkpoint(bundle: Bundle) -> bytes:
    """A whole new training state. Two tasks that began from one checkpoint would share its secret."""
    from task_builder.bundle.contents import initial_weights, read_round
    from task_builder.runtime.round.checkpoints import ORIGIN, decode_checkpoint, encode_checkpoint
    from task_builder.runtime.round.runner import Runner

    built = decode_checkpoint(_read(bundle, layout.TRAINING, CHECKPOINT.file))
    origin = {name: value for name, value in built.items() if name == ORIGIN}
    with Runner(read_round(bundle, layout.TRAINING).self_drawing()) as runner:
        return encode_checkpoint(runner.initialize(initial_weights(bundle)) | origin)


def _read(bundle: Bundle, phase: str, file: str) -> bytes:
    return read_verified(bundle, f"{_ODP}/{phase}/{file}")


def _fingerprint(bundle: Bundle) -> str:
    """Of what decides the tasks. It leaves out the checkpoints, whose secrets differ in each build."""
    # Journals of format 1 bundles are filed under a hash that takes in the evaluation's checkpoint.
    phases = [layout.TRAINING, *[layout.EVALUATION] * (bundle.manifest.format_version > 1)]
    checkpoints = {f"{_ODP}/{phase}/{CHECKPOINT.file}" for phase in phases}
    if bundle.manifest.format_version > 2:
        checkpoints.add(f"{_ODP}/{layout.EVALUATION}/{layout.ODP_PLAN}")  # It may hold a secret too.
    files = {
        name: record
        for name, record in bundle.manifest.files.items()
        if name.partition("/")[0] in (_ODP, layout.ROUNDS, layout.MODEL) and name not in checkpoints
    }
    return listing_hash(files)


PLACEHOLDER = "{storage_path}"


@dataclasses.dataclass(frozen=True)
class Slot:
    phase: str
    artifact: Artifact
    place: Place

    @property
    def title(self) -> str:
        return f"the {self.phase} task's {self.artifact.title}"


def urls_in_spec(config: TaskConfig, phase: str) -> dict[Artifact, str]:
    learning = config.federated_learning
    urls = (learning.learning_process if phase == layout.TRAINING else learning.evaluation).artifact_building
    return {artifact: getattr(urls, artifact.spec_field) for artifact in ARTIFACTS}


def slots_in_spec(
    config: TaskConfig, phases: Iterable[str], storage_path: str | os.PathLike[str] | None
) -> list[Slot]:
    written = [(phase, *entry) for phase in phases for entry in urls_in_spec(config, phase).items()]
    if missing := [f"{phase} {artifact.spec_field}" for phase, artifact, url in written if not url]:
        message = f"--build_artifact_only needs URLs that the spec lacks: {', '.join(missing)}"
        raise InputError.of(message, "add them under artifact_building, and build again")
    has_placeholder = any(PLACEHOLDER in url for _, _, url in written)
    if has_placeholder and not storage_path:
        help = "give a folder or a gs:// URL for it with --storage_path"
        raise InputError.of(f"the spec's artifact_building URLs hold {PLACEHOLDER}", help)
    if storage_path and not has_placeholder:
        message = f"--storage_path would be ignored: no artifact_building URL in the spec holds {PLACEHOLDER}"
        raise InputError.of(message, "leave it out, or change the URLs and build again")
    root = os.fspath(storage_path or "").rstrip("/")
    slots = [
        Slot(phase, artifact, parse_place(url.replace(PLACEHOLDER, root))) for phase, artifact, url in written
    ]
    for slot in slots:
        if not isinstance(slot.place, BucketPath):
            check_outside_bundles(slot.place, slot.place, "place for the artifacts")
    return _in_order(slots)


def slots_in_replies(tasks: Mapping[str, Task], local_folders: tuple[Place, ...]) -> list[Slot]:
    """A server may name any gs:// URL, but a local path only inside one of `local_folders`."""
    slots = []
    try:
        for phase, task in tasks.items():
            for artifact in ARTIFACTS:
                urls = getattr(task, artifact.task_field)
                if not urls and (phase, artifact) != (layout.EVALUATION, CHECKPOINT):
                    raise InputError.of(f"the {phase} task has no {artifact.task_field}")
                slots += [Slot(phase, artifact, _named_by_server(url, local_folders)) for url in urls]
        return _in_order(slots)
    except InputError as fault:
        raise StuckError.of(f"the server's answer cannot be used: {fault.diagnostics[0].message}") from None


def _named_by_server(url: str, local_folders: tuple[Place, ...]) -> Place:
    place = parse_place(url)
    if not isinstance(place, BucketPath) and not (os.path.isabs(url) and is_under(place, local_folders)):
        help = "if it may write on this machine, name the folder with --storage_path"
        raise TaskBuilderError.of(f"the server asks for a file at the local path {printable(url)}", help)
    return place


def _in_order(slots: list[Slot]) -> list[Slot]:
    """The training task's server plan comes last of all, so training starts only when nothing is missing."""
    by_place: dict[Place, Slot] = {}
    for slot in slots:
        if isinstance(slot.place, BucketPath) and not slot.place.name:
            raise InputError.of(f"{slot.title} would go to {slot.place}, which is a whole bucket")
        if (other := by_place.setdefault(slot.place, slot)) != slot:
            raise InputError.of(f"{other.title} and {slot.title} would both go to {slot.place}")
    return sorted(by_place.values(), key=lambda s: (ARTIFACTS.index(s.artifact), s.phase == layout.TRAINING))
