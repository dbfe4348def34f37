"""Resolves the earlier tasks, and the budget that this task shares with them."""

import dataclasses
import os
import pathlib
import re

from task_builder.privacy.figures import at_most
from task_builder.privacy.history import EARLIER_TASKS, UNREAD_ORIGIN, History, stated_cost, way_to_a_total
from task_builder.privacy.plan import PrivacyRequest
from task_builder.spec.resolve.section import Section
from task_builder.support.diagnostics import has_errors, quoted


def earlier_paths(root: Section) -> list[pathlib.Path]:
    """The resolved spec is kept in another folder, so it gets them as absolute paths."""
    privacy, paths = root["differential_privacy"], []
    for written in privacy.message.earlier_tasks:
        if not written:
            privacy.error("earlier_tasks", "has an empty entry", "give a bundle's folder or its report.json")
        elif path := local_path(privacy, "earlier_tasks", written, "its report.json"):
            paths.append(path)
    privacy.message.earlier_tasks[:] = map(_as_text, paths)
    return paths


def statistics_path(root: Section) -> pathlib.Path | None:
    """The same for data.statistics, whose task is an earlier one too."""
    data = root["data"]
    path = local_path(data, "statistics", data.message.statistics, "it") if data.has("statistics") else None
    if path:
        data.message.statistics = _as_text(path)
    return path


def local_path(section: Section, field: str, written: str, what: str) -> pathlib.Path | None:
    folder = section.findings.spec.folder
    is_remote = isinstance(folder, str) and "://" in folder and not written.startswith(("/", "~"))
    if is_remote or re.match(r"\w+://", written):
        message = f"has {quoted(written)}, which is not on this machine"
        section.error(field, message, f"download {what}, and give the absolute path")
        return None
    return pathlib.Path(folder, os.path.expanduser(written)).absolute()


def _as_text(path: pathlib.Path) -> str:
    return str(path).encode(errors="replace").decode()


def with_history(root: Section, request: PrivacyRequest, history: History) -> PrivacyRequest | None:
    """None if the total that the spec limits cannot be known."""
    if has_errors(history.problems) or not root.is_sound(EARLIER_TASKS):
        return None
    privacy, budget = root["differential_privacy"], root["policies.model_release_policy"]
    public = {task.name for task in history.tasks if task.public_data}
    if (
        unknown := set(privacy.message.public_data_tasks) - public
    ) and history.initial_weights != UNREAD_ORIGIN:
        message = f"has {quoted(min(unknown))}, but no earlier task without a guarantee has that name"
        privacy.warn("public_data_tasks", message, "remove it; a task with a guarantee is always counted")
    if history.counted and not budget.has("dp_total_epsilon"):
        last = history.counted[-1]
        budget.error(
            "dp_total_epsilon",
            f"is missing, but the earlier task {quoted(last.name)} has spent ε = {at_most(last.epsilon)} on the "
            "same people, and this task adds to that",
            "add dp_total_epsilon to model_release_policy: the most that all the tasks may spend together",
        )
    elif history.why_no_total and not history.counted and budget.has("dp_total_epsilon"):
        budget.error(
            "dp_total_epsilon", f"cannot be kept, since {history.why_no_total}", way_to_a_total(history)
        )
    if not budget.is_sound("dp_total_epsilon"):
        return None
    limit = budget.message.dp_total_epsilon or None
    return dataclasses.replace(request, earlier=stated_cost(history.counted), total_target_epsilon=limit)
