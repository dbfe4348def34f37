"""The privacy that a task has spent on one server, some way through its rounds."""

import dataclasses

from task_builder.bundle.reading import Bundle
from task_builder.privacy.accountant import Accountant
from task_builder.privacy.plan import PrivacyPlan
from task_builder.report.restating import stored_plan
from task_builder.report.served import Served, as_served
from task_builder.report.verdict import has_guarantee
from task_builder.targets import records


@dataclasses.dataclass(frozen=True)
class Spent:
    epsilon: float  # It holds on that server, with no condition.
    delta: float
    # If the report's ε counts on something that this server does not provide: the ε that does so, and on what.
    conditional_epsilon: float | None
    conditions: tuple[str, ...]


def served_by(bundle: Bundle, target: str) -> Served | None:
    """What the bundle's other targets lack makes no difference here. None if there is no guarantee."""
    return as_served(stored_plan(bundle), records([target])) if has_guarantee(bundle.report) else None


def spent_after(bundle: Bundle, target: str, rounds: int) -> Spent | None:
    if not (served := served_by(bundle, target)):
        return None
    plan = stored_plan(bundle)
    if (
        plan.request.records
    ):  # Sites also pay for rounds that the server did not apply, and it has no count of those.
        rounds = plan.request.rounds
    stated = _epsilon(Accountant.for_plan(plan), plan, rounds, plan.epsilon)
    if not served.unmet:
        return Spent(stated, plan.request.delta, None, ())
    conditions = tuple(each.description for each in served.unmet)
    return Spent(_epsilon(served.accountant, plan, rounds, served.epsilon), served.delta, stated, conditions)


def _epsilon(accountant: Accountant, plan: PrivacyPlan, rounds: int, of_all_rounds: float) -> float:
    """The accountant takes 0 rounds to mean all. A bound for more rounds holds for fewer."""
    return min(accountant.epsilon(plan.noise_multiplier, rounds), of_all_rounds) if rounds else 0.0
