"""What a reader must see first: whether the guarantee can be relied on, and its figures."""

import dataclasses
import enum

from task_builder.diagnostics.wording import sentence
from task_builder.frontend.resolve.privacy import DEFAULT_EPSILON, WEAK_DELTA
from task_builder.privacy.figures import at_most, exactly
from task_builder.proto.privacy_report_pb2 import PrivacyReport
from task_builder.proto.report_pb2 import TaskReport
from task_builder.targets import records
from task_builder.targets.target import Condition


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

    targets, participation = records(report.task.targets), privacy.participation
    no_sampler, no_cap, no_separation = (
        next((target for target in targets if counts_on_it and target.lacks(condition)), None)
        for condition, counts_on_it in (
            (Condition.SAMPLING, True),
            (Condition.PARTICIPATION_CAP, participation.max_participations < _room(report)),
            (Condition.SEPARATION, participation.gap > 1),
        )
    )
    unfounded = _rests_on_assumed_sampling(report)
    epsilon, budget = at_most(privacy.epsilon), exactly(privacy.target_epsilon)
    if privacy.verdict == PrivacyReport.OVER_BUDGET:
        tone, headline = Tone.FAIL, f"Over budget: ε = {epsilon}, against a budget of {budget}"
    elif unfounded and no_sampler:
        tone, headline = Tone.CAUTION, f"ε = {epsilon} does not hold on {no_sampler.title}"
    elif unfounded:
        tone, headline = Tone.CAUTION, f"ε = {epsilon} holds only if the server samples"
    elif lacking := no_cap or no_separation:
        rule = "max_participations" if no_cap else "minimum_separation"
        tone, headline = Tone.CAUTION, f"ε = {epsilon} holds on {lacking.title} only if you enforce {rule}"
    elif privacy.epsilon > DEFAULT_EPSILON:
        tone, headline = Tone.CAUTION, f"Within budget, but ε = {epsilon} is a weak guarantee"
    elif privacy.delta > WEAK_DELTA:
        tone, headline = Tone.CAUTION, f"Within budget, but δ = {at_most(privacy.delta)} is a weak guarantee"
    else:
        tone, headline = Tone.PASS, "Differentially private, within budget"

    cautions = []
    if unfounded:
        fact = (
            f"{sentence(no_sampler.server)} does not sample"
            if no_sampler
            else "Nothing in this task makes a server sample"
        )
        cautions.append(
            f"{fact}. {'There' if no_sampler else 'Unless it does'}, the guarantee is only "
            f"ε = {at_most(privacy.epsilon_without_sampling)}."
        )
    if no_separation:
        cautions.append(f"{no_separation.title} cannot enforce minimum_separation, which this ε counts on.")
    if no_cap:
        cautions.append(
            f"{no_cap.title} cannot enforce max_participations. There a {no_cap.unit} may join "
            f"{_room(report):,} rounds, but this ε counts on at most {participation.max_participations:,}."
        )
    return Verdict(tone, headline, privacy.summary, " ".join(cautions), _figures(report, unfounded))


def _room(report: TaskReport) -> int:
    """The most rounds that the minimum separation alone lets a device join."""
    participation = report.privacy.participation
    return -(-participation.rounds // max(participation.gap, 1))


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
