"""What a reader must see first: whether the guarantee can be relied on, and its figures."""

import dataclasses
import enum

from task_builder.frontend.resolve.privacy import DEFAULT_EPSILON
from task_builder.privacy.figures import at_most, exactly
from task_builder.proto.privacy_report_pb2 import PrivacyReport
from task_builder.proto.report_pb2 import TaskReport

# The fields of two of a report's conditions.
SAMPLING = "differential_privacy.sampling"
DELTA = "policies.model_release_policy.dp_delta"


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


def is_sampled(report: TaskReport) -> bool:
    return report.privacy.participation.sampling == "POISSON"


def judge(report: TaskReport) -> Verdict:
    privacy = report.privacy
    if not has_guarantee(report):
        return Verdict(Tone.NONE, "No privacy guarantee", privacy.summary)

    epsilon, budget = at_most(privacy.epsilon), exactly(privacy.target_epsilon)
    if privacy.verdict == PrivacyReport.OVER_BUDGET:
        tone, headline = Tone.FAIL, f"Over budget: ε = {epsilon}, against a budget of {budget}"
    elif privacy.conditions:
        tone, headline = Tone.CAUTION, f"CONDITIONAL: {_what_fails(privacy)}"
    elif privacy.epsilon > DEFAULT_EPSILON:
        tone, headline = Tone.CAUTION, f"Within budget, but ε = {epsilon} is a weak guarantee"
    else:
        tone, headline = Tone.PASS, "Differentially private, within budget"

    cautions = [condition.description for condition in privacy.conditions]
    if cautions:
        holds = f"ε = {at_most(privacy.unconditional_epsilon)} at δ = {at_most(privacy.unconditional_delta)}"
        cautions.append(f"Without {'these' if cautions[1:] else 'that'}, the guarantee is {holds}.")
    return Verdict(tone, headline, privacy.summary, " ".join(cautions), _figures(report))


def _what_fails(privacy: PrivacyReport) -> str:
    first, epsilon = privacy.conditions[0], at_most(privacy.epsilon)
    if first.target:
        return f"ε = {epsilon} does not hold on {first.target}"
    if first.field == DELTA:
        return f"δ = {at_most(privacy.delta)} is a weak guarantee"
    return f"ε = {epsilon} holds only if the server samples"


def _figures(report: TaskReport) -> tuple[Figure, ...]:
    privacy = report.privacy
    stated = Figure("ε", at_most(privacy.epsilon), privacy.verdict == PrivacyReport.OVER_BUDGET)
    figures = [stated]
    if privacy.conditions:
        holding = privacy.unconditional_epsilon
        figures = [
            Figure("ε without the condition", at_most(holding), holding > privacy.target_epsilon),
            dataclasses.replace(stated, label="ε with it"),
        ]
    if is_sampled(report) and not any(condition.field == SAMPLING for condition in privacy.conditions):
        figures.append(Figure("ε without sampling", at_most(privacy.epsilon_without_sampling)))
    return (
        *figures,
        Figure("δ", at_most(privacy.delta)),
        Figure("Budget for ε", exactly(privacy.target_epsilon)),
        Figure("Noise multiplier", f"{privacy.noise_multiplier:g}"),
    )
