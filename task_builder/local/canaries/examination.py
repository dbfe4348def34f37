"""Puts a bundle's graphs through each test, and holds what they show against its report."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator

import numpy as np

from task_builder.bundle import layout
from task_builder.bundle.contents import initial_weights, read_round
from task_builder.bundle.reading import Bundle, read_plan
from task_builder.local.canaries import evidence, trials
from task_builder.local.canaries.evidence import LIMIT
from task_builder.local.canaries.subjects import Subject, subjects_of
from task_builder.local.canaries.trials import Attack, best_attack
from task_builder.privacy.accountant import Accountant
from task_builder.privacy.figures import at_most
from task_builder.privacy.plan import PrivacyPlan, Sampling
from task_builder.report.render.blocks import counted
from task_builder.report.sections.canaries import LOWER_BOUND, Audit, AuditCheck
from task_builder.report.statement.restating import weaknesses

_GUESSED_SHARE = 0.2
_NEARLY_ALL = 0.97  # Of the sensitivity that the report counts.


@dataclasses.dataclass(frozen=True)
class _Noise:
    checks: list[AuditCheck]
    attack: Attack | None  # Set if one round's noise gives away another's.
    is_too_little: bool  # For the lattice test, since the model is small.

    @property
    def passed(self) -> bool:
        return all(check.passed is not False for check in self.checks)


def examine(bundle: Bundle, seed: int | None, notify: Callable[[str], None]) -> Audit:
    stated = read_plan(bundle)
    plan, chance = _step_by_step(stated), trials.Chance(np.random.default_rng(seed), seed is not None)
    noun = "step" if stated.request.records else "round"
    with contextlib.ExitStack() as stack:
        notify("Testing the noise alone")
        subjects = subjects_of(read_round(bundle, layout.TRAINING), initial_weights(bundle), plan.request)
        for each in subjects:
            stack.callback(each.close)
        noises = [_test_noise(subject, plan, chance, noun) for subject in subjects]
        # The canaries go where they are likeliest to be seen.
        subject, noise = min(zip(subjects, noises, strict=True), key=lambda pair: pair[1].passed)
        rounds = 2 if noise.attack else plan.request.rounds
        effort = trials.choose_effort(subject, rounds, plan.gap, _clip_norms(plan))
        attack = noise.attack or best_attack(plan, effort.rounds)
        notify(f"Running {effort.runs * effort.canaries_in_a_run:,} canaries")
        scores, included = trials.score_canaries(subject, attack, effort, chance)

    scores = evidence.standardized(scores, included)
    accountant, delta = Accountant.for_plan(plan), plan.request.delta
    sensitivity = math.sqrt(accountant.sensitivity_squared(effort.rounds))
    stated_mu, mu = sensitivity / plan.update_noise_multiplier, float(scores[included].mean())
    scope = ["without sampling"] * (stated.sampling is Sampling.POISSON)
    scope += [f"in the first {counted(effort.rounds, noun)}"] * (effort.rounds < plan.request.rounds)
    tested = plan.epsilon
    if scope:
        tested = accountant.epsilon_without_sampling(plan.noise_multiplier, effort.rounds)
    guesses = 2 * round(_GUESSED_SHARE * scores.size / 2)
    right = evidence.right_guesses(scores, included, guesses)
    bound, bound_check = _test_bound(scores.size, guesses, right, delta, tested)
    error = evidence.mu_error(mu, included)
    signal_check = AuditCheck(
        "Canaries' signal",
        "",
        mu < stated_mu + LIMIT * evidence.mu_error(stated_mu, included),
        f"an included canary stands out by μ = {mu:.3g} ± {error:.2g}, and the report allows {stated_mu:.3g}",
    )
    estimate, higher = (_epsilon_at(stated, each / stated_mu) for each in (mu, max(mu, 0) + error))

    def limits() -> Iterator[str]:
        if noise.attack:
            yield f"The noise repeats, so the canaries joined the first {noun} only, and the second cancelled it."
        elif effort.rounds < rounds:
            cause = "The task is too large to run whole"
            if effort.is_cramped(rounds):
                cause = f"With {counted(subject.size, 'parameter')}, the model is too small to test in full"
            yield (
                f"{cause}: only the first {effort.rounds:,} of {plan.request.rounds:,} {noun}s were run. The bound "
                "is held against the ε of those, and the estimate assumes that the others are like them."
            )
        if not noise.attack and (share := attack.sensitivity / sensitivity) < _NEARLY_ALL:
            yield (
                f"The estimate runs low: the released updates can show {share:.0%} of the μ that the report counts "
                "on the canaries' schedule."
            )
        yield from _untested(bundle, stated)

    return Audit(
        claimed_epsilon=stated.epsilon,
        delta=delta,
        estimated_epsilon=estimate,
        standard_error=higher - estimate,
        tested_epsilon=tested,
        tested_scope=" ".join(scope),
        lower_bound=bound,
        gaussian_lower_bound=evidence.gaussian_epsilon_lower_bound(scores.size, guesses, right, delta),
        claimed_mu=stated_mu,
        estimated_mu=mu,
        canaries=scores.size,
        rounds=effort.rounds,
        runs=effort.runs,
        at_a_site=bool(stated.request.records),
        too_small=noise.is_too_little or effort.is_cramped(rounds),
        checks=(
            bound_check,
            signal_check,
            *(check for each in noises for check in each.checks),
            *(AuditCheck("Known weakness", "", False, each.message) for each in weaknesses(bundle)),
        ),
        limits=tuple(limits()),
        detection=evidence.detection_curve(scores, included),
    )


def _step_by_step(plan: PrivacyPlan) -> PrivacyPlan:
    """A site's steps as the rounds of a task whose unit may join them all. Any other plan stays as it is."""
    if not plan.request.records:
        return plan
    steps = plan.request.releases
    request = dataclasses.replace(
        plan.request, rounds=steps, minimum_separation=1, max_participations=None, records=None
    )
    return dataclasses.replace(plan, request=request, sampling=Sampling.NONE, gap=1, participations=steps)


def _clip_norms(plan: PrivacyPlan) -> int:
    """How many a canary can meet."""
    if not plan.mechanism.adaptive:
        return 1
    return len(plan.strategy.trees(plan.request.rounds)) or plan.participations


def _test_noise(subject: Subject, plan: PrivacyPlan, chance: trials.Chance, noun: str) -> _Noise:
    noise = trials.noise_alone(subject, plan.request.rounds, chance)
    draws = plan.strategy.matrix(len(noise)) @ noise / plan.update_noise_multiplier
    size = f"the noise is {evidence.root_mean_square(draws):.3f} times what the report states"
    is_enough = evidence.shortfall(draws) < LIMIT
    checks = [AuditCheck("Size of the noise", subject.name, is_enough, size)]

    attack = None
    if len(noise) > 1:
        errors, correlation = evidence.repetition(draws)
        detail = f"the draws of one {noun} and the next have a correlation of {correlation:z.3f}"
        checks.append(AuditCheck(f"New noise in each {noun}", subject.name, errors < LIMIT, detail))
        if errors >= LIMIT and correlation > 0.5 and noise[1].any():
            # The canaries sit out the second round, whose noise is then taken from the first's.
            slope = noise[0] @ noise[1] / (noise[1] @ noise[1])
            attack = Attack(joins=np.array([1.0, 0.0]), weights=np.array([1.0, -slope]))

    signal, pairs = evidence.lattice_signal(draws[0])
    passed: bool | None = signal < LIMIT
    detail = f"the float32 lattice's signal is {signal:z.1f} standard errors, on {pairs:,} pairs of draws"
    if passed and pairs < evidence.FEWEST_LATTICE_PAIRS:
        passed = None
        cause = "the model is too small to test" if is_enough else "the noise is too small to test"
        detail = (
            f"{cause}: it gave {counted(pairs, 'large pair')} of draws, "
            f"and the test needs {evidence.FEWEST_LATTICE_PAIRS}"
        )
    checks.append(AuditCheck("No lattice", subject.name, passed, detail))
    return _Noise(checks, attack, is_too_little=is_enough and passed is None)


def _test_bound(
    canaries: int, guesses: int, right: int, delta: float, claim: float
) -> tuple[float, AuditCheck]:
    bound, most = (evidence.epsilon_lower_bound(canaries, guesses, n, delta) for n in (right, guesses))
    detail = (
        f"{right:,} of {guesses:,} guesses were right, so ε is at least {bound:.3g}, "
        f"against a claim of {at_most(claim)}"
    )
    if most <= claim:
        detail += f". Guessing all of them right would show only {most:.3g}"
    return bound, AuditCheck(LOWER_BOUND, "", None if most <= claim else bound <= claim, detail)


def _epsilon_at(plan: PrivacyPlan, excess: float) -> float:
    """The whole task's, if an update stands out `excess` times as much as stated, and all else is as stated."""
    if excess <= 0:
        return 0.0
    count = 1 / (2 * plan.clipped_count_stddev) if plan.clipped_count_stddev else 0
    return Accountant.for_plan(plan).epsilon(1 / math.hypot(excess / plan.update_noise_multiplier, count))


def _untested(bundle: Bundle, plan: PrivacyPlan) -> Iterator[str]:
    if plan.sampling is Sampling.POISSON:
        yield (
            "Sampling is not tested. The canaries were not sampled, so the bound is held against the ε without "
            "sampling. The estimate assumes the sampling that the report states."
        )
    if plan.clipped_count_stddev:
        yield "The noise on the adaptive clip's count is not tested. The estimate takes it as stated."
    if plan.metrics:
        yield "The noise on the metrics is not tested. The estimate takes it as stated."
    if bundle.report.privacy.not_covered:
        yield "Nothing that the report lists as not covered is tested."
    if plan.request.records:
        yield (
            f"A canary stood in for one {plan.request.unit.value}'s gradient in a site's step, as stored under "
            "rounds/. How gradients "
            "are computed, the site's ledger and the job's own copy of the graphs are not tested."
        )
    else:
        yield (
            "The graphs under rounds/ were run. Local training, the targets' own copies of the graphs, and whether "
            "the limits on participation are kept, are not tested."
        )
