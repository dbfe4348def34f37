"""What is said about a run, in the terminal, in its folder and on its page."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from task_builder.bundle import layout
from task_builder.bundle.reading import Bundle
from task_builder.local.runs import run_folder
from task_builder.local.runs.data_summary import share_below
from task_builder.local.runs.datasets import Datasets
from task_builder.local.runs.metric_names import is_curve
from task_builder.local.runs.options import SimulationOptions
from task_builder.local.runs.scenario import EvaluationSchedule, Participation, Scenario
from task_builder.proto.spec_pb2 import TaskConfig
from task_builder.report.render.page import render_page
from task_builder.report.sections.simulation import SimulationRecord
from task_builder.report.statement.restating import current_report, weaknesses
from task_builder.runtime.files import write_private
from task_builder.runtime.round.graphs import BY_SITE, STANDARD_ERROR
from task_builder.support.diagnostics import Diagnostic, warning

NO_CLAIM = "The report's ε is that of the real task. None is claimed for this run's checkpoints or metrics."
TRAINS_NOTHING = "The bundle trains nothing, so this run evaluates its initial model."
FLATTERED = "Evaluation uses the training clients, which flatters the model. --eval_data gives held-out data."


def privacy_caveats(scenario: Scenario, options: SimulationOptions) -> Iterator[str]:
    if options.seed is not None:
        yield "This run is seeded, so it is not private: whoever knows or guesses the seed can remove the noise."
    yield from stand_in(scenario)


def stand_in(scenario: Scenario) -> Iterator[str]:
    if scenario.participation and scenario.scale != 1:
        yield (
            f"A stand-in cohort of {scenario.participation.cohort:,} plays the report goal of "
            f"{scenario.report_goal:,}, with the noise scaled to match. Each client counts "
            f"{scenario.scale:,.6g} times, so this run is not private."
        )


def caveats(scenario: Scenario, options: SimulationOptions, datasets: Datasets) -> Iterator[str]:
    yield from privacy_caveats(scenario, options)
    if rules := scenario.participation:
        yield NO_CLAIM
        yield from scaled_limits(rules, scenario.rounds)
        yield from small_clients(datasets, rules.min_examples)
        if rules.poisson:
            clients = len(datasets.training.ids)
            groups = rules.groups_among(clients)
            turns = f"one round in {groups:,} " * (groups > 1)
            yield (
                f"Poisson sampling draws from the data's {clients:,} clients, not the spec's population: each joins "
                f"{turns}with probability {min(rules.invited * groups / clients, 1):.3g}, "
                f"for a mean cohort of {min(rules.invited, clients):,}."
            )
            if groups < rules.groups:
                yield f"The data has too few clients for the task's {rules.groups:,} groups. The noise is the task's."
    else:
        yield TRAINS_NOTHING
    if scenario.evaluation:
        yield from _evaluation_caveats(scenario, scenario.evaluation, datasets)


def small_clients(datasets: Datasets, least: int) -> Iterator[str]:
    if least > 1 and (share := share_below(datasets.training, least)):
        yield (
            f"About {math.ceil(100 * share)}% of the clients have fewer than min_example_count ({least:,}) examples. "
            "They are invited like any other, and send zeros."
        )


def scaled_limits(rules: Participation, rounds: int) -> Iterator[str]:
    kept, changes = rules.until(rounds), []
    if kept.gap < min(rules.gap, rounds):
        changes.append(f"the minimum separation is {kept.gap:,} here, not {rules.gap:,}")
    if kept.most_rounds != rules.most_rounds:
        changes.append(f"a client joins up to {kept.most_rounds:,} rounds, not {rules.most_rounds:,}")
    if changes:
        yield (
            f"With only {rules.few_clients:,} clients, {', and '.join(changes)}. "
            "The noise is still the real task's."
        )


def _evaluation_caveats(
    scenario: Scenario, schedule: EvaluationSchedule, datasets: Datasets
) -> Iterator[str]:
    if schedule.in_hours:
        yield "The spec schedules evaluation by the hour. Here a round counts as one hour."
    share = scenario.rounds / schedule.period
    evaluations = math.ceil(share) if scenario.rounds == schedule.last_round else math.floor(share)
    if not evaluations:
        first = min(schedule.period, schedule.last_round)
        yield f"Nothing is evaluated: the first evaluation is due after round {first:,}."
    elif scenario.participation and not datasets.held_out:
        yield FLATTERED
    if not datasets.pooled and (clients := len(datasets.evaluation.ids)) < schedule.goal:
        yield f"Evaluation has only {clients:,} clients, for a report goal of {schedule.goal:,}."
    clients = len(datasets.evaluation.ids)
    taken = clients if datasets.pooled else min(clients, schedule.goal)
    if schedule.noised_for and taken != schedule.noised_for:
        yield f"Evaluation has the noise of a report goal of {schedule.noised_for:,}, which the data stands in for."
    most = schedule.most_evaluations
    if most and (taken + schedule.over_selected) * evaluations > most * clients:
        yield f"The data has too few clients to keep the evaluation's max_participations of {most:,}."


def settings(scenario: Scenario, options: SimulationOptions, datasets: Datasets) -> dict[str, str]:
    clients = f"{len(datasets.training.ids):,}"
    if options.split:
        clients += (
            f", split with label skew {options.label_skew:g}" if options.label_skew else ", split evenly"
        )
    found = {"Clients": clients}
    if rules := scenario.participation:
        found["Clients in a round"] = f"{rules.invited:,}{' on average' if rules.poisson else ''}"
    if options.dropouts is not None:
        found["Dropouts"] = f"{100 * options.dropouts:.4g}% of those invited"
    if schedule := scenario.evaluation:
        available = len(datasets.evaluation.ids)
        source = f"{min(schedule.goal, available):,} {'held-out ' if datasets.held_out else ''}clients"
        if datasets.pooled:
            source = f"all {sum(map(datasets.evaluation.count, range(available))):,} held-out examples"
        period = "round" if schedule.period == 1 else f"{schedule.period:,} rounds"
        found["Evaluation"] = f"every {period}, on {source}"
    found["Device runtime"] = options.device_runtime
    found["Randomness"] = "fresh entropy" if options.seed is None else "from a seed (not private)"
    return found


# By the metric that counts the devices it happened to.
_TROUBLES = {
    "train/non_finite_devices": (
        "devices reported NaN or infinity in training",
        "their results are left out; lower client_learning_rate, or check the scale of the inputs",
    ),
    "aggregator/zeroed_updates": (
        "updates were zeroed for being not finite, or far above the clip norm",
        "lower client_learning_rate, or check the scale of the inputs",
    ),
    "eval/non_finite_devices": (
        "devices reported NaN or infinity in evaluation",
        "their results are left out; lower server_learning_rate, or check the scale of the inputs",
    ),
}


def troubles(metrics: Mapping[str, np.ndarray]) -> Iterator[Diagnostic]:
    for name, (what, help) in _TROUBLES.items():
        if name in metrics and len(rounds := np.flatnonzero(metrics[name] > 0)):
            total = int(np.nansum(metrics[name]))
            yield warning(f"{what} ({total:,} in all, first in round {rounds[0] + 1:,})", help)


def write_page(
    bundle: Bundle,
    config: TaskConfig,
    run: run_folder.Simulation,
    settings: Mapping[str, str],
    *,
    seeded: bool = False,
    kind: str = SimulationRecord.kind,
) -> None:
    record = SimulationRecord(
        caveats=(
            *run.caveats,
            *(f"Warning: {each.message}." for each in run.warnings if each not in weaknesses(bundle)),
        ),
        settings={"Rounds": f"{run.rounds:,} of {bundle.report.task.rounds:,}", **settings},
        curves={name: curve for name, curve in run.metrics.items() if is_curve(name)},
        seeded=seeded,
        standard_errors={
            name: errors for name in run.metrics if (errors := run.metrics.get(name + STANDARD_ERROR))
        },
        kind=kind,
        by_site={name: curve for name, curve in run.metrics.items() if name.startswith(BY_SITE)},
        baselines=run.baselines,
    )
    page = render_page(current_report(bundle), config, bundle.manifest.files, record)
    with run_folder.writing(run.path):
        write_private(run.path / layout.REPORT_HTML, page.encode())
