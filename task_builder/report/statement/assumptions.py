"""What a guarantee rests on, and which of that a target's server enforces."""

import dataclasses
from collections.abc import Iterator, Sequence

from task_builder.privacy.accountant import Accountant
from task_builder.privacy.plan import Condition, PrivacyPlan, Sampling
from task_builder.report.render.blocks import counted
from task_builder.support.diagnostics import sentence
from task_builder.targets.target import NoiseSource, Target, participant

_DEVICE_RECORD = (
    "Clearing a browser's storage, or an app's, erases the device's own record of what it has joined. Only the "
    "server's limits then hold. A device cannot see the noise, so it believes the ε that the task states."
)


def conditions(plan: PrivacyPlan, targets: Sequence[Target]) -> tuple[list[str], list[str]]:
    """The assumptions, and what is enforced. A condition that only some targets enforce is in both."""
    assumptions, enforced = [], []
    servers = [target for target in targets if target.server]
    for condition, text in _conditions(plan, targets):
        keepers = [target for target in targets if condition in target.enforces]
        enforced += [f"{text} {sentence(target.server)} enforces this." for target in keepers]
        if keepers and keepers == servers:
            continue
        if keepers:
            text += f" Only {' or '.join(target.server for target in keepers)} makes sure of this."
        remarks = (_remark(condition, target) for target in targets if condition and target not in keepers)
        assumptions.append(" ".join(filter(None, [text, *remarks])))
    if not plan.request.exact_metrics and (
        kept := [each.device_limits for each in targets if each.device_limits]
    ):
        enforced += kept
        assumptions += _of_secure_aggregation(plan) if plan.request.keyholder_key else [_DEVICE_RECORD]
    if enforced:
        assumptions += [
            f"Whoever runs the {target.title} process must keep to what is listed as enforced."
            for target in targets
            if not target.server
        ]
    return assumptions, enforced


def _of_secure_aggregation(plan: PrivacyPlan) -> list[str]:
    return [
        f"The app pins the keys of the keyholder whose X25519 key starts with {plan.request.keyholder_key[:16]}, and "
        "its own code is honest. Whoever serves a web app's code can change it at each visit.",
        "Against the operator, only the device's own record keeps the separation and the caps. Clearing a browser's "
        "storage, or an app's, erases it, and Safari does so after seven days without a visit. That device can then "
        "be asked for the whole task again, so it counts as two.",
        "The keyholder has checked that the programs in the terms that it signs come from this task's spec and model, "
        "and keeps its keys, its noise and its ledger to itself.",
        "The keyholder never sees an upload or the root's folder, so it runs none of the operator's proxies, hosting "
        "or backups.",
        "The operator still sees who polls and takes part, and when, and how long each device takes. That time grows "
        "with a device's examples, and ε does not cover it.",
        "A leaf cannot clip a masked update again, so one dishonest device can spoil each round that it is invited "
        "to. That costs accuracy, and no privacy.",
        "No outside audit of the protocol or its code has been done.",
    ]


def _remark(condition: Condition, target: Target) -> str:
    if condition is Condition.SAMPLING and target.server:
        return f"{sentence(target.server)} does not sample, so there only epsilon_without_sampling holds."
    # That one is the operator's.
    is_lacking = target.lacks(condition) and condition is not Condition.NO_REPLAY
    return target.remarks.get(condition, f"{target.title} cannot enforce this." if is_lacking else "")


def _conditions(plan: PrivacyPlan, targets: Sequence[Target]) -> Iterator[tuple[Condition | None, str]]:
    request, who = plan.request, participant(targets)
    # A sampled ε needs no limit on participation, but the figures that count on no sampling do.
    scope = "For the figures without sampling, a" if plan.sampling is Sampling.POISSON else "A"
    if plan.sampling is Sampling.POISSON:
        chance = f"with probability at most {plan.sampling_odds[0]:,} in {request.population:,}"
        rule = f"Poisson sampling: each {who} joins each round independently"
        if plan.groups > 1:
            rule = (
                f"Cyclic Poisson sampling: each {who} stays in one of {plan.groups:,} groups, which take turns. "
                "It joins only its group's rounds, each independently"
            )
        yield Condition.SAMPLING, f"{rule}, {chance}."
        yield None, "Who was sampled in each round, and how many, stays secret."
    if plan.gap > 1:
        rule = f"that joins round x joins no other before round x + {plan.gap}"
        yield Condition.SEPARATION, f"{scope} {who} {rule} (the minimum separation)."
    else:
        rule = "contributes at most once to a round"
        if plan.groups == 1 and not request.only_evaluates:
            rule += "; no minimum separation keeps it out of the next"
        yield Condition.ONCE_A_ROUND, f"A {who} {rule}."
    yield Condition.FIXED_COHORT, f"No invited {who} is replaced: a missing result counts as zeros."
    yield None, f"A {who}'s timing, and whether it offers to take part, do not depend on its data."
    if plan.participations < dataclasses.replace(request, max_participations=None).participations:
        rule = f"joins at most {plan.participations:,} of the rounds"
        yield Condition.PARTICIPATION_CAP, f"{scope} {who} {rule} (max_participations)."
    metrics, stop = (
        request.metrics,
        f"{'The task' if request.finds_statistics else sentence(request.work)} stops",
    )
    stop += f" after round {request.rounds:,}"
    if metrics and metrics.evaluations and not request.only_evaluates:
        stop += f", and evaluation after {counted(metrics.evaluations, 'round')}, each joined at most once by a {who}"
    if metrics and metrics.is_capped:
        rule = f"joins at most {metrics.participations:,} of the evaluations"
        yield Condition.EVALUATION_CAP, f"A {who} {rule} (the evaluation's max_participations)."
    yield Condition.ROUND_BUDGET, f"{stop}; more rounds spend more privacy."
    replay = "This ε covers no rerun, from a checkpoint or as a new task."
    yield Condition.NO_REPLAY, f"Each round is applied once. {replay}"
    yield from ((None, text) for text in _noise_assumptions(plan, targets))


def ideal_noise(plan: PrivacyPlan) -> str:
    text = (
        "The guarantee is for ideal Gaussian noise. The real noise is added in float64 and the sum is rounded, "
        "which is no proof about floating point."
    )
    if not Accountant.for_plan(plan).covers_tails(plan.epsilon):
        text += " At this ε and δ, δ does not pay for draws beyond 13.5 standard deviations."
    return text


def _noise_assumptions(plan: PrivacyPlan, targets: Sequence[Target]) -> Iterator[str]:
    yield ideal_noise(plan)

    self_drawing = [target for target in targets if target.noise is NoiseSource.GRAPH]
    if self_drawing:
        yield (
            f"On {' and '.join(target.title for target in self_drawing)}, the noise's generator is not cryptographic. "
            "Its key holds a secret of the server's."
        )
    for target in self_drawing:
        if not target.server:  # TensorFlow seeds a process's unseeded ops from one 32-bit draw.
            yield f"{target.title}'s process is opened with load_bundle: its files alone give that secret only 32 bits."
    held = ["the noise of earlier rounds"] * plan.mechanism.correlated + ["that secret"] * bool(self_drawing)
    if held:
        plans = (
            " and the evaluation's plan"
            if plan.metrics and plan.metrics.evaluation and any(t.server for t in self_drawing)
            else ""
        )
        yield f"Server checkpoints{plans} stay secret: they hold {' and '.join(held)}."
