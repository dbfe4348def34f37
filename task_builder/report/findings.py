"""The report's account of the model, and of what the audit saw travel."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from task_builder.audit.traffic import Traffic
from task_builder.proto.report_pb2 import TaskReport
from task_builder.task import Training

if TYPE_CHECKING:
    from task_builder.models.model import Model

# By the first part of an upload's name.
_UNNOISED = {
    "metrics": "Training metrics (the loss, the number of examples and of devices with non-finite results, "
    "and each requested metric) leave devices without noise.",
    "zeroed_updates": "The count of updates that were zeroed leaves devices without noise.",
    "model_update": "The model update itself leaves devices without clipping or noise.",
    "devices": "The number of devices in each round is released without noise.",
}


def unnoised_values(traffic: Traffic) -> list[str]:
    """In plain words, each aggregation that the audit found without noise."""
    names = (value.name for value in traffic.aggregations if not value.noised)
    words = (_UNNOISED.get(name.split("/")[1], f"{name} leaves devices without noise.") for name in names)
    return list(dict.fromkeys(words))


def expected_unnoised_values(training: Training) -> list[str]:
    """What `unnoised_values` will say once the round is compiled."""
    if training.release_only_noised_values:
        return []
    unprotected = [] if training.privacy else ["model_update", "devices"]
    return [_UNNOISED[name] for name in ("metrics", *unprotected, "zeroed_updates")]


def traffic_entry(traffic: Traffic) -> TaskReport.Traffic:
    return TaskReport.Traffic(
        broadcasts=[
            TaskReport.Transfer(name=value.name, dtype=value.dtype, shape=value.shape, bytes=value.bytes)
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
        bytes_down=sum(value.bytes for value in traffic.broadcasts),
        bytes_up=sum(value.bytes for value in traffic.aggregations),
    )


def model_entry(model: "Model") -> TaskReport.ModelSummary:
    return TaskReport.ModelSummary(
        kind=model.kind,
        trainable_parameters=sum(weight.size for weight in model.trainable),
        non_trainable_parameters=sum(weight.size for weight in model.non_trainable),
        loss=model.loss_name,
    )


def schema_entries(model: "Model") -> Iterable[TaskReport.Feature]:
    for feature in model.schema.features:
        yield TaskReport.Feature(
            name=feature.name,
            stored_as=feature.stored_as,
            dtype=feature.dtype,
            shape=feature.shape,
            is_label=feature is model.schema.label,
        )
