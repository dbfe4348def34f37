"""Reads the records of earlier tasks from their bundles and reports, and from the model."""

import dataclasses
import json
import pathlib
from collections.abc import Collection, Sequence

from google.protobuf import json_format

from task_builder.bundle import layout
from task_builder.bundle.reading import load_bundle
from task_builder.models.privacy_record import parse_record, read_record
from task_builder.privacy.history import (
    EARLIER_TASKS,
    SEPARATION,
    STATISTICS,
    UNKNOWN_ORIGIN,
    History,
    is_sound,
)
from task_builder.privacy.plan import Condition
from task_builder.proto.privacy_report_pb2 import TaskRecord
from task_builder.proto.report_pb2 import TaskReport
from task_builder.report.statement.restating import bundle_records
from task_builder.runtime.stored import NewerFormatError
from task_builder.spec.statistics import Statistics, read_statistics
from task_builder.support.diagnostics import Diagnostic, InputError, error, printable, quoted, warning
from task_builder.targets import targets_named

_MAX_REPORT_BYTES = 64 << 20


@dataclasses.dataclass(frozen=True)
class FoundStatistics:
    statistics: Statistics | None = None
    tasks: Sequence[TaskRecord] = ()  # That found them.
    problems: Sequence[Diagnostic] = ()


def read_found_statistics(path: pathlib.Path | None, units: Collection[str]) -> FoundStatistics:
    """Of data.statistics. Statistics that cannot be counted are not given."""
    if path is None:
        return FoundStatistics()
    try:
        statistics = read_statistics(path)
        tasks = parse_record(json.dumps(statistics.privacy_record))
    except InputError as failure:
        cause, help = failure.diagnostics[0].message, failure.diagnostics[0].help
    except (NewerFormatError, ValueError, TypeError):
        cause, help = "its privacy record cannot be read", "export the statistics again"
    else:
        if not (cause := _clash(TaskRecord(name=tasks[-1].name, units=tasks[-1].units), units)):
            return FoundStatistics(statistics, tasks)
        help = "find the statistics with this task's unit of privacy and targets"
    message = f"cannot use the statistics at {printable(str(path))}: {cause}"
    return FoundStatistics(problems=[error(message, help, field=STATISTICS)])


def read_history(
    paths: Sequence[pathlib.Path],
    model: pathlib.Path | None,
    units: Collection[str],
    public: Collection[str],
    statistics: FoundStatistics,
) -> History:
    """`units` are the new task's, and `public` its public_data_tasks. A file's faults go into `problems`."""
    problems = list(statistics.problems)
    tasks: list[TaskRecord] = []
    origin = UNKNOWN_ORIGIN
    try:
        if model and (tasks := read_record(model)):
            origin = next((_origin(task) for task in reversed(tasks) if not task.only_evaluates), origin)
    except InputError as failure:
        problems += failure.diagnostics

    tasks += statistics.tasks
    listed: dict[str, pathlib.Path] = {}
    for path in paths:
        try:
            found = _records_at(path)
        except InputError as failure:
            cause = failure.diagnostics[0]
            message = f"cannot count the earlier task at {printable(str(path))}: {cause.message}"
            problems.append(error(message, cause.help, field=EARLIER_TASKS))
            continue
        if clash := _clash(found[-1], units):
            help = "take it out: an ε for one unit of privacy cannot be added to an ε for another"
            problems.append(error(f"cannot count {printable(str(path))}: {clash}", help, field=EARLIER_TASKS))
        elif found[-1].id in listed:
            problems.append(_listed_twice(listed[found[-1].id], path))
        listed.setdefault(found[-1].id, path)
        tasks += found

    distinct: dict[str, TaskRecord] = {}
    for task in tasks:
        # A model and a bundle may have one task's record from different releases. The later knows more conditions.
        if task.targets or task.id not in distinct:
            distinct[task.id] = task
    declared = {task.id for task in tasks if task.public_data}
    reasons, counted = [], []
    for task in distinct.values():
        if not (reason := _why_not_added(task, units)):
            task.public_data = False
            counted.append(task)
        elif task.id in declared or task.name in public:
            task.public_data = True
        else:
            reasons.append(reason)
    return History(tuple(distinct.values()), origin, next(iter(reasons), ""), tuple(problems), tuple(counted))


def _records_at(path: pathlib.Path) -> list[TaskRecord]:
    help = "give a bundle's folder or its report.json, relative to the spec"
    try:
        if path.is_dir():
            found = bundle_records(load_bundle(path))
        elif path.is_file():
            found = _records_in_report(path)
        else:
            raise InputError.of("there is no such file or folder", help)
    except OSError as failure:
        raise InputError.of(failure.strerror or "it cannot be read", help) from None
    except (json_format.ParseError, TypeError, ValueError, RecursionError):
        raise InputError.of("it is not a task's report", help) from None
    if not all(map(is_sound, found)):
        raise InputError.of("its privacy figures are damaged", "restore it from a good copy")
    return found


def _records_in_report(path: pathlib.Path) -> list[TaskRecord]:
    with path.open("rb") as file:
        report = json_format.Parse(file.read(_MAX_REPORT_BYTES), TaskReport(), ignore_unknown_fields=True)
    if not report.privacy.verdict:
        raise ValueError("it has no verdict")
    if report.privacy.tasks and not _misses_a_condition(report):
        report.privacy.tasks[-1].targets[:] = report.task.targets
        return list(report.privacy.tasks)
    if path.name != layout.REPORT_JSON or not path.with_name(layout.MANIFEST).is_file():
        raise InputError.of("this report is from an earlier release", "give its whole bundle")
    return bundle_records(load_bundle(path.parent))


def _misses_a_condition(report: TaskReport) -> bool:
    """A report of format 2 took ODP to keep the separation."""
    privacy = report.privacy
    is_lacking = any(target.lacks(Condition.SEPARATION) for target in targets_named(report.task.targets))
    is_named = any(each.field == SEPARATION for each in privacy.conditions)
    return is_lacking and privacy.participation.gap > 1 and not is_named


def _origin(task: TaskRecord) -> str:
    if task.simulated:
        return (
            f"From a simulation of the task {quoted(task.name)}. No guarantee covers the data that it read."
        )
    if task.no_guarantee:
        return f"From the task {quoted(task.name)}, which has no privacy guarantee."
    return f"From the task {quoted(task.name)}, by the model's privacy record."


def _why_not_added(task: TaskRecord, units: Collection[str]) -> str:
    if task.no_guarantee:
        return f"the earlier task {quoted(task.name)} has no guarantee: {printable(task.no_guarantee)}"
    return _clash(task, units)


def _clash(task: TaskRecord, units: Collection[str]) -> str:
    """A task with no server of ours has no unit of its own: its participant may be a device or a site."""
    theirs, ours = (set(each) or {"device", "site"} for each in (task.units, units))
    if task.no_guarantee or theirs & ours:
        return ""
    theirs_text, ours_text = (printable(" or ".join(sorted(each))) for each in (theirs, ours))
    return f"the earlier task {quoted(task.name)} protects a {theirs_text}, and this one a {ours_text}"


def _listed_twice(first: pathlib.Path, second: pathlib.Path) -> Diagnostic:
    return warning(
        f"{printable(str(first))} and {printable(str(second))} have the same spec and model, "
        "so they count as one task",
        "list it once; if it ran twice, build it with another --population_name and list that too",
        field=EARLIER_TASKS,
    )
