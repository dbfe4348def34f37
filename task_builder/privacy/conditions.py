"""The guarantee as the targets really serve it, where that is less than the plan's."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from task_builder.privacy.accountant import Accountant
from task_builder.privacy.figures import at_most
from task_builder.privacy.history import DELTA, EXACT_METRICS, SAMPLING, SEPARATION
from task_builder.privacy.plan import Condition, PrivacyPlan, Sampling
from task_builder.proto.privacy_report_pb2 import PrivacyReport
from task_builder.support.diagnostics import Diagnostic, sentence, warning

if TYPE_CHECKING:
    from task_builder.targets.target import Target

_WEAK_DELTA = 0.01
_SOUND_DELTA = 1e-5  # What ε is given at when the spec's δ promises little.


@dataclasses.dataclass(frozen=True)
class _Unmet:
    field: str
    target: "Target | None"
    description: str
    help: str
    without: dict[str, object]  # The changes to the request that stop counting on it. Empty if none can.


@dataclasses.dataclass(frozen=True)
class Guarantee:
    unmet: tuple[_Unmet, ...]
    epsilon: float
    delta: float
    epsilon_without_sampling: float  # At the plan's δ.
    accountant: Accountant  # It counts on none of what is unmet.

    def write_into(self, privacy: PrivacyReport) -> None:
        privacy.epsilon_without_sampling = self.epsilon_without_sampling
        if not self.unmet:
            return
        privacy.unconditional_epsilon, privacy.unconditional_delta = self.epsilon, self.delta
        for each in self.unmet:
            privacy.conditions.add(
                field=each.field,
                target=each.target and each.target.title,
                description=each.description,
                unbounded=not each.without,
            )
        if privacy.verdict == PrivacyReport.GUARANTEED:
            privacy.verdict = PrivacyReport.CONDITIONAL

    def warnings(self) -> Iterator[Diagnostic]:
        for each in self.unmet:
            fact = each.description.removesuffix(".")
            holds = f"ε = {at_most(self.epsilon)} at δ = {at_most(self.delta)}"
            outcome = f". What holds is {holds}" if each.without else ""
            yield warning(f"the guarantee is conditional. {fact}{outcome}", each.help, field=each.field)


def guarantee_on(plan: PrivacyPlan, targets: Sequence["Target"]) -> Guarantee:
    accountant, noise = Accountant.for_plan(plan), plan.noise_multiplier

    def without(unmet: Sequence[_Unmet]) -> Accountant:
        changes = {name: value for each in unmet for name, value in each.without.items()}
        request = dataclasses.replace(plan.request, **changes)  # type: ignore[arg-type]
        sampling = Sampling.NONE if "sampling" in changes else plan.sampling
        return dataclasses.replace(accountant, request=request, sampling=sampling)

    # Sites sample their own records, and keep their own limits.
    servers = [] if plan.request.unit.within_a_site else targets
    sampling, limits = list(_unmet_sampling(plan, targets)), list(_unmet_limits(plan, servers))
    unmet = [*sampling, *limits]
    unsampled = without(unmet).epsilon_without_sampling(noise)
    if unmet and without(unmet).epsilon(noise) <= plan.epsilon:  # As when everyone is sampled.
        unmet = []
    unmet += [*_weak_delta(plan), *_exact_metrics(plan)]
    guarantee = without(unmet)
    return Guarantee(tuple(unmet), guarantee.epsilon(noise), guarantee.request.delta, unsampled, guarantee)


def _lacking(targets: Sequence["Target"], condition: Condition) -> "Target | None":
    return next((target for target in targets if target.lacks(condition)), None)


def _unmet_sampling(plan: PrivacyPlan, targets: Sequence["Target"]) -> Iterator[_Unmet]:
    target = _lacking(targets, Condition.SAMPLING)
    if (
        plan.sampling is Sampling.POISSON
        and not plan.request.unit.within_a_site
        and (target or not plan.samples_as_stated)
    ):
        fact = (
            f"{sentence(target.server)} does not sample"
            if target
            else "Nothing in this task makes a server sample"
        )
        help = "set `sampling: NONE`, or build only targets that sample"
        yield _Unmet(
            SAMPLING, target, f"{fact}, and this ε counts on sampling.", help, {"sampling": Sampling.NONE}
        )


def _unmet_limits(plan: PrivacyPlan, targets: Sequence["Target"]) -> Iterator[_Unmet]:
    request = plan.request
    # Without the separation, a cap that it made idle is all that is left, if the target can keep one.
    uncapped = _lacking(targets, Condition.PARTICIPATION_CAP)
    if plan.gap > 1 and (target := _lacking(targets, Condition.SEPARATION)):
        fact = target.remarks.get(Condition.SEPARATION, f"{target.title} cannot enforce minimum_separation.")
        yield _Unmet(
            SEPARATION,
            target,
            f"{fact} This ε counts on it.",
            "build only targets that enforce it, or set it to 1 and the noise is calibrated without it",
            {"minimum_separation": 0} | ({"max_participations": None} if uncapped else {}),
        )
    room = dataclasses.replace(request, max_participations=None).participations
    if plan.participations < room and uncapped:
        yield _Unmet(
            "differential_privacy.max_participations",
            uncapped,
            f"{uncapped.title} cannot enforce max_participations, and this ε counts on a {uncapped.unit} joining "
            f"at most {plan.participations:,} of the {request.rounds:,} rounds.",
            "remove it, or build only targets that enforce it",
            {"max_participations": None},
        )
    metrics = request.metrics
    if metrics and metrics.is_capped and (target := _lacking(targets, Condition.EVALUATION_CAP)):
        yield _Unmet(
            "federated_learning.evaluation.max_participations",
            target,
            f"{target.title} cannot enforce the evaluation's max_participations. There a {target.unit} may join "
            f"{metrics.evaluations:,} evaluations, but this ε counts on at most {metrics.participations:,}.",
            "remove it and evaluate less often, or build only targets that enforce it",
            {"metrics": dataclasses.replace(metrics, max_participations=None)},
        )


def _weak_delta(plan: PrivacyPlan) -> Iterator[_Unmet]:
    delta = plan.request.delta
    without: dict[str, object] = {"delta": min(delta, _SOUND_DELTA)}
    if Accountant.for_plan(plan).delta_excuses_everything:
        fact, without["sampling"] = "is at least a device's chance of ever being sampled", Sampling.NONE
    elif delta > _WEAK_DELTA:
        fact = "is so large that it promises little"
    else:
        return
    description = (
        f"δ = {at_most(delta)} {fact}: it allows publishing a participant's data with that probability."
    )
    yield _Unmet(DELTA, None, description, "lower dp_delta", without)


def _exact_metrics(plan: PrivacyPlan) -> Iterator[_Unmet]:
    """No ε holds for the metrics, so the figures stay those of the models."""
    if plan.request.exact_metrics:
        description = (
            "The metrics are exact, so they can give a participant away. This ε covers only the models."
        )
        help = "build without exact_metrics, and they get noise that ε covers"
        yield _Unmet(EXACT_METRICS, None, description, help, {})
