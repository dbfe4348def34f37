"""What a guarantee rests on, and which of that a target's server enforces."""

import dataclasses
from collections.abc import Iterator, Sequence

from task_builder.privacy.plan import PrivacyPlan, Sampling
from task_builder.report.privacy_wording import participant


@dataclasses.dataclass(frozen=True)
class _Condition:
    text: str
    enforced_by_nvflare: bool = False
    on_odp: str = ""  # What to know about it when ODP serves the task.


def conditions(plan: PrivacyPlan, targets: Sequence[str]) -> tuple[list[str], list[str]]:
    """The assumptions, and what is enforced. A condition that only some targets enforce is in both."""
    assumptions, enforced = [], []
    for condition in _conditions(plan, participant(targets)):
        text = condition.text
        if condition.enforced_by_nvflare and "nvflare" in targets:
            enforced.append(f"{text} The NVFlare server enforces this.")
            if set(targets) == {"nvflare"}:
                continue
            text += " This is an assumption outside NVFlare only."
        assumptions.append(f"{text} {condition.on_odp}".rstrip() if "odp" in targets else text)
    return assumptions, enforced


def _conditions(plan: PrivacyPlan, who: str) -> Iterator[_Condition]:
    request = plan.request
    # A sampled ε needs no limit on participation, but the figures that count on no sampling do.
    scope = "For the figures without sampling, a" if plan.sampling is Sampling.POISSON else "A"
    if plan.sampling is Sampling.POISSON:
        yield from _sampling_conditions(plan, who)
    if plan.gap > 1:
        yield _Condition(
            f"{scope} {who} that joins round x joins no other before round x + {plan.gap} "
            "(the minimum separation).",
            enforced_by_nvflare=True,
            on_odp="On ODP only the device enforces this, and by default it forgets after 7 days.",
        )
    else:
        yield _Condition(
            f"A {who} contributes at most once to a round; no minimum separation keeps it out of the next.",
            enforced_by_nvflare=True,
        )
    if plan.participations < dataclasses.replace(request, max_participations=None).participations:
        yield _Condition(
            f"{scope} {who} joins at most {plan.participations:,} of the rounds (max_participations).",
            enforced_by_nvflare=True,
            on_odp="ODP cannot enforce this.",
        )
    yield _Condition(
        f"Training stops after round {request.rounds:,}; more rounds spend more privacy.",
        enforced_by_nvflare=True,
    )
    yield _Condition(
        "Each round is applied once. Running a round again, from an earlier checkpoint or as a new task, "
        "is not accounted for."
    )
    if plan.mechanism.correlated:
        yield _Condition(
            "Server checkpoints stay secret, and no two runs start from the same one: they hold the seed "
            "of the noise, with which it can be removed."
        )


def _sampling_conditions(plan: PrivacyPlan, who: str) -> Iterator[_Condition]:
    request = plan.request
    population = f"{request.population:,}" + (
        "" if request.population_size else " (assumed: the spec gives no size)"
    )
    yield _Condition(
        f"Poisson sampling: each {who} joins each round independently, with probability at most "
        f"{request.max_aggregation_size:,} in {population}.",
        enforced_by_nvflare=request.sampling is Sampling.POISSON,
        on_odp="ODP's server does not sample: it takes devices as they come, so there only "
        "epsilon_without_sampling holds.",
    )
    yield _Condition("Who was sampled in each round, and how many, stays secret.")
