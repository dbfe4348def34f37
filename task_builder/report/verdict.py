"""What a reader must see first: whether the guarantee can be relied on, and its figures."""

import dataclasses
import enum

from task_builder.privacy.figures import at_most, exactly
from task_builder.proto.privacy_report_pb2 import PrivacyReport
from task_builder.proto.report_pb2 import TaskReport
from task_builder.resolve.privacy import DEFAULT_EPSILON, WEAK_DELTA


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
    return report.privacy.verdict in (PrivacyReport.GUARANTEED, PrivacyReport.OVER_BUDGET)


def is_sampled(report: TaskReport) -> bool:
    return report.privacy.participation.sampling == "POISSON"


def judge(report: TaskReport) -> Verdict:
    privacy = report.privacy
    if not has_guarantee(report):
        return Verdict(Tone.NONE, "No privacy guarantee", privacy.summary)

    on_odp = "odp" in report.task.targets
    unfounded = _rests_on_assumed_sampling(report)
    epsilon, budget = at_most(privacy.epsilon), exactly(privacy.target_epsilon)
    if privacy.verdict == PrivacyReport.OVER_BUDGET:
        tone, headline = Tone.FAIL, f"Over budget: ε = {epsilon}, against a budget of {budget}"
    elif unfounded and on_odp:
        tone, headline = Tone.CAUTION, f"ε = {epsilon} does not hold on ODP"
    elif unfounded:
        tone, headline = Tone.CAUTION, f"ε = {epsilon} holds only if the server samples"
    elif _rests_on_a_cap_that_odp_lacks(report):
        tone, headline = Tone.CAUTION, f"ε = {epsilon} holds on ODP only if you enforce max_participations"
    elif privacy.epsilon > DEFAULT_EPSILON:
        tone, headline = Tone.CAUTION, f"Within budget, but ε = {epsilon} is a weak guarantee"
    elif privacy.delta > WEAK_DELTA:
        tone, headline = Tone.CAUTION, f"Within budget, but δ = {at_most(privacy.delta)} is a weak guarantee"
    else:
        tone, headline = Tone.PASS, "Differentially private, within budget"

    cautions = []
    if unfounded:
        fact = "ODP's server does not sample" if on_odp else "Nothing in this task makes a server sample"
        cautions.append(
            f"{fact}. {'There' if on_odp else 'Unless it does'}, the guarantee is only "
            f"ε = {at_most(privacy.epsilon_without_sampling)}."
        )
    if _rests_on_a_cap_that_odp_lacks(report):
        cautions.append(
            f"ODP cannot enforce max_participations. There a device may join {_room(report):,} rounds, "
            f"but this ε counts on at most {privacy.participation.max_participations:,}."
        )
    return Verdict(tone, headline, privacy.summary, " ".join(cautions), _figures(report, unfounded))


def _room(report: TaskReport) -> int:
    """The most rounds that the minimum separation alone lets a device join."""
    participation = report.privacy.participation
    return -(-participation.rounds // max(participation.gap, 1))


def _rests_on_a_cap_that_odp_lacks(report: TaskReport) -> bool:
    return "odp" in report.task.targets and report.privacy.participation.max_participations < _room(report)


def _rests_on_assumed_sampling(report: TaskReport) -> bool:
    privacy = report.privacy
    enforced = privacy.participation.sampling_enforced
    return is_sampled(report) and privacy.epsilon_without_sampling > privacy.epsilon and not enforced


def _figures(report: TaskReport, unfounded: bool) -> tuple[Figure, ...]:
    privacy = report.privacy
    label = "ε with sampling" if is_sampled(report) else "ε"
    figures = [Figure(label, at_most(privacy.epsilon), privacy.verdict == PrivacyReport.OVER_BUDGET)]
    if is_sampled(report):
        unsampled = privacy.epsilon_without_sampling
        figure = Figure(
            "ε without sampling", at_most(unsampled), unfounded and unsampled > privacy.target_epsilon
        )
        figures.insert(0 if unfounded else 1, figure)
    return (
        *figures,
        Figure("δ", at_most(privacy.delta)),
        Figure("Budget for ε", exactly(privacy.target_epsilon)),
        Figure("Noise multiplier", f"{privacy.noise_multiplier:g}"),
    )
