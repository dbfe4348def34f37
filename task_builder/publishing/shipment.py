"""What an upload takes from a bundle."""

import dataclasses
import hashlib
from collections.abc import Mapping

from google.protobuf import text_format

from task_builder.bundle import layout
from task_builder.bundle.reading import Bundle
from task_builder.diagnostics import InputError, Location, error
from task_builder.proto.tasks_pb2 import Task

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
class Shipment:
    bundle: Bundle
    tasks: Mapping[str, Task]  # By phase, training first.
    files: Mapping[tuple[str, Artifact], bytes] = dataclasses.field(
        repr=False
    )  # Lacks the training checkpoint.
    fingerprint: str


def read_shipment(bundle: Bundle) -> Shipment:
    phases = [phase for phase in (layout.TRAINING, layout.EVALUATION) if bundle.has(_ODP, phase)]
    if not phases:
        raise _refusal(bundle, "the bundle has no ODP plans to upload", "build it with odp among --targets")
    try:
        tasks = {phase: text_format.Parse(_read(bundle, phase, layout.ODP_TASK), Task()) for phase in phases}
    except (text_format.ParseError, UnicodeDecodeError):
        raise _refusal(bundle, f"the bundle's {layout.ODP_TASK} is not a Task", "build it again") from None
    files = {
        (phase, artifact): _read(bundle, phase, artifact.file)
        for phase in phases
        for artifact in ARTIFACTS
        if (phase, artifact) != (layout.TRAINING, CHECKPOINT)
    }
    return Shipment(bundle, tasks, files, _fingerprint(bundle))


def fresh_checkpoint(bundle: Bundle) -> bytes:
    """A whole new training state. Two tasks that began from one checkpoint would share their noise."""
    from task_builder.bundle.contents import initial_weights, read_round
    from task_builder.runtime.checkpoints import encode_checkpoint
    from task_builder.runtime.runner import Runner

    with Runner(read_round(bundle, layout.TRAINING)) as runner:
        return encode_checkpoint(runner.initialize(initial_weights(bundle)))


def _read(bundle: Bundle, phase: str, file: str) -> bytes:
    name = f"{_ODP}/{phase}/{file}"
    if record := bundle.manifest.files.get(name):
        data = (bundle.path / name).read_bytes()
        if hashlib.sha256(data).hexdigest() == record.sha256:  # A build may have replaced the bundle by now.
            return data
    raise _refusal(bundle, f"{name} is not the file that the manifest lists", "build the bundle again")


def _fingerprint(bundle: Bundle) -> str:
    """Of what decides the tasks. It leaves out the build's own seeds, which are never uploaded."""
    lines = (
        f"{record.sha256} {name}\n"
        for name, record in sorted(bundle.manifest.files.items())
        if name.partition("/")[0] in (_ODP, layout.ROUNDS, layout.MODEL)
        and name != f"{_ODP}/{layout.TRAINING}/{CHECKPOINT.file}"
    )
    return hashlib.sha256("".join(lines).encode()).hexdigest()


def _refusal(bundle: Bundle, message: str, help: str) -> InputError:
    return InputError(error(message, help, location=Location(str(bundle.path))))
