"""Finds a spec whose fields are each valid, but that will not do what its writer meant."""

from task_builder.privacy.plan import ASSUMED_POPULATION, PrivacyPlan
from task_builder.runtime.text_encoding import is_misread_utf8, is_unicode
from task_builder.spec.resolve.limits import shown
from task_builder.spec.resolve.options import Serving
from task_builder.spec.resolve.section import Section
from task_builder.spec.task import Cohort, Task
from task_builder.spec.text.schema import blocks, is_repeated
from task_builder.support.diagnostics import quoted, warning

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


def check_rounds_can_fill(root: Section, task: Task, plan: PrivacyPlan | None, serving: Serving) -> None:
    """Separation is counted in rounds, so a round that cannot fill frees nobody, and the task waits for ever."""
    if not (training := task.built_training):
        return
    # A round invites all that it may, and each of them then rests. A sample leaves out whoever still rests.
    over_selects = serving.over_selects and not (plan and plan.samples_as_stated)
    gap, cap = max(task.minimum_separation, 1), plan.request.max_participations if plan else None
    _check_fills(root, training.cohort, over_selects, gap, cap, task.rounds, "rounds")
    if evaluation := task.evaluation:
        count = -(-task.rounds // (evaluation.every_rounds or task.rounds))
        cap = evaluation.max_participations
        _check_fills(root, evaluation.cohort, serving.over_selects, 1, cap, count, "evaluations")


def _check_fills(
    root: Section, cohort: Cohort, over_selects: bool, gap: int, cap: int | None, rounds: int, noun: str
) -> None:
    from task_builder.runtime.round.participation import Limits  # It imports NumPy.

    settings, goal = root["differential_privacy"], cohort.report_goal
    population = settings.message.population_size or ASSUMED_POPULATION
    invited = cohort.max_aggregation_size if over_selects else goal
    if population >= (needed := Limits(gap, cap).fewest_participants(goal, rounds, invited)):
        return
    if cap and population >= Limits(gap).fewest_participants(goal, rounds, invited):
        rule, remedy = f"max_participations of {cap:,}", "raise max_participations"
    else:
        rule, remedy = (
            f"a minimum_separation of {gap:,}",
            "lower minimum_separation (`build_task plan` finds it)",
        )
    size = f"a report_goal of {goal:,}" + (f", for which {invited:,} are invited," if invited > goal else "")
    is_stated = settings.has("population_size")
    (settings.error if is_stated else settings.warn)(
        "population_size",
        f"{'is' if is_stated else 'is assumed to be'} {population:,}, which cannot fill {rounds:,} {noun}: with "
        f"{size} and {rule}, they need {needed:,}",
        f"{remedy}, lower report_goal or over_selection_rate, or correct population_size",
    )


def check_decoding(root: Section) -> None:
    source = root.findings.spec.source
    if source is None or is_unicode(source.encoding):
        return
    affected = [
        (Section(block, path, root.findings), field.name, text)
        for path, block in blocks(root.message)
        for field, value in block.ListFields()
        for text in (value if is_repeated(field) else [value])
        if isinstance(text, str) and not text.isascii()
    ]
    for section, name, text in affected:
        if is_misread_utf8(text, source.encoding):
            message = f"has {quoted(text)}, which is UTF-8 in a file that mixes two encodings"
            section.error(name, message, "save all of the spec as UTF-8")
    for section, name, text in affected[:1]:
        message = f"has {quoted(text)}: the spec is not Unicode, so it was read as {source.encoding}"
        section.warn(name, message, "if that is not what you wrote, save the spec as UTF-8")
