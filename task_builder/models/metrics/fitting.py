"""Decides which of a spec's metrics fit the model."""

import dataclasses
from collections.abc import Iterable, Mapping

from task_builder.models.metrics import formulas
from task_builder.models.metrics.formulas import Metric
from task_builder.models.metrics.outputs import MisfitError, Outputs
from task_builder.models.model import Model
from task_builder.spec.metrics import LOSS, METRICS, MetricChoice
from task_builder.support.diagnostics import InputError, choice_help, quoted


def fit_metrics(
    choices: Iterable[MetricChoice], model: Model
) -> tuple[tuple[Metric, ...], Mapping[MetricChoice, str]]:
    """Returns the metrics that fit, in order and each once, and the reason for each of the others.

    Each of several outputs also reports its loss.
    """
    accepted: dict[MetricChoice, Metric] = {}
    for index, output in enumerate(model.outputs if len(model.outputs) > 1 else ()):
        choice = MetricChoice(LOSS, LOSS).of_output(output.name)
        accepted[choice] = dataclasses.replace(formulas.loss(choice, output), output=index)
    rejected = {}
    for choice in dict.fromkeys(choices):
        try:
            accepted |= {metric.choice: metric for metric in _fitted(choice, model)}
        except MisfitError as reason:
            rejected[choice] = str(reason)
    keys = [choice.key for choice in accepted]
    if twice := [key for key in keys if keys.count(key) > 1]:
        message = f"two of the model's outputs would both report a metric named {twice[0]}"
        raise InputError.of(message, "give them names that differ in their ASCII letters or digits")
    return tuple(accepted.values()), rejected


def _fitted(choice: MetricChoice, model: Model) -> list[Metric]:
    names = [output.name for output in model.outputs]
    if choice.output and choice.output not in names:
        way_out = choice_help(choice.output, names) if names[0] else "it has only one, so remove `output`"
        raise MisfitError(f"the model has no output {quoted(choice.output)} with a loss; {way_out}")
    found, reasons = [], []
    for index, output in enumerate(model.outputs):
        if choice.output in ("", output.name):
            own = choice if choice.output else choice.of_output(output.name)
            try:
                outputs = Outputs(output)
                _check_ranges(own, outputs.width)
                metric = getattr(formulas, METRICS[own.name].formula)(own, outputs)
                found.append(dataclasses.replace(metric, output=index))
            except MisfitError as reason:
                reasons.append(f"for {quoted(output.name)}, {reason}" if output.name else str(reason))
    if not found:
        raise MisfitError("; ".join(reasons))
    return found


def _check_ranges(choice: MetricChoice, width: int) -> None:
    if width == 1 and (choice.class_id or choice.top_k):
        raise MisfitError(
            "class_id and top_k choose among several outputs, but the model has one; remove them"
        )
    if choice.class_id is not None and choice.class_id >= width:
        raise MisfitError(f"class_id is {choice.class_id}, but the model's classes are 0 to {width - 1}")
    if choice.top_k is not None and choice.top_k > width:
        raise MisfitError(f"top_k is {choice.top_k}, but the model has only {width} classes")
