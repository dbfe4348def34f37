"""What the report says of the noise in the trained model, and of whether it outweighs the updates."""

import math

from task_builder.privacy.plan import Unit
from task_builder.proto import spec_pb2
from task_builder.proto.report_pb2 import TaskReport
from task_builder.report.render.blocks import Bullets, Paragraph, Section, counted
from task_builder.report.statement.verdict import unit_of
from task_builder.targets import targets_named


def rounded_count(count: float) -> str:
    count = float(f"{math.floor(count):.3g}") if count < 1e12 else count
    if count >= 1e12:
        return "a trillion or more"
    for size, word in ((1e9, "billion"), (1e6, "million")):
        if count >= size:
            return f"{count / size:.3g} {word}"
    return f"{count:,.0f}"


def noise_line(report: TaskReport) -> str:
    figures, applied = report.privacy.noise, report.applied_algorithms
    if not figures.HasField("model_stddev"):
        return ""
    optimizers = [applied.server_optimizer, *[applied.client_optimizer] * unit_of(report).within_a_site]
    place = "each weight of the final model"
    if any(each != spec_pb2.Optimizer.SGD for each in optimizers):
        place = "each weight's total update, before the optimizer scales it"
    if report.privacy.mechanism.HasField("clipped_count_stddev"):
        place += ", at the initial clip norm"
    line = f"A standard deviation of {figures.model_stddev:.3g} on {place}."
    if report.HasField("model") or figures.most_parameters >= 1e12:
        return line
    return f"{line} It outweighs the updates in a model of over {rounded_count(figures.most_parameters)} parameters."


def too_much_noise(report: TaskReport) -> Section:
    """A note and not a warning: it is about accuracy, and `--strict` is about the spec and its guarantee."""
    title, privacy = "Note: the noise will swamp this model", report.privacy
    size, most = report.model.trainable_parameters, privacy.noise.most_parameters
    if not privacy.noise.HasField("most_parameters") or size <= most:
        return Section(title, [])
    times = math.sqrt(size / most) if most else math.inf
    text = (
        f"Over its {counted(size, 'trainable parameter')}, the noise in the final model is {times:,.1f} times as "
        "large as all that the clipped updates can add. Expect it to learn little. Another clip norm or learning "
        "rate does not change that. The ways out:"
    )
    ways = [
        "Raise the report goal. `build_task plan` shows what the population allows, and the best separation.",
        "Raise dp_target_epsilon.",
        "Train fewer parameters: freeze layers, use LoRA, or choose a smaller model.",
    ]
    if unit_of(report).within_a_site:
        ways[0] = f"Raise batch_size, or add sites or {unit_of(report).plural}."
    elif report.task.report_goal < 100 or any(
        Unit.RECORD in each.protects for each in targets_named(report.task.targets)
    ):
        ways.insert(0, "If the participants are sites, protect each record instead, with `unit: RECORD`.")
    return Section(title, [Paragraph(text), Bullets(ways)])
