"""Resolves what a server needs to run a task: its population, its cohorts and its artifacts' places."""

import fractions
import math
import numbers
import re

from task_builder.spec.resolve.options import ResolveOptions
from task_builder.spec.resolve.section import Section
from task_builder.spec.task import Cohort
from task_builder.support.diagnostics import Diagnostic, error, quoted

DEFAULT_OVER_SELECTION = 0.3
_MOST_DROPOUTS = 0.9  # The largest over_selection_rate makes up for this.
MAX_NAME_LENGTH = 128
_SAFE_NAME = re.compile(rf"(?!.*\.\.)\w[\w.-]{{0,{MAX_NAME_LENGTH - 1}}}", re.ASCII)
_NAME_HELP = (
    f"use up to {MAX_NAME_LENGTH} ASCII letters, digits, underscores, hyphens and single dots, "
    "and start with neither a hyphen nor a dot"
)
_URL_FIELDS = ("plan_url", "client_plan_url", "checkpoint_url")


def as_written(value: float) -> fractions.Fraction:
    """The decimal that the user wrote. In floating point, ⌊100 · (1 + 0.15)⌋ would be 114."""
    return fractions.Fraction(repr(value))


def resolve_population_name(root: Section, options: ResolveOptions) -> str:
    if options.population_name:
        root.message.population_name = options.population_name
        if not _SAFE_NAME.fullmatch(options.population_name):
            message = f"--population_name {_unsafe(options.population_name)}"
            root.findings.diagnostics.append(error(message, _NAME_HELP))
    elif root.require("population_name", 'name the devices that run the task: population_name: "my_task"'):
        check_population_name(root, "population_name")
    return root.message.population_name


def check_population_name(section: Section, name: str) -> None:
    value = getattr(section.message, name)
    if not _SAFE_NAME.fullmatch(value):
        section.error(name, _unsafe(value), _NAME_HELP)


def _unsafe(name: str) -> str:
    return f"is {quoted(name)}, which is not safe in a path or a URL"


def resolve_cohort(section: Section) -> Cohort:
    """Reads a RuntimeConfig, or the same three fields of an Evaluation."""
    goal = section.require("report_goal", "give the number of devices in a round, as in report_goal: 100")
    rate = section.get("over_selection_rate", DEFAULT_OVER_SELECTION, zero_help="for none, write 1e-9")
    return Cohort(goal, over_selected(goal, rate), section.message.example_selector_uri)


def over_selected(goal: int, rate: float) -> int:
    return math.floor(goal * (1 + as_written(rate)))


def why_no_dropouts(share: object) -> Diagnostic | None:
    if isinstance(share, numbers.Real) and 0 <= float(share) <= _MOST_DROPOUTS:
        return None
    help = (
        f"give a share from 0 to {_MOST_DROPOUTS}: 0.2 means that 20% of those who are invited send nothing"
    )
    return error(f"--dropouts is {share!r}", help)


def check_artifact_urls(owner: Section, options: ResolveOptions) -> None:
    urls = owner["artifact_building"]
    if options.build_artifact_only and not owner.has("artifact_building"):
        owner.require("artifact_building", f"add it, with {', '.join(_URL_FIELDS)}", "--build_artifact_only")
    elif options.build_artifact_only:
        for name in _URL_FIELDS:
            urls.require(name, "give the URL to upload this artifact to", "--build_artifact_only")


def check_distinct_urls(*owners: Section) -> None:
    seen: dict[str, str] = {}
    for urls in (owner["artifact_building"] for owner in owners):
        for name in filter(urls.has, _URL_FIELDS):
            url = getattr(urls.message, name)
            if url in seen:
                message = f"is {quoted(url)}, the same as {seen[url]}"
                urls.error(name, message, "give each artifact its own URL, or one overwrites the other")
            seen.setdefault(url, urls.path_of(name))
