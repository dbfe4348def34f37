"""Puts the TaskReport together from the resolved task and from what the compiler found."""

import struct
from collections.abc import Iterable, Mapping, Sequence

from google.protobuf import json_format

from task_builder.diagnostics import Diagnostic, Location
from task_builder.proto.privacy_report_pb2 import PrivacyReport
from task_builder.proto.report_pb2 import TaskReport
from task_builder.task import Algorithm, Task


def base_report(task: Task, targets: Sequence[str], privacy: PrivacyReport) -> TaskReport:
    """The part that needs no model."""
    training = task.built_training
    phase = training or task.evaluation
    assert phase is not None
    report = TaskReport(
        task=TaskReport.Summary(
            population_name=task.population_name,
            mode=task.mode.name,
            rounds=task.rounds,
            report_goal=phase.cohort.report_goal,
            max_aggregation_size=phase.cohort.max_aggregation_size,
            targets=targets,
        ),
        privacy=privacy,
    )
    if training:
        steps_locally = training.algorithm is not Algorithm.FED_SGD
        report.applied_algorithms.CopyFrom(
            TaskReport.AppliedAlgorithms(
                learning_algo=training.algorithm.name,
                client_optimizer=training.client_optimizer.name if steps_locally else None,
                server_optimizer=training.server_optimizer.name,
                dp_aggregator=training.privacy.mechanism.name if training.privacy else None,
            )
        )
        figures = report.dp_hyperparameters
        figures.num_training_rounds = task.rounds
        if plan := training.privacy:
            figures.dp_epsilon = _float32_at_least(plan.epsilon)
            figures.dp_delta = _float32_at_least(plan.request.delta)
            figures.noise_multiplier, figures.dp_clip_norm = plan.noise_multiplier, plan.request.clip_norm
    return report


def _float32_at_least(value: float) -> float:
    rounded = TaskReport.DpHyperparameters(dp_epsilon=value).dp_epsilon
    if rounded >= value:
        return rounded
    (bits,) = struct.unpack("<I", struct.pack("<f", rounded))
    return struct.unpack("<f", struct.pack("<I", bits + 1))[0]


def metric_results(accepted: Iterable[str], rejected: Mapping[str, str]) -> TaskReport.MetricResults:
    return TaskReport.MetricResults(
        accepted_metrics=", ".join(accepted),
        rejected_metrics=", ".join(rejected),
        rejections=[
            TaskReport.MetricResults.Rejection(name=n, reason=reason) for n, reason in rejected.items()
        ],
    )


def diagnostic_entry(diagnostic: Diagnostic) -> TaskReport.Diagnostic:
    place = diagnostic.location or Location("")
    return TaskReport.Diagnostic(
        severity=diagnostic.severity,
        message=diagnostic.message,
        help=diagnostic.help,
        field=diagnostic.field,
        file=place.file,
        line=place.line,
        column=place.column,
        source_line="" if place.caret else place.source_line,
    )


def to_json(report: TaskReport) -> str:
    # The type stubs are for a later protobuf, which renamed the last argument.
    text = json_format.MessageToJson(  # type: ignore[call-arg]
        report, preserving_proto_field_name=True, ensure_ascii=False, including_default_value_fields=True
    )
    return text + "\n"
