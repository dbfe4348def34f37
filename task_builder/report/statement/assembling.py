"""Puts the TaskReport together from the resolved task and from what the compiler found."""

import json
import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from google.protobuf import json_format

from task_builder.proto.privacy_report_pb2 import PrivacyReport
from task_builder.proto.report_pb2 import TaskReport
from task_builder.report.statement.columns import column_entries
from task_builder.runtime.round.graphs import Role
from task_builder.runtime.schema import ExampleSchema
from task_builder.spec.task import Algorithm, Task, Training
from task_builder.support.diagnostics import Diagnostic, Location, first_few
from task_builder.targets.target import Target

if TYPE_CHECKING:
    from task_builder.compiler.verify.traffic import Traffic
    from task_builder.models.model import Model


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
            label_column=task.data.label_column,
            client_column=task.data.client_column,
            person_column=task.data.person_column,
        ),
        privacy=privacy,
        columns=column_entries(task),
    )
    if training and not task.tally:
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
    """Also as JSON writes it, with the fewest digits that give the same float32."""
    figures = TaskReport.DpHyperparameters(dp_epsilon=value)
    while min(figures.dp_epsilon, float(json_format.MessageToDict(figures)["dpEpsilon"])) < value:
        (bits,) = struct.unpack("<I", struct.pack("<f", figures.dp_epsilon))
        figures.dp_epsilon = struct.unpack("<f", struct.pack("<I", bits + 1))[0]
    return figures.dp_epsilon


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
    with_defaults = True  # Given by position, because protobuf 5 renamed it.
    fields = json_format.MessageToDict(report, with_defaults, preserving_proto_field_name=True)
    return json.dumps(fields, indent=2, ensure_ascii=False) + "\n"


_UNNOISED = {
    Role.STATISTIC: "Training metrics (the loss, the number of examples and of devices with non-finite results, "
    "and each requested metric) leave devices without noise.",
    Role.ZEROED_COUNT: "The count of updates that were zeroed leaves devices without noise.",
    Role.UPDATE: "The model update itself leaves devices without clipping or noise.",
    Role.DEVICE_COUNT: "The number of devices in each round is released without noise.",
}


def unnoised_values(traffic: "Traffic") -> list[str]:
    """In plain words, each aggregation that the audit found without noise."""
    exact = (value for value in traffic.aggregations if not value.noised)
    words = (_UNNOISED.get(value.role, f"{value.name} leaves devices without noise.") for value in exact)
    return list(dict.fromkeys(words))


def fitted_to_data(parts: Sequence[str]) -> str:
    """`parts` are a model's, such as "the vocabulary of the layer 'words'"."""
    return (
        f"These hold nothing from private data, as the spec declares with adapted_to_public_data: {first_few(parts)}. "
        "Every participant can read them."
    )


def expected_unnoised_values(training: Training) -> list[str]:
    """What `unnoised_values` will say once the round is compiled."""
    if not training.sends_exact_values:
        return []
    unprotected = [] if training.privacy else [Role.UPDATE, Role.DEVICE_COUNT]
    return [_UNNOISED[role] for role in (Role.STATISTIC, *unprotected, Role.ZEROED_COUNT)]


def traffic_entry(traffic: "Traffic", targets: Sequence[Target]) -> TaskReport.Traffic:
    keep_weights = [
        target.keeps_frozen_weights for target in targets if target.server or target.keeps_frozen_weights
    ]
    once = {
        value.name
        for value in traffic.broadcasts
        if value.role is Role.FROZEN_WEIGHTS and keep_weights and all(keep_weights)
    }
    return TaskReport.Traffic(
        broadcasts=[
            TaskReport.Transfer(
                name=value.name,
                dtype=value.dtype,
                shape=value.shape,
                bytes=value.bytes,
                sent_once=value.name in once,
            )
            for value in traffic.broadcasts
        ],
        aggregations=[
            TaskReport.Aggregation(
                name=value.name,
                dtype=value.dtype,
                shape=value.shape,
                bytes=value.bytes,
                method="secure sum" if value.secure else "plain sum",
                clipped=value.clipped,
                noised=value.noised,
                reaches=value.reaches,
            )
            for value in traffic.aggregations
        ],
        bytes_down=sum(value.bytes for value in traffic.broadcasts if value.name not in once),
        bytes_up=sum(value.bytes for value in traffic.aggregations),
    )


def model_entry(model: "Model") -> TaskReport.ModelSummary:
    return TaskReport.ModelSummary(
        kind=model.kind,
        trainable_parameters=sum(weight.size for weight in model.trainable),
        non_trainable_parameters=sum(weight.size for weight in model.non_trainable),
        loss=model.loss_name,
    )


def schema_entries(schema: ExampleSchema) -> Iterable[TaskReport.Feature]:
    for feature in schema.features:
        yield TaskReport.Feature(
            name=feature.name,
            stored_as=feature.stored_as,
            dtype=feature.dtype,
            shape=feature.shape,
            is_label=feature in schema.labels,
            is_weight=feature == schema.weight,
            is_person=feature == schema.person,
        )
