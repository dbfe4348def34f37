"""Writes the four files of each ODP task."""

import dataclasses
import itertools
import json
import pathlib

from google.protobuf import text_format

from task_builder.bundle import layout
from task_builder.compiler.phases import Compiled, Emitted
from task_builder.proto import plan_pb2, spec_pb2, tasks_pb2
from task_builder.proto.report_pb2 import TaskReport
from task_builder.runtime.files import write_private
from task_builder.runtime.round.checkpoints import ORIGIN, Origin, encode_checkpoint
from task_builder.runtime.round.graphs import Port, Role, with_role
from task_builder.runtime.round.runner import Runner
from task_builder.spec.resolve.phases import TRAINING_WEIGHT
from task_builder.spec.task import Cohort, Evaluation, Task, Training
from task_builder.support.diagnostics import Diagnostic, InputError, Severity
from task_builder.targets.odp import limits, server_v1, server_v2
from task_builder.targets.odp.android import AndroidCheck, check_android
from task_builder.targets.odp.flatbuffer import INPUT_PATH, OUTPUT_PATH, TARGET, TOKEN, build_flatbuffer
from task_builder.targets.odp.phone import try_on_device
from task_builder.targets.odp.server_graph import (
    full_metric_name,
    metric_name,
    tensor_spec,
    with_constant_state,
)

_MAX_CLIENT_VERSION = "999999999"

Policy = tasks_pb2.TrainingInfo.Policy


def emit(compiled: Compiled, folder: pathlib.Path) -> Emitted:
    origin = Origin([json.loads(folder.with_name(layout.PRIVACY_RECORD).read_bytes())])
    checks, warnings = zip(
        *(_emit_phase(compiled, name, folder / name, origin) for name in compiled.phases), strict=True
    )
    android = TaskReport.Android(
        min_client_version=max((check.min_client_version for check in checks), key=int),
        tensorflow_ops=sorted({op for check in checks for op in check.ops}),
        unsupported_ops=sorted({op for check in checks for op in check.unsupported}),
    )
    shortened = [
        TaskReport.MetricResults.Shortening(name=full_metric_name(port), odp_name=metric_name(port))
        for phase in compiled.phases.values()
        for port in phase.round.metrics
        if metric_name(port) != full_metric_name(port)
    ]
    report = TaskReport(android=android, metric_results=TaskReport.MetricResults(shortened=shortened))
    return Emitted(tuple(dict.fromkeys(itertools.chain(*warnings))), report)


def _emit_phase(
    compiled: Compiled, name: str, folder: pathlib.Path, origin: Origin
) -> tuple[AndroidCheck, list[Diagnostic]]:
    task, round_ = compiled.task, compiled.phases[name].round.self_drawing()
    settings = task.training if name == layout.TRAINING else task.evaluation
    assert settings is not None
    selector = plan_pb2.ExampleSelector(collection_uri=settings.cohort.example_selector_uri)
    program = build_flatbuffer(round_.client, selector.SerializeToString())
    check = check_android(program)
    if check.diagnostics and not compiled.skip_flex_ops_check:
        raise InputError(*check.diagnostics)
    warnings = [dataclasses.replace(skipped, severity=Severity.WARNING) for skipped in check.diagnostics]
    with Runner(round_) as runner:
        state = runner.initialize(compiled.weights)
        warnings += try_on_device(program.flatbuffer, runner, state, task.batch_size)
        if name == next(iter(compiled.phases)):  # An evaluation beside it gets the same weights.
            warnings += limits.check_download(len(encode_checkpoint(runner.broadcast(state))))

    # An evaluation may run on any task's checkpoints, so its plan itself holds the rest of its state, with the secret.
    has_secret = name == layout.EVALUATION and task.plan_with_noised_metrics
    if has_secret:
        round_ = with_constant_state(round_, state)
    client_plan = plan_pb2.ClientOnlyPlan(phase=_client_phase(selector), tflite_graph=program.flatbuffer)
    # The server only runs these graphs, so they hand the task's name on from each checkpoint to the next. An
    # evaluation saves none, and may be given an earlier release's.
    carried = [Port(ORIGIN, "", "string", ())] if name == layout.TRAINING else []
    plan = (server_v2 if task.use_daf else server_v1).server_plan(round_, carried)
    plan.version, plan.client_tflite_graph_bytes = 1, program.flatbuffer
    plan.phase[0].client_phase.CopyFrom(client_plan.phase)
    if isinstance(settings, Training):
        updates = with_role(round_.client.outputs, Role.UPDATE)
        limits.check_bands(task, max(port.fixed_shape[0] for port in updates))
        message = training_task(task, settings, check.min_client_version)
    else:
        message = evaluation_task(task, settings, check.min_client_version)

    folder.mkdir(parents=True)
    (folder / layout.ODP_TASK).write_text(text_format.MessageToString(message), encoding="utf-8")
    write = write_private if has_secret else pathlib.Path.write_bytes
    write(folder / layout.ODP_PLAN, plan.SerializeToString(deterministic=True))
    (folder / layout.ODP_CLIENT_PLAN).write_bytes(client_plan.SerializeToString(deterministic=True))
    write_private(folder / layout.ODP_CHECKPOINT, encode_checkpoint(state | origin.tensors()))
    return check, warnings


def _client_phase(selector: plan_pb2.ExampleSelector) -> plan_pb2.ClientPhase:
    return plan_pb2.ClientPhase(
        tensorflow_spec=plan_pb2.TensorflowSpec(
            dataset_token_tensor_name=TOKEN,
            input_tensor_specs=[tensor_spec(INPUT_PATH), tensor_spec(OUTPUT_PATH)],
            target_node_names=[TARGET],
            example_selector=selector,
        ),
        federated_compute=plan_pb2.ClientPhase.Router(
            input_filepath_tensor_name=INPUT_PATH, output_filepath_tensor_name=OUTPUT_PATH
        ),
    )


def training_task(task: Task, training: Training, min_client_version: str) -> tasks_pb2.Task:
    message = _task(task, training.cohort, min_client_version, TRAINING_WEIGHT)
    separation = spec_pb2.MinimumSeparationPolicy(
        current_index=task.separation_index, minimum_separation=task.minimum_separation
    )
    availability = spec_pb2.DataAvailabilityPolicy(min_example_count=task.min_example_count)
    message.info.training_info.eligibility_task_info.eligibility_policies.extend(
        [
            Policy(id="min_sep_policy", min_sep_policy=separation),
            Policy(id="data_availability_policy", data_availability_policy=availability),
        ]
    )
    return message


def evaluation_task(task: Task, evaluation: Evaluation, min_client_version: str) -> tasks_pb2.Task:
    message = _task(task, evaluation.cohort, min_client_version, evaluation.traffic_weight)
    if (plan := task.plan_with_noised_metrics) and plan.request.metrics:
        # The server evaluates any checkpoint that qualifies, again and again, until it has done this many.
        message.total_iteration = plan.request.metrics.evaluations
    info = message.info.evaluation_info
    info.training_population_name = evaluation.source_population
    info.training_task_id = evaluation.source_task_id
    if evaluation.every_rounds:
        info.check_point_selector.iteration_selector.size = evaluation.every_rounds
    elif evaluation.every_hours:
        info.check_point_selector.duration_selector.hours = evaluation.every_hours
    return message


def _task(task: Task, cohort: Cohort, min_client_version: str, traffic_weight: int) -> tasks_pb2.Task:
    return tasks_pb2.Task(
        population_name=task.population_name,
        total_iteration=task.rounds,
        min_aggregation_size=cohort.report_goal,
        max_aggregation_size=cohort.max_aggregation_size,
        min_client_version=min_client_version,
        max_client_version=_MAX_CLIENT_VERSION,
        info=tasks_pb2.TaskInfo(traffic_weight=traffic_weight),
    )
