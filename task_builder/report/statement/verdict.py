"""What a reader must see first: whether the guarantee can be relied on, and its figures."""

import dataclasses
import enum

from task_builder.privacy.figures import at_most, exactly
from task_builder.privacy.history import (
    ADAPTED,
    DELTA,
    EARLIER_TASKS,
    EXACT_METRICS,
    FORMAT,
    PUBLIC_DATA_TASKS,
    SAMPLING,
)
from task_builder.privacy.plan import Unit
from task_builder.proto.privacy_report_pb2 import PrivacyReport
from task_builder.proto.report_pb2 import TaskReport
from task_builder.proto.spec_pb2 import TaskMode
from task_builder.spec.resolve.privacy import DEFAULT_EPSILON


class Tone(enum.StrEnum):
    PASS = "pass"
    CAUTION = "caution"
    FAIL = "fail"
    NONE = "none"


@dataclasses.dataclass(frozen=True)
class Figure:
    label: str
    value: str
    alarming: bool = False


@dataclasses.dataclass(frozen=True)
class Verdict:
    tone: Tone
    headline: str
    summary: str
    caution: str = ""
    figures: tuple[Figure, ...] = ()


def has_guarantee(report: TaskReport) -> bool:
    return report.privacy.verdict in (
        PrivacyReport.GUARANTEED,
        PrivacyReport.CONDITIONAL,
        PrivacyReport.OVER_BUDGET,
    )


def has_total(report: TaskReport) -> bool:
    """Whether there is one that differs from the task's own ε."""
    return report.privacy.HasField("total_epsilon") and len(report.privacy.tasks) > 1


def unit_of(report: TaskReport) -> Unit:
    if report.privacy.records.sites_per_person:
        return Unit.PERSON
    return Unit.RECORD if report.privacy.HasField("records") else Unit.PARTICIPANT


def is_sampled(report: TaskReport) -> bool:
    takes_every_record = report.task.mode == TaskMode.STATISTICS and unit_of(report).within_a_site
    return report.privacy.participation.sampling == "POISSON" and not takes_every_record


def judge(report: TaskReport) -> Verdict:
    privacy = report.privacy
    if not has_guarantee(report):
        return Verdict(Tone.NONE, "No privacy guarantee", privacy.summary)

    epsilon, budget = at_most(privacy.epsilon), exactly(privacy.target_epsilon)
    total = at_most(privacy.total_epsilon)
    if privacy.epsilon > privacy.target_epsilon:
        tone, headline = Tone.FAIL, f"Over budget: ε = {epsilon}, against a budget of {budget}"
    elif privacy.verdict == PrivacyReport.OVER_BUDGET:
        limit = exactly(privacy.total_target_epsilon)
        tone, headline = (
            Tone.FAIL,
            f"Over budget: ε = {total} with the earlier tasks, against a budget of {limit}",
        )
    elif privacy.conditions:
        tone, headline = Tone.CAUTION, f"CONDITIONAL: {_what_fails(privacy)}"
    elif privacy.epsilon > DEFAULT_EPSILON:
        tone, headline = Tone.CAUTION, f"Within budget, but ε = {epsilon} is a weak guarantee"
    elif privacy.total_epsilon > DEFAULT_EPSILON:
        tone, headline = Tone.CAUTION, f"Within budget, but a total of ε = {total} is a weak guarantee"
    else:
        tone, headline = Tone.PASS, "Differentially private, within budget"
        if has_total(report):
            headline += f": ε = {epsilon} for this task, and {total} in total"

    cautions = [each.description for each in privacy.conditions if not each.unbounded]
    if cautions:
        holds = f"ε = {at_most(privacy.unconditional_epsilon)} at δ = {at_most(privacy.unconditional_delta)}"
        if privacy.HasField("unconditional_total_epsilon"):
            holds += f", and ε = {at_most(privacy.unconditional_total_epsilon)} in total"
        cautions.append(f"Without {'these' if cautions[1:] else 'that'}, the guarantee is {holds}.")
    cautions += [each.description for each in privacy.conditions if each.unbounded]
    caution = " ".join(cautions)
    return Verdict(tone, headline, privacy.summary, caution, _figures(report))


def _what_fails(privacy: PrivacyReport) -> str:
    first, epsilon = privacy.conditions[0], at_most(privacy.epsilon)
    if any(each.field == FORMAT for each in privacy.conditions):
        return f"the noise has a weakness, so ε = {epsilon} does not hold"
    if first.target:
        return f"ε = {epsilon} does not hold on {first.target}"
    if first.field == EARLIER_TASKS:
        return f"the total of ε = {at_most(privacy.total_epsilon)} rests on an earlier task's condition"
    uncovered = {
        EXACT_METRICS: "the exact metrics",
        ADAPTED: "what adapt() left in the model",
        PUBLIC_DATA_TASKS: "an earlier task, and there is no total",
    }
    if first.field in uncovered:
        return f"ε = {epsilon} does not cover {uncovered[first.field]}"
    if first.field == DELTA:
        return f"δ = {at_most(privacy.delta)} is a weak guarantee"
    return f"ε = {epsilon} holds only if the server samples"


def _figures(report: TaskReport) -> tuple[Figure, ...]:
    privacy = report.privacy
    stated = Figure("ε", at_most(privacy.epsilon), privacy.epsilon > privacy.target_epsilon)
    figures = [stated]
    if any(condition.field != EARLIER_TASKS and not condition.unbounded for condition in privacy.conditions):
        holding = privacy.unconditional_epsilon
        figures = [
            Figure("ε without the condition", at_most(holding), holding > privacy.target_epsilon),
            dataclasses.replace(stated, label="ε with it"),
        ]
    is_by_server = is_sampled(report) and not unit_of(report).within_a_site  # A site draws for itself.
    if is_by_server and not any(condition.field == SAMPLING for condition in privacy.conditions):
        figures.append(Figure("ε without sampling", at_most(privacy.epsilon_without_sampling)))
    if privacy.keyholder_key:
        figures.append(
            Figure(
                "ε against the operator",
                at_most(privacy.epsilon_against_server),
                privacy.epsilon > privacy.target_epsilon,
            )
        )
    limit = privacy.total_target_epsilon
    is_bounded = any(not condition.unbounded for condition in privacy.conditions)
    if privacy.HasField("unconditional_total_epsilon") and is_bounded:
        holding = privacy.unconditional_total_epsilon
        figures.append(Figure("Total ε without the condition", at_most(holding), 0 < limit < holding))
    if has_total(report):
        figures.append(Figure("Total ε", at_most(privacy.total_epsilon), 0 < limit < privacy.total_epsilon))
    return (
        *figures,
        Figure("δ", at_most(privacy.delta)),
        Figure("Budget for ε", exactly(privacy.target_epsilon)),
        *([Figure("Budget for the total", exactly(limit))] if limit else []),
        Figure("Noise multiplier", f"{privacy.noise_multiplier:g}"),
    )
