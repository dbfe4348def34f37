"""Resolves the evaluation task."""

import math
import re

from task_builder.frontend.resolve import serving
from task_builder.frontend.resolve.limits import shown
from task_builder.frontend.resolve.options import ResolveOptions
from task_builder.frontend.resolve.section import Section
from task_builder.frontend.task import Evaluation, Mode

# The server shares devices between tasks in proportion to their weights.
TRAINING_WEIGHT = 100
MAX_WEIGHT = 10_000
_SELECTOR = re.compile(r"every_(\d{1,9})_(round|hour)s?", re.ASCII)


def resolve_evaluation(section: Section, mode: Mode, population: str, options: ResolveOptions) -> Evaluation:
    if section.has("source_training_population") and section.message.source_training_population != population:
        serving.check_population_name(section, "source_training_population")
    if mode is Mode.EVAL_ONLY and not (options.build_artifact_only or options.serving.evaluates_once):
        section.require(
            "source_training_task_id", "give the id of the training task to evaluate", "EVAL_ONLY"
        )
    serving.check_artifact_urls(section, options)
    period, unit = _checkpoint_period(section)
    return Evaluation(
        cohort=serving.resolve_cohort(section),
        every_rounds=period if unit == "round" else None,
        every_hours=period if unit == "hour" else None,
        traffic_weight=_traffic_weight(section),
        source_population=section.get("source_training_population", population),
        source_task_id=section.message.source_training_task_id,
        max_participations=section.message.max_participations or None,
    )


def _checkpoint_period(section: Section) -> tuple[int, str]:
    written = section.get("checkpoint_selector", "every_1_round")
    match = _SELECTOR.fullmatch(written.strip().lower().replace("-", "_"))
    if not match or not int(match[1]):
        section.error(
            "checkpoint_selector",
            f"is {shown(written)}, which " + ("selects nothing" if match else "is not a selector"),
            'write "every_K_round" or "every_K_hour" with K from 1 to 999999999, as in "every_10_round"',
        )
        return 1, "round"
    section.message.checkpoint_selector = f"every_{int(match[1])}_{match[2]}"
    return int(match[1]), match[2]


def _traffic_weight(section: Section) -> int:
    share = serving.as_written(section.message.evaluation_traffic)
    return MAX_WEIGHT if share == 1 else min(math.floor(TRAINING_WEIGHT * share / (1 - share)), MAX_WEIGHT)
