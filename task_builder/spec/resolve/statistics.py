"""Resolves `mode: STATISTICS`. Its rounds run as a training phase whose update is the tally."""

import dataclasses

from task_builder.privacy.mechanisms import Mechanism
from task_builder.privacy.plan import ASSUMED_POPULATION, PrivacyPlan, PrivacyRequest, Sampling
from task_builder.privacy.server_steps import Schedule
from task_builder.spec.metrics_noise import USELESS_ERROR
from task_builder.spec.resolve import privacy, records, serving
from task_builder.spec.resolve.columns import parts_of
from task_builder.spec.resolve.options import ResolveOptions
from task_builder.spec.resolve.records import stated_unit
from task_builder.spec.resolve.section import Section
from task_builder.spec.tally import Tally
from task_builder.spec.task import Algorithm, Optimizer, Training
from task_builder.support.diagnostics import quoted

DEFAULT_BATCH_SIZE = 32
MOST_ROWS = "max_examples_per_participant"
_MOST_VALUES = 1 << 21  # In a participant's upload, and in one of its examples.
_PROCESS = "federated_learning.learning_process"
_REASON = "STATISTICS trains no model"
_PRIVACY_FIELDS = (
    "secure_aggregation",
    *("type", "noise_multiplier", "sampling", "population_size", "max_participations", MOST_ROWS),
    *("earlier_tasks", "public_data_tasks", *records.FIELDS),
)
_NO_STEP = Optimizer("SGD", 1.0, {"momentum": 0.0})


def ignore_training(root: Section) -> None:
    """Call this before the columns are resolved."""
    root.ignore(["model", "label_name", "use_daf"], _REASON)
    root["federated_learning"].ignore(["evaluation"], _REASON)
    root["policies.dataset_policy"].ignore(["max_training_batches_per_client"], "STATISTICS reads every row")
    root["data"].ignore(
        ["label_column", "weight_column", "input_columns", "fill_missing", "statistics", "statistics_task"],
        _REASON,
    )
    for section, kept in (
        (root[_PROCESS], ("runtime_config",)),
        (root["differential_privacy"], _PRIVACY_FIELDS),
    ):
        section.ignore(
            [name for name in section.message.DESCRIPTOR.fields_by_name if name not in kept], _REASON
        )
    root["data"].require("columns", 'list them, as in columns { name: "age" min: 0 max: 100 }', "STATISTICS")


def resolve_statistics(
    root: Section, options: ResolveOptions
) -> tuple[Tally, Training, PrivacyRequest | None]:
    """The request is None without noise, or if a field that the accounting rests on is at fault."""
    tally, budget = _tally(root, options), root["policies.model_release_policy"]
    if (rounds := budget.get("num_max_training_rounds", tally.fewest_rounds)) < tally.fewest_rounds:
        column = max((part.column for part in tally.trees), key=lambda each: each.longest)
        budget.error(
            "num_max_training_rounds",
            f"is {rounds}, but finding words of {column.longest} letters in {quoted(column.name)} takes "
            f"{tally.fewest_rounds} rounds",
            "raise it, remove it, or lower longest_word",
        )
    training = Training(
        algorithm=Algorithm.FED_SGD,
        client_optimizer=_NO_STEP,
        server_optimizer=_NO_STEP,
        schedule=Schedule(),
        client_epochs=1,
        proximal_strength=0.0,
        cohort=serving.resolve_cohort(root[_PROCESS]["runtime_config"]),
        privacy=None,
        release_only_noised_values=True,
    )
    privacy.check_goal_fits(root, root[_PROCESS]["runtime_config"])
    if options.skip_dp_aggregator:
        privacy.warn_of_no_noise(root)
        return tally, training, None
    return tally, training, _request(root, tally, training)


def check_statistics_are_readable(root: Section, tally: Tally, plan: PrivacyPlan) -> None:
    """Where each site adds the noise, nothing public need say how many records or people there are."""
    goal, lost = plan.request.report_goal, []
    if tally.most_rows and tally.count_error(plan) > USELESS_ERROR * goal * tally.most_rows:
        lost.append(
            f"a count's standard error is over a tenth of the {goal * tally.most_rows:,} rows that can count"
        )
    if tally.trees and not plan.request.records and (needed := tally.holders_needed(plan)) > goal:
        lost.append(f"a word or an unlisted category needs {needed:,.0f} participants to be found")
    if lost:
        root[_PROCESS]["runtime_config"].warn(
            "report_goal",
            f"is {goal:,}, which the noise will swamp: {', and '.join(lost)}",
            "raise it or dp_target_epsilon, or describe fewer columns; for a few sites, use unit: RECORD",
        )


def _tally(root: Section, options: ResolveOptions) -> Tally:
    settings, data = root["differential_privacy"], root["data"]
    tally = Tally(tuple(parts_of(root.message)) if data.is_sound("columns") else ())
    if (size := max(tally.size, sum(part.column.width for part in tally.parts))) > _MOST_VALUES:
        message = f"would have each participant work on {size:,} values, over the limit of {_MOST_VALUES:,}"
        data.error(
            "columns", message, "lower max_prefixes, bins or sequence_length, or describe fewer columns"
        )
    if stated_unit(root).within_a_site:
        settings.ignore([MOST_ROWS], f"each {stated_unit(root).value} is protected alone")
    elif not tally.summed and data.is_sound("columns"):
        settings.ignore([MOST_ROWS], "a participant's words count the same, however many rows it has")
    elif tally.summed and not options.skip_dp_aggregator:
        help = (
            "give a public figure near the most rows of a device or site: one with more counts as this many"
        )
        return Tally(tally.parts, settings.require(MOST_ROWS, help, "STATISTICS"))
    return tally


def _request(root: Section, tally: Tally, training: Training) -> PrivacyRequest | None:
    settings, budget, unit = (
        root["differential_privacy"],
        root["policies.model_release_policy"],
        stated_unit(root),
    )
    if (kind := settings.choice("type", "FIXED_GAUSSIAN")) != "FIXED_GAUSSIAN":
        message = f"is {kind}, but STATISTICS gives each round independent noise"
        settings.error("type", message, "remove it, or use FIXED_GAUSSIAN")
    records.ignore_other_units(root)
    steps = None
    if unit.within_a_site:
        settings.ignore(["sampling"], "each site reads all of its records")
        records.refuse_minimum_count(root)
        steps = records.resolve_sizes(
            root, "so large a dp_delta" * (budget.message.dp_delta > 1 / ASSUMED_POPULATION)
        )
        delta = privacy.resolve_record_delta(root, steps.records_per_site)
        # One step, which draws everyone.
        steps = dataclasses.replace(steps, records_per_site=1, batch_size=1)
    else:
        delta = privacy.resolve_delta(budget, settings)
    request = PrivacyRequest(
        mechanism=Mechanism.FIXED_GAUSSIAN,
        rounds=budget.message.num_max_training_rounds,
        minimum_separation=root["policies.min_separation_policy"].message.minimum_separation,
        max_participations=settings.message.max_participations or None,
        sampling=Sampling.NONE
        if unit.within_a_site
        else privacy.resolve_sampling(settings, "FIXED_GAUSSIAN"),
        population_size=settings.message.population_size or None,
        report_goal=training.cohort.report_goal,
        max_aggregation_size=training.cohort.max_aggregation_size,
        target_epsilon=privacy.resolve_epsilon(budget),
        delta=delta,
        noise_multiplier=settings.message.noise_multiplier or None,
        clip_norm=tally.bound,
        clipped_count_stddev=None,
        unit=unit,
        records=steps,
        sites_per_person=settings.message.sites_per_person or 1,
        finds_statistics=True,
    )
    return request if root.is_sound(settings.path, "policies", _PROCESS, "data.columns") else None
