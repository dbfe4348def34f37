"""Decides which of a spec's metrics fit the model."""

from collections.abc import Iterable, Mapping

from task_builder.frontend.metrics import METRICS, MetricChoice
from task_builder.models.metrics import formulas
from task_builder.models.metrics.formulas import Metric
from task_builder.models.metrics.outputs import MisfitError, Outputs
from task_builder.models.model import Model


def fit_metrics(
    choices: Iterable[MetricChoice], model: Model
) -> tuple[tuple[Metric, ...], Mapping[MetricChoice, str]]:
    """Returns the metrics that fit, in order and each once, and the reason for each of the others."""
    distinct = dict.fromkeys(choices)
    try:
        outputs = Outputs(model)
    except MisfitError as reason:
        return (), dict.fromkeys(distinct, str(reason))
    accepted, rejected = [], {}
    for choice in distinct:
        try:
            _check_ranges(choice, outputs.width)
            accepted.append(getattr(formulas, METRICS[choice.name].formula)(choice, outputs))
        except MisfitError as reason:
            rejected[choice] = str(reason)
    return tuple(accepted), rejected


def _check_ranges(choice: MetricChoice, width: int) -> None:
    if width == 1 and (choice.class_id or choice.top_k):
        raise MisfitError(
            "class_id and top_k choose among several outputs, but the model has one; remove them"
        )
    if choice.class_id is not None and choice.class_id >= width:
        raise MisfitError(f"class_id is {choice.class_id}, but the model's classes are 0 to {width - 1}")
    if choice.top_k is not None and choice.top_k > width:
        raise MisfitError(f"top_k is {choice.top_k}, but the model has only {width} classes")
