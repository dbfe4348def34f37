"""Answers one request, in a process that exits afterwards."""

import contextlib
import os
import pathlib
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence

from google.protobuf.message import DecodeError, Message

import task_builder
from task_builder.api.build import build
from task_builder.api.check import Options
from task_builder.api.fetching import MAX_MODEL_BYTES, fetched_model
from task_builder.api.spending import objections
from task_builder.bundle import layout
from task_builder.bundle.reading import Bundle
from task_builder.models.screening import refuse_unsafe_model
from task_builder.proto.service_pb2 import BuildTaskRequest, BuildTaskResponse, ErrorInfo, TaskGroup
from task_builder.proto.spec_pb2 import TaskConfig, TaskMode
from task_builder.proto.tasks_pb2 import Task
from task_builder.report.statement.assembling import diagnostic_entry
from task_builder.support.diagnostics import InputError, TaskBuilderError, error, printable
from task_builder.support.storage.places import BucketPath, Place, is_under, parse_place
from task_builder.targets.odp.service.jobs import CLIENT_HAS_GONE, Job, Route, Settings, failed
from task_builder.targets.odp.service.unpacking import unpack_model
from task_builder.targets.odp.upload.artifacts import read_artifacts, slots_in_spec, urls_in_spec
from task_builder.targets.odp.upload.delivery import Delivery, check_tasks
from task_builder.targets.odp.upload.journal import StuckError, locked_journal
from task_builder.targets.odp.upload.population import BlockedError
from task_builder.targets.odp.upload.task_server import TaskServer, TaskServerError

_UNPACKED_PER_REQUEST_BYTE = 4


def allowed_place(what: str, url: str, prefixes: Sequence[str]) -> Place:
    """The refusal is the same whether or not the path exists."""
    if "://" in url or os.path.isabs(url):
        place = parse_place(url)
        if is_under(place, tuple(map(parse_place, prefixes))):
            return place
    raise InputError.of(
        f'{what} "{printable(url[:500])}" is outside the places that this server allows',
        "give a full gs:// URL or absolute path, with no {storage_path}, under a prefix that its operator allows",
    )


class Redactor:
    """Replaces the server's paths and addresses in text that goes to a client."""

    def __init__(self, names: Mapping[str, str]) -> None:
        installed = (pathlib.Path(task_builder.__file__).parent, sys.prefix, sys.base_prefix)
        self._names = {f"{folder}/": "" for folder in installed if len(str(folder)) > 1} | dict(names)

    def add(self, secret: object, shown: str) -> None:
        self._names[str(secret)] = shown

    def text(self, text: str) -> str:
        for secret in sorted(self._names, key=len, reverse=True):
            text = text.replace(secret, self._names[secret])
        return text.encode(errors="replace").decode()

    def message(self, message: Message) -> None:
        for field, value in message.ListFields():
            if isinstance(value, str):
                setattr(message, field.name, self.text(value))
            elif field.message_type:
                for part in [value] if isinstance(value, Message) else value:
                    self.message(part)


def answer(job: Job, settings: Settings) -> None:
    try:
        request = BuildTaskRequest.FromString(job.request.read_bytes())
    except DecodeError:
        request = BuildTaskRequest()
    if not request.HasField("task_config"):
        message = "the body is not a BuildTaskRequest with a task_config"
        job.write_answer(400, failed(ErrorInfo.INVALID_REQUEST, message))
        return

    redactor, bundle = Redactor({f"{job.folder}/": "", str(job.folder.parent): ""}), None
    try:
        server = _task_server(job, settings, redactor)
        bundle = _build(job, request, settings, redactor)
        _check_guarantee(bundle, request)
        response = BuildTaskResponse(task_group=_deliver(job, bundle, request.task_config, server, settings))
    except TaskBuilderError as failure:
        response = failed(_kind_of(failure), redactor.text(str(failure)))
    except Exception as failure:
        traceback.print_exc()  # For the operator, with --verbose.
        response = failed(
            ErrorInfo.ARTIFACT_BUILDING_ERROR, f"the build failed with {type(failure).__name__}"
        )
    if bundle:
        response.task_report.CopyFrom(bundle.report)
        redactor.message(response.task_report)
    job.write_answer(200, response)


def _stop_if_abandoned(job: Job) -> None:
    if job.abandoned.exists():
        raise TaskBuilderError.of(f"the build was stopped: {CLIENT_HAS_GONE}")


def _kind_of(failure: TaskBuilderError) -> ErrorInfo.Type:
    if isinstance(failure, TaskServerError | StuckError | BlockedError):
        return ErrorInfo.TASK_MANAGEMENT_ERROR
    return ErrorInfo.INVALID_REQUEST if isinstance(failure, InputError) else ErrorInfo.ARTIFACT_BUILDING_ERROR


def _task_server(job: Job, settings: Settings, redactor: Redactor) -> TaskServer | None:
    if job.route is Route.ARTIFACTS:
        return None
    if not settings.task_management_server:
        help = f"ask for {Route.ARTIFACTS}, or have it started with --task_management_server"
        raise TaskServerError(error("this server has no task management server to create tasks on", help))
    server = TaskServer(settings.task_management_server)
    redactor.add(server.url, "the task management server")
    return server


def _build(job: Job, request: BuildTaskRequest, settings: Settings, redactor: Redactor) -> Bundle:
    config, flags = request.task_config, request.flags
    if config.data.statistics:
        raise InputError.of(
            "data.statistics names a local file, which the service does not read", "remove it"
        )
    if config.differential_privacy.HasField("secure_aggregation"):  # Before its key's file is read.
        raise InputError.of(
            "secure_aggregation is for the edge target, and this service builds for ODP", "remove it"
        )
    if config.differential_privacy.earlier_tasks:
        help = (
            "build from the model that `build_task export` wrote, which carries its record, or build locally"
        )
        raise InputError.of("earlier_tasks names local files, which the service does not read", help)
    if job.route is Route.ARTIFACTS:
        unbuilt = {TaskMode.EVAL_ONLY: layout.TRAINING, TaskMode.TRAINING_AND_EVAL: None}
        for phase in {layout.TRAINING, layout.EVALUATION} - {unbuilt.get(config.mode, layout.EVALUATION)}:
            for url in filter(None, urls_in_spec(config, phase).values()):
                redactor.add(allowed_place("the artifact URL", url, settings.artifact_prefixes), url)
    options = Options(
        targets=["odp"],
        skip_dp_check=flags.skip_dp_check,
        skip_dp_aggregator=flags.skip_dp_aggregator,
        skip_flex_ops_check=flags.skip_flex_ops_check,
        build_artifact_only=job.route is Route.ARTIFACTS,
    )
    with _model(job, request, settings, redactor) as model:
        refuse_unsafe_model(model)
        return build(
            config,
            options,
            model=model,
            output_dir=job.folder / "bundle",
            progress=lambda stage: _stop_if_abandoned(job),
        )


@contextlib.contextmanager
def _model(
    job: Job, request: BuildTaskRequest, settings: Settings, redactor: Redactor
) -> Iterator[pathlib.Path]:
    if request.saved_model.HasField("inline_resource"):
        limit = min(_UNPACKED_PER_REQUEST_BYTE * settings.max_request_mib << 20, MAX_MODEL_BYTES)
        model = unpack_model(request.saved_model.inline_resource.data, job.folder / "inline", limit)
        redactor.add(model, "inline_resource")
        yield model
        return
    if not (uri := request.saved_model.uri or request.task_config.model.path):
        raise InputError.of("the request has no model", "set saved_model.uri or saved_model.inline_resource")
    place = allowed_place("the model", uri, settings.model_prefixes)
    with (
        fetched_model(str(place)) if isinstance(place, BucketPath) else contextlib.nullcontext(place) as model
    ):
        redactor.add(model, uri)
        yield model


def _check_guarantee(bundle: Bundle, request: BuildTaskRequest) -> None:
    """As `upload` does. Either of the request's flags is its consent to a weak guarantee."""
    if request.flags.skip_dp_check or request.flags.skip_dp_aggregator:
        return
    if found := list(objections(bundle, "odp")):
        raise InputError(
            *(error(each.message, f"{each.help}. To upload it as it is, set skip_dp_check") for each in found)
        )


def _deliver(
    job: Job, bundle: Bundle, config: TaskConfig, server: TaskServer | None, settings: Settings
) -> TaskGroup:
    """Each request is an upload of its own."""
    artifacts = read_artifacts(bundle)
    with locked_journal(job.journal) as journal:

        def progress(stage: str) -> None:
            # A task that is left empty blocks its population for good, so once one exists the upload goes on.
            if server and not journal.record.tasks:
                _stop_if_abandoned(job)

        _stop_if_abandoned(job)
        delivery = Delivery(artifacts, journal, progress)
        if server:
            bundle.report.diagnostics.extend(map(diagnostic_entry, check_tasks(artifacts)))
            places = map(parse_place, settings.artifact_prefixes)
            delivery.to_server(server, tuple(place for place in places if isinstance(place, pathlib.Path)))
            tasks = journal.record.tasks
        else:
            slots = slots_in_spec(config, artifacts.tasks, None)
            tasks = {
                phase: Task.FromString(task.SerializeToString()) for phase, task in artifacts.tasks.items()
            }
            for slot in slots:  # Again, since it is these places, resolved just now, that are written.
                allowed_place("the artifact URL", str(slot.place), settings.artifact_prefixes)
                url = urls_in_spec(config, slot.phase)[slot.artifact]
                getattr(tasks[slot.phase], slot.artifact.task_field).append(url)
            delivery.to_slots(slots, replace=True)
    return TaskGroup(training_task=tasks.get(layout.TRAINING), eval_task=tasks.get(layout.EVALUATION))
