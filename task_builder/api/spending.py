"""The privacy that a task spends on one server: what speaks against running it, and what its rounds so far cost."""

import dataclasses
import math
from collections.abc import Iterator

from task_builder.bundle.reading import Bundle, read_plan
from task_builder.privacy.accountant import Accountant
from task_builder.privacy.conditions import Guarantee, guarantee_on
from task_builder.privacy.figures import at_most, exactly
from task_builder.privacy.plan import PrivacyPlan
from task_builder.privacy.totals import holding_total, may_miss_a_condition
from task_builder.report.statement.restating import stored_history, weaknesses, why_outdated
from task_builder.report.statement.verdict import has_guarantee
from task_builder.runtime.server.population import Population
from task_builder.support.diagnostics import quoted
from task_builder.targets import targets_named


@dataclasses.dataclass(frozen=True)
class Spent:
    epsilon: float  # It holds on that server, with no condition.
    delta: float
    # If the report's ε counts on something that this server does not provide: the ε that does so, and on what.
    conditional_epsilon: float | None
    conditions: tuple[str, ...]


def guarantee_on_server(bundle: Bundle, target: str) -> Guarantee | None:
    """What the bundle's other targets lack makes no difference here. None if there is no guarantee."""
    return guarantee_on(read_plan(bundle), targets_named([target])) if has_guarantee(bundle.report) else None


@dataclasses.dataclass(frozen=True)
class Objection:
    flag: str  # Of `upload`, which overrules it.
    message: str
    help: str


def objections(bundle: Bundle, target: str) -> Iterator[Objection]:
    """By the ε that holds on that server, whatever the report's verdict says."""
    uncovered, overspent = "allow_no_guarantee", "allow_over_budget"
    privacy = bundle.report.privacy
    if not (guarantee := guarantee_on_server(bundle, target)):
        help = "build it again, without --skip_dp_aggregator or exact_metrics"
        yield Objection(uncovered, "the task has no privacy guarantee", help)
        return
    plan, history = read_plan(bundle), stored_history(bundle.report)
    if found := weaknesses(bundle):
        yield Objection(uncovered, found[0].message, "build it again with this release")
    elif plan.request.exact_metrics:
        message = "the task's metrics are exact, so they can give a participant away, and no ε covers them"
        yield Objection(uncovered, message, "build it again, without exact_metrics")
    elif privacy.tasks[-1].releases_exact_values:  # Format 2 took any model that adapt() had filled.
        yield Objection(
            uncovered, f"no ε covers this: {privacy.not_covered[0]}", "build it again with this release"
        )
    elif why := why_outdated(bundle, targets_named([target])[0]):
        yield Objection(uncovered, why, "build it again with this release")
    if history.why_no_total:
        message = f"no ε holds for all the tasks together, since {history.why_no_total}"
        yield Objection(uncovered, message, "build it from another model or with public_data_tasks")
    elif unsure := next(filter(may_miss_a_condition, history.counted), None):
        message = (
            f"the record of the earlier task {quoted(unsure.name)} may count on a separation that ODP forgets"
        )
        yield Objection(uncovered, message, "build it with that task's bundle in earlier_tasks")

    place, unmet = targets_named([target])[0].server, [each for each in guarantee.unmet if each.without]
    help = (
        "change the spec and build again: " + "; ".join(each.help for each in unmet)
        if unmet
        else "build it without --skip_dp_check"
    )
    if guarantee.epsilon > privacy.target_epsilon:
        message = (
            f"on {place} the task spends ε = {at_most(guarantee.epsilon)} at δ = {at_most(guarantee.delta)}, "
            f"over its budget of {exactly(privacy.target_epsilon)}"
        )
        yield Objection(overspent, ". ".join([message, *(each.description[:-1] for each in unmet)]), help)
    elif (limit := privacy.total_target_epsilon) and (
        total := holding_total(guarantee, plan, history.counted)
    ) > limit:
        message = f"with the earlier tasks it spends ε = {at_most(total)}, over the total budget of {exactly(limit)}"
        if any(task.conditions for task in history.counted):
            message += ", without the conditions of their ε"
            help = "build it with a lower dp_target_epsilon or a higher dp_total_epsilon"
        yield Objection(overspent, message, help)


def spent_of_total(population: Population) -> str:
    """For a population that has had a task with a guarantee."""
    assert population.terms
    total = "with no limit" if population.total == math.inf else f"of a total of {exactly(population.total)}"
    return f"ε = {at_most(population.spent())} at δ = {at_most(population.terms.delta)}, {total}"


def spent_after(bundle: Bundle, target: str, rounds: int) -> Spent | None:
    if not (guarantee := guarantee_on_server(bundle, target)):
        return None
    plan = read_plan(bundle)
    if plan.request.counts_in_full:
        rounds = plan.request.rounds
    stated = _epsilon(Accountant.for_plan(plan), plan, rounds, plan.epsilon)
    if not guarantee.unmet:
        return Spent(stated, plan.request.delta, None, ())
    conditions = tuple(each.description for each in guarantee.unmet)
    return Spent(
        _epsilon(guarantee.accountant, plan, rounds, guarantee.epsilon), guarantee.delta, stated, conditions
    )


def _epsilon(accountant: Accountant, plan: PrivacyPlan, rounds: int, of_all_rounds: float) -> float:
    """The accountant takes 0 rounds to mean all. A bound for more rounds holds for fewer."""
    return min(accountant.epsilon(plan.noise_multiplier, rounds), of_all_rounds) if rounds else 0.0
