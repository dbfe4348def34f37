"""What a guarantee rests on, and which of that a target's server enforces."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from task_builder.privacy.plan import PrivacyPlan, Sampling
from task_builder.report.privacy_wording import participant

# TensorFlow seeds all of a process's unseeded ops from one 32-bit draw.
_WEAK_SEED = {
    "tff": "Run in TFF, its seed has only 32 bits of entropy.",
    "odp": "On ODP's server its seed has only 32 bits of entropy for each process; BLT and the trees get a full one.",
}


@dataclasses.dataclass(frozen=True)
class _Condition:
    text: str
    enforced_by_nvflare: bool = False
    # What more to know about it, by the target that serves the task.
    remarks: Mapping[str, str] = dataclasses.field(default_factory=dict)


def conditions(plan: PrivacyPlan, targets: Sequence[str]) -> tuple[list[str], list[str]]:
    """The assumptions, and what is enforced. A condition that only some targets enforce is in both."""
    assumptions, enforced = [], []
    for condition in _conditions(plan, participant(targets)):
        text = condition.text
        if condition.enforced_by_nvflare and "nvflare" in targets:
            enforced.append(f"{text} The NVFlare server enforces this.")
            if set(targets) == {"nvflare"}:
                continue
            text += " Only the NVFlare server makes sure of this."
        assumptions.append(
            " ".join([text, *(condition.remarks[t] for t in targets if t in condition.remarks)])
        )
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
            remarks={"odp": "On ODP only the device enforces this, and by default it forgets after 7 days."},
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
            remarks={"odp": "ODP cannot enforce this."},
        )
    yield _Condition(
        f"Training stops after round {request.rounds:,}; more rounds spend more privacy.",
        enforced_by_nvflare=True,
    )
    yield _Condition(
        "Each round is applied once. Running a round again, from an earlier checkpoint or as a new task, "
        "is not accounted for.",
        remarks={
            "nvflare": "The NVFlare server's ledger folder must be kept: deleting it, or building with a "
            "changed spec or model, starts a new task."
        },
    )
    weakly_seeded = ["tff"] if plan.mechanism.correlated else ["tff", "odp"]
    yield _Condition(
        "The noise is ideal Gaussian noise, and cannot be guessed. It comes from TensorFlow's generator, which "
        "is not cryptographic, works in float32 and draws nothing beyond 5.7 standard deviations; ε and δ "
        "make no allowance for that.",
        remarks={target: _WEAK_SEED[target] for target in weakly_seeded},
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
    remarks = {
        "odp": "ODP's server does not sample: it takes devices as they come, so there only "
        "epsilon_without_sampling holds."
    }
    if not plan.samples_as_stated:
        remarks["nvflare"] = (
            "The NVFlare server samples only when the spec states it, so there only epsilon_without_sampling holds."
        )
    yield _Condition(
        f"Poisson sampling: each {who} joins each round independently, with probability at most "
        f"{request.max_aggregation_size:,} in {population}.",
        enforced_by_nvflare=plan.samples_as_stated,
        remarks=remarks,
    )
    yield _Condition("Who was sampled in each round, and how many, stays secret.")
