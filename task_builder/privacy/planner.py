"""Turns what a spec asks for into a mechanism with its guarantee, or says why it cannot."""

import dataclasses
import math
from collections.abc import Iterable

from task_builder.privacy import noise
from task_builder.privacy.accountant import MOST_NOISE, Accountant
from task_builder.privacy.figures import at_most, exactly
from task_builder.privacy.history import DELTA, SEPARATION
from task_builder.privacy.mechanisms import Mechanism
from task_builder.privacy.plan import MOST_CHOSEN_BANDS, PrivacyPlan, PrivacyRequest, Sampling
from task_builder.support.diagnostics import Diagnostic, error, has_errors, warning

_NOISE = "differential_privacy.noise_multiplier"
_COUNT_STDDEV = "differential_privacy.clipped_count_stddev"
_EPSILON = "policies.model_release_policy.dp_target_epsilon"
_TOTAL = "policies.model_release_policy.dp_total_epsilon"

# A noised sum ends in float32. Outside this range it would round to zero or overflow.
_LEAST_STDDEV = 1e-36
_MOST_STDDEV = 1e36
Choice = tuple[Mechanism, Sampling]


def plan_privacy(
    request: PrivacyRequest, *, allow_overspend: bool
) -> tuple[PrivacyPlan | None, list[Diagnostic]]:
    """The plan is None exactly when a diagnostic is an error."""
    mechanism = request.mechanism
    if (
        mechanism
        and mechanism.correlated
        and not (request.limits_participation or _gains(request, mechanism))
    ):
        return None, [_needs_separation(request, mechanism)]
    total_limit = request.total_target_epsilon
    if total_limit and _spent(request) >= total_limit and not (allow_overspend and request.noise_multiplier):
        return None, [_nothing_left(request, total_limit)]
    accountant = _choose(request)
    noise = request.noise_multiplier or accountant.calibrated_noise()
    if noise is None:
        excused = accountant.delta_excuses_everything
        return None, [error(*_excused(request), field=DELTA) if excused else _unreachable(request)]
    if not math.isfinite(accountant.epsilon_without_sampling(noise)):
        return None, [_unrepresentable(request, noise)]

    diagnostics = []
    if accountant.epsilon(noise) > request.target_epsilon:
        diagnostics.append(_over_budget(accountant, noise, allow_overspend=allow_overspend))
    elif total_limit and accountant.total_epsilon(noise) > total_limit:
        diagnostics.append(_over_total(accountant, noise, total_limit, allow_overspend=allow_overspend))
    if accountant.delta_excuses_everything:
        diagnostics.append(warning(*_excused(request), field=DELTA))
    plan = accountant.plan(noise)
    if plan is None:
        diagnostics.append(_count_noise_too_small(accountant, noise))
    elif not _LEAST_STDDEV <= plan.update_noise_multiplier * request.clip_norm <= _MOST_STDDEV:
        diagnostics.append(_unrepresentable(request, plan.update_noise_multiplier))
    elif plan.update_noise_multiplier >= 2 * noise:
        diagnostics.append(_count_is_costly(plan))
    if plan and 1 < plan.groups < plan.gap:
        diagnostics.append(_rests_too_long(plan))
    return (None if has_errors(diagnostics) else plan), diagnostics


def _gains(request: PrivacyRequest, mechanism: Mechanism) -> bool:
    return request.sampling is Sampling.POISSON and mechanism.gains_from_sampling


def _choose(request: PrivacyRequest) -> Accountant:
    if request.mechanism:
        sampling = (
            Sampling.POISSON if request.records or _gains(request, request.mechanism) else Sampling.NONE
        )
        return Accountant.for_request(request, request.mechanism, sampling)
    # AUTO compares at the budget even if the noise is given, so that writing the noise down changes nothing.
    choices = automatic_choices(request)
    ranked = compare(request, choices)
    best = (ranked[0].mechanism, ranked[0].sampling) if ranked else choices[0]
    return Accountant.for_request(request, *best)


def _over_budget(accountant: Accountant, noise: float, *, allow_overspend: bool) -> Diagnostic:
    message = (
        f"{_NOISE} gives ε = {at_most(accountant.epsilon(noise))}, "
        f"over the budget of {exactly(accountant.request.target_epsilon)}"
    )
    if fitting := accountant.calibrated_noise():
        advice = (
            f"remove it and the noise is calibrated for you ({at_most(fitting)}), or raise dp_target_epsilon"
        )
    else:
        advice = f"raise dp_target_epsilon: no multiplier up to {MOST_NOISE:g} meets it"
    return (warning if allow_overspend else error)(message + _counted(accountant), advice, field=_NOISE)


def _counted(accountant: Accountant) -> str:
    """A multiplier from another builder, or from an earlier release, may have been found without these."""
    facts = []
    if accountant.sampling is Sampling.NONE and not accountant.mechanism.correlated:
        facts.append("devices are not sampled")
    if metrics := accountant.request.metrics:
        facts.append(f"{100 * metrics.share:g}% of the budget pays for noise on the metrics")
    return f", given that {' and '.join(facts)}" if facts else ""


def _over_total(accountant: Accountant, noise: float, limit: float, *, allow_overspend: bool) -> Diagnostic:
    message = (
        f"{_NOISE} brings the total over all tasks to ε = {at_most(accountant.total_epsilon(noise))}, "
        f"over dp_total_epsilon, which is {exactly(limit)}"
    )
    advice = "raise dp_total_epsilon"
    if fitting := accountant.calibrated_noise():
        advice = f"remove it and the noise is calibrated for you ({at_most(fitting)}), or {advice}"
    return (warning if allow_overspend else error)(message, advice, field=_NOISE)


def _spent(request: PrivacyRequest) -> float:
    """By the earlier tasks."""
    return request.earlier.epsilon(request.delta)


def _nothing_left(request: PrivacyRequest, limit: float) -> Diagnostic:
    return error(
        f"{_TOTAL} is {exactly(limit)}, but the earlier tasks have already spent ε = {at_most(_spent(request))} "
        f"at δ = {request.delta:g}",
        "raise it: no amount of noise fits this task in",
        field=_TOTAL,
    )


def _needs_separation(request: PrivacyRequest, mechanism: Mechanism) -> Diagnostic:
    examples = []
    for separation in sorted({-(-request.rounds // visits) for visits in (20, 5, 1)}):
        separated = dataclasses.replace(request, minimum_separation=separation)
        if noise := Accountant.for_request(separated, mechanism, Sampling.NONE).calibrated_noise():
            examples.append(f"{at_most(noise)} at a separation of {separation}")
    advice = f"set {SEPARATION}, or differential_privacy.max_participations if your server enforces it"
    if examples:
        advice += (
            f". For ε = {exactly(request.target_epsilon)}, the noise multiplier is {', '.join(examples)}"
        )
    return error(
        f"{mechanism.name} needs a limit on how often a device takes part, but minimum_separation is 0, "
        f"so one device could join all {request.rounds:,} rounds",
        advice,
        field=SEPARATION,
    )


def _rests_too_long(plan: PrivacyPlan) -> Diagnostic:
    chosen, population = plan.sampling_odds
    share = 1 / (1 + chosen / population * (math.ceil(plan.gap / plan.groups) - 1))
    return warning(
        f"{SEPARATION} is {plan.gap:,}, but a device's group has its turn every {plan.groups:,} rounds. Devices that "
        f"must still rest are not replaced, so rounds shrink to about {share:.0%} of their size, with the same noise",
        f"lower it to {plan.groups:,}, or set differential_privacy.bands",
        field=SEPARATION,
    )


def _count_noise_too_small(accountant: Accountant, noise: float) -> Diagnostic:
    request = accountant.request
    advice = (
        f"set {_COUNT_STDDEV} ({at_most(2 * noise).replace(',', '')} adds about 3% to the update's noise)"
    )
    origin = ""
    if request.clipped_count_stddev is None:
        origin = f" (5% of the report goal of {request.report_goal})"
        advice += f", raise report_goal to {math.floor(min(10 * noise, 1e18)) + 1} or more"
    return error(
        f"{_COUNT_STDDEV} is {accountant.clipped_count_stddev(noise):g}{origin}, but adaptive clipping needs "
        f"more than half the noise multiplier of {noise:g}",
        f"{advice}, or use a fixed clip norm",
        field=_COUNT_STDDEV,
    )


def _count_is_costly(plan: PrivacyPlan) -> Diagnostic:
    return warning(
        f"adapting the clip norm takes most of the budget: the update gets "
        f"{at_most(plan.update_noise_multiplier / plan.noise_multiplier)} times the noise of a fixed clip",
        f"raise {_COUNT_STDDEV} (now {plan.clipped_count_stddev:g}), or use a fixed clip norm",
        field=_COUNT_STDDEV,
    )


def _excused(request: PrivacyRequest) -> tuple[str, str]:
    if request.records:
        fact = f"δ = {request.delta:g} is at least a {request.unit.value}'s chance of ever being drawn"
        return (
            f"{fact}, so the budget is met with no noise, which protects no {request.unit.value} that is",
            "lower dp_delta",
        )
    return (
        f"δ = {request.delta:g} is at least a device's chance of ever being sampled from "
        f"{request.population:,}, so the budget is met with no noise, which protects nobody who takes part",
        "lower dp_delta, or set `sampling: NONE`",
    )


def _unreachable(request: PrivacyRequest) -> Diagnostic:
    if (limit := request.total_target_epsilon) and limit < request.target_epsilon + _spent(request):
        message = f"{_TOTAL} is {exactly(limit)}, which leaves this task too little for any noise multiplier"
        return error(f"{message} up to {MOST_NOISE:g}", "raise it or dp_delta", field=_TOTAL)
    return error(
        f"{_EPSILON} is {exactly(request.target_epsilon)}, which no noise multiplier up to "
        f"{MOST_NOISE:g} reaches at δ = {request.delta:g}",
        "raise dp_target_epsilon or dp_delta",
        field=_EPSILON,
    )


def _unrepresentable(request: PrivacyRequest, noise: float) -> Diagnostic:
    return error(
        f"noise multiplier {noise:g} with clip norm {request.clip_norm:g} is too extreme for float32",
        f"bring each nearer to 1: their product must be between {_LEAST_STDDEV:g} and {_MOST_STDDEV:g}",
        field=_NOISE,
    )


def automatic_choices(request: PrivacyRequest) -> list[Choice]:
    """What AUTO picks from, simplest first. It counts on sampling only when the spec states it."""
    choices = [(Mechanism.FIXED_GAUSSIAN, Sampling.NONE)]
    if request.sampling is Sampling.POISSON:
        choices.append((Mechanism.FIXED_GAUSSIAN, Sampling.POISSON))
    # When a device may join every round, no correlated noise beats independent noise.
    if request.participations < request.rounds:
        choices += [(Mechanism.TREE_AGGREGATION, Sampling.NONE), (Mechanism.BLT, Sampling.NONE)]
    # A device that must rest for longer than the groups take to come around would leave its group's rounds short.
    bands = request.bands or min(MOST_CHOSEN_BANDS, request.most_groups, request.rounds)
    if request.sampling is Sampling.POISSON and request.servers_sample and bands >= max(request.gap, 2):
        choices.append((Mechanism.BANDED, Sampling.POISSON))
    return choices


def compare(request: PrivacyRequest, choices: Iterable[Choice]) -> list[PrivacyPlan]:
    """A plan for each choice that can meet the budget, least noise first, ties in order."""
    plans = []
    for mechanism, sampling in dict.fromkeys(choices):
        accountant = Accountant.for_request(request, mechanism, sampling)
        if (multiplier := accountant.calibrated_noise()) and (plan := accountant.plan(multiplier)):
            plans.append(plan)
    return sorted(plans, key=noise.ranking_stddev)
