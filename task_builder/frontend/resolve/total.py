"""Resolves the earlier tasks, and the budget that this task shares with them."""

import dataclasses
import os
import pathlib
import re

from task_builder.diagnostics import has_errors, warning
from task_builder.diagnostics.wording import quoted
from task_builder.frontend.resolve.section import Section
from task_builder.privacy.history import History, stated_cost
from task_builder.privacy.plan import PrivacyRequest

EARLIER_TASKS = "differential_privacy.earlier_tasks"


def earlier_paths(root: Section) -> list[pathlib.Path]:
    """The resolved spec is kept in another folder, so it gets them as absolute paths."""
    privacy, folder = root["differential_privacy"], root.findings.spec.folder
    paths = []
    for written in privacy.message.earlier_tasks:
        is_remote = isinstance(folder, str) and "://" in folder and not written.startswith(("/", "~"))
        if not written:
            privacy.error("earlier_tasks", "has an empty entry", "give a bundle's folder or its report.json")
        elif is_remote or re.match(r"\w+://", written):
            message = f"has {quoted(written)}, which is not on this machine"
            privacy.error("earlier_tasks", message, "download its report.json, and give the absolute path")
        else:
            paths.append(pathlib.Path(folder, os.path.expanduser(written)).absolute())
    privacy.message.earlier_tasks[:] = [str(path).encode(errors="replace").decode() for path in paths]
    return paths


def with_history(root: Section, request: PrivacyRequest, history: History) -> PrivacyRequest | None:
    """None if the total that the spec limits cannot be known."""
    if has_errors(history.problems) or not root.is_sound(EARLIER_TASKS):
        return None
    budget = root["policies.model_release_policy"]
    if not history.why_no_total:
        limit = budget.message.dp_total_epsilon or None
        return dataclasses.replace(request, earlier=stated_cost(history.tasks), total_target_epsilon=limit)
    help = (
        "start from another model, or take that task out of earlier_tasks. If it read none of these people's data, "
        "load its model in Keras and save it again, which drops the record"
    )
    if budget.has("dp_total_epsilon"):
        budget.error("dp_total_epsilon", f"cannot be kept, since {history.why_no_total}", help)
        return None
    message = f"no ε holds for all the tasks together, since {history.why_no_total}"
    field = EARLIER_TASKS if root["differential_privacy"].has("earlier_tasks") else "model.path"
    root.findings.diagnostics.append(warning(message, help, field=field))
    return request
