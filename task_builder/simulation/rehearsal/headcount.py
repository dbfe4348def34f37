"""Whether the data has the clients that a job needs. A server with too few would fail late, or wait for ever."""

import math
from collections.abc import Collection, Sequence

from task_builder.diagnostics import InputError, error
from task_builder.runtime.graphs import EVALUATION, TRAINING
from task_builder.runtime.participation import Limits
from task_builder.runtime.server.rules import EvaluationRules, Rules, TrainingRules
from task_builder.simulation.rehearsal.records import evaluated_rounds


def require_enough(rules: Rules, rounds: int, phases: Sequence[Collection[str]], *, as_devices: bool) -> None:
    """`phases` has, for each site or device, those that it can take part in."""
    trainers, evaluators = (sum(phase in each for each in phases) for phase in (TRAINING, EVALUATION))
    if rules.training:
        _require_trainers(rules.training, rounds, trainers, as_devices)
    if rules.evaluation and (evaluations := len(evaluated_rounds(rules, rounds))):
        _require_evaluators(rules.evaluation, evaluations, evaluators, as_devices)


def _require_trainers(rules: TrainingRules, rounds: int, found: int, as_devices: bool) -> None:
    goal, largest = rules.report_goal, max(rules.max_aggregation_size, rules.report_goal)
    if rules.sampling_odds:
        chosen, population = rules.sampling_odds
        needed = rules.quorum
        demand = f"sampling {chosen:,} in {population:,} for a report goal of {goal:,} needs"
        settings = "population_size"
    else:
        needed = _fewest(rules.limits, goal, largest, rounds, as_devices)
        size = f"{goal:,} to {largest:,}" if as_devices and largest > goal else f"{goal:,}"
        limits = [f"a minimum separation of {rules.gap:,}"] if min(rules.gap, rounds) > 1 else []
        if _cap_binds(rules.limits, rounds):
            limits.append(f"max_participations {rules.max_participations:,}")
        within = f", with {' and '.join(limits)}," if limits else ""
        demand = (
            f"{rounds:,} rounds of {size} clients{within} need"
            if rounds > 1
            else f"a round of {size} clients needs"
        )
        settings = "report_goal"
    if found < needed:
        raise InputError(
            error(
                f"{demand} {needed:,} clients, and the data has {found:,}",
                f"a rehearsal has no stand-in cohort: build with a smaller {settings}, give more data, "
                f"or deal the examples out anew with --split {needed}",
            )
        )


def _require_evaluators(rules: EvaluationRules, evaluations: int, found: int, as_devices: bool) -> None:
    goal, limits = rules.report_goal, Limits(most_rounds=rules.max_participations)
    needed = _fewest(limits, goal, max(rules.max_aggregation_size, goal), evaluations, as_devices)
    if found < needed:
        demand = f"an evaluation with a report goal of {goal:,} needs"
        if needed > goal:
            cap = f"max_participations {limits.most_rounds:,}"
            demand = f"{evaluations:,} evaluations of {goal:,} clients, with {cap}, need"
        raise InputError(
            error(
                f"{demand} {needed:,} clients, and {found:,} can evaluate",
                "build with a smaller report_goal for the evaluation, or give more data",
            )
        )


def _fewest(limits: Limits, goal: int, largest: int, rounds: int, as_devices: bool) -> int:
    """Sites take turns. Devices are taken as they come, so the last round must be full even in the worst order."""
    if not as_devices:
        return limits.fewest_participants(goal, rounds)
    resting = largest * (min(limits.gap, rounds) - 1)
    used_up = 0
    if limits.most_rounds and _cap_binds(limits, rounds):
        used_up = largest * (rounds - limits.gap) // limits.most_rounds
    return goal + resting + used_up


def _cap_binds(limits: Limits, rounds: int) -> bool:
    return (limits.most_rounds or math.inf) < math.ceil(rounds / limits.gap)
