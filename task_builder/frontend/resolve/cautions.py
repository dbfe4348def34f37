"""Warns of a spec that is valid, but is unlikely to do what its writer meant."""

from task_builder.diagnostics import warning
from task_builder.frontend.resolve.limits import shown
from task_builder.frontend.resolve.section import Section
from task_builder.frontend.task import Task
from task_builder.privacy.plan import ASSUMED_POPULATION, PrivacyPlan

_PRIVACY_BLOCKS = ("differential_privacy", "policies.model_release_policy", "policies.min_separation_policy")


def check_nulls(root: Section) -> None:
    """A script that fails to find a value writes null. Call this once the defaults are filled in."""
    for path, location in root.findings.spec.nulls.items():
        is_privacy = (
            path == "policies" or path.startswith(_PRIVACY_BLOCKS) or path.endswith(".max_participations")
        )
        if is_privacy and root.is_sound(path):
            message = f"{path} is null, which means unset{_outcome(root, path)}"
            help = "give the value that you want, or remove the field"
            root.findings.diagnostics.append(warning(message, help, field=path, location=location))


def _outcome(root: Section, path: str) -> str:
    block, _, name = path.rpartition(".")
    section = root[block] if block else root
    field = section.message.DESCRIPTOR.fields_by_name[name]
    if field.message_type or not section.has(name):
        return ""
    value = getattr(section.message, name)
    return (
        f", so it becomes {field.enum_type.values_by_number[value].name if field.enum_type else shown(value)}"
    )


def check_rounds_can_fill(root: Section, task: Task, plan: PrivacyPlan | None) -> None:
    """Separation is counted in rounds, so a round that cannot fill frees nobody, and the task waits for ever."""
    if not (training := task.built_training):
        return
    from task_builder.runtime.participation import Limits  # It imports NumPy.

    settings, goal = root["differential_privacy"], training.cohort.report_goal
    gap, cap = max(task.minimum_separation, 1), plan.request.max_participations if plan else None
    population = settings.message.population_size or ASSUMED_POPULATION
    needed = Limits(gap, cap).fewest_participants(goal, task.rounds)
    if population >= needed:
        return
    if population < goal * min(gap, task.rounds):
        filled, rule = population // goal, f"a minimum_separation of {gap:,}"
    else:
        filled, rule = population * (cap or task.rounds) // goal, f"max_participations of {cap:,}"
    size = "is" if settings.has("population_size") else "is assumed to be"
    settings.warn(
        "population_size",
        f"{size} {population:,}, which fills at most {filled:,} of the {task.rounds:,} rounds at a report_goal "
        f"of {goal:,} and {rule}; the whole task needs {needed:,}",
        "lower report_goal, minimum_separation or the rounds, raise max_participations, or correct population_size",
    )
