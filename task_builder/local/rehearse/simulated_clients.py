"""Which of the data's clients each site or device holds, and whether they are enough to fill the rounds."""

import dataclasses
import math
import pathlib
from collections.abc import Collection, Mapping, Sequence

from task_builder.local.rehearse.participants import Participants
from task_builder.local.rehearse.server_folder import evaluated_rounds
from task_builder.local.runs.datasets import Datasets
from task_builder.runtime.data import Clients, write_records
from task_builder.runtime.people import rows_by_person
from task_builder.runtime.round.graphs import EVALUATION, TRAINING
from task_builder.runtime.round.participation import Limits
from task_builder.runtime.schema import Feature
from task_builder.runtime.server.rules import EvaluationRules, Rules, TrainingRules
from task_builder.runtime.site.ledger import BUDGET_SETTING
from task_builder.spec.resolve.records import site_name
from task_builder.support.diagnostics import InputError
from task_builder.targets.nvflare.job import settings

MOST_SITES = 12  # Each is two processes, and one of them loads TensorFlow.


@dataclasses.dataclass(frozen=True)
class Device:
    name: str  # The server's ledger keeps it, so it does not quote the data.
    clients: Clients
    index: int
    phases: tuple[str, ...]

    @property
    def client(self) -> str:
        return self.clients.ids[self.index]

    def examples(self) -> list[bytes]:
        return self.clients.examples(self.index)


@dataclasses.dataclass(frozen=True)
class Site:
    name: str
    examples: Mapping[str, Sequence[bytes]] = dataclasses.field(repr=False)  # By phase.

    @property
    def phases(self) -> tuple[str, ...]:
        return tuple(self.examples)


def devices_for(datasets: Datasets, rules: Rules) -> list[Device]:
    """Held-out clients only evaluate, and then the others only train. One with too few examples is a device too."""
    groups = [("client", datasets.training, rules.phases)]
    if datasets.held_out:
        groups = [("client", datasets.training, (TRAINING,))] if rules.training else []
        groups.append(("held-out", datasets.evaluation, (EVALUATION,)))
    return [
        Device(f"{kind}-{index + 1}", clients, index, phases)
        for kind, clients, phases in groups
        for index in range(len(clients.ids))
    ]


def sites_for(datasets: Datasets, rules: Rules, person: Feature | None) -> list[Site]:
    """The server may ask any site for either phase, so held-out data is dealt out, unless it names the sites."""
    clients = datasets.training if rules.training else datasets.evaluation
    if (count := len(clients.ids)) > MOST_SITES:
        raise InputError.of(
            f"the data has {count:,} clients, and a rehearsal starts at most {MOST_SITES} sites, "
            "since each takes half a gigabyte of memory",
            f"deal the examples out anew with --split {MOST_SITES} or fewer; for devices, build the edge target",
        )
    sites, is_listed = [], bool(rules.records and rules.records.sizes)
    for index in range(count):
        examples = dict.fromkeys(rules.phases, clients.examples(index))
        if rules.training and datasets.held_out:
            examples[EVALUATION] = _held_out_share(datasets, index, count, person)
            if len(examples[EVALUATION]) < least_examples(rules):
                message = (
                    f"--eval_data is too small to give each of the {count:,} sites examples to evaluate on"
                )
                help = (
                    "give it a client for each site, or no client column, so that its examples are dealt out"
                )
                raise InputError.of(message, help)
        sites.append(Site(site_name(clients.ids[index]) if is_listed else f"site-{index + 1}", examples))
    return sites


def _held_out_share(datasets: Datasets, place: int, sites: int, person: Feature | None) -> list[bytes]:
    clients, own = datasets.evaluation, datasets.training.ids[place]
    indices = range(len(clients.ids))
    if datasets.pooled:
        examples = [example for index in indices for example in clients.examples(index)]
        if person:
            return [examples[row] for rows in rows_by_person(examples, person)[place::sites] for row in rows]
        return examples[place::sites]
    if sorted(clients.ids) == sorted(datasets.training.ids):
        return clients.examples(clients.ids.index(own))
    return [example for index in indices[place::sites] for example in clients.examples(index)]


def least_examples(rules: Rules) -> int:
    return max(rules.min_example_count, 1)


def require_enough(rules: Rules, rounds: int, phases: Sequence[Collection[str]], *, as_devices: bool) -> None:
    """`phases` has, for each site or device, those that it can take part in."""
    trainers, evaluators = (sum(phase in each for each in phases) for phase in (TRAINING, EVALUATION))
    if rules.training:
        _require_trainers(rules.training, rounds, trainers, as_devices)
    if rules.evaluation and (evaluations := len(evaluated_rounds(rules, rounds))):
        _require_evaluators(rules.evaluation, evaluations, evaluators, as_devices)


def _require_trainers(rules: TrainingRules, rounds: int, found: int, as_devices: bool) -> None:
    goal, largest = rules.report_goal, max(rules.max_aggregation_size, rules.report_goal)
    if rules.sampling_odds:
        chosen, population = rules.sampling_odds
        needed = rules.quorum
        demand = f"sampling {chosen:,} in {population:,} for a report goal of {goal:,} needs"
        settings = "population_size"
    else:
        needed = _fewest(rules.limits, goal, largest, rounds, as_devices)
        size = f"{goal:,} to {largest:,}" if as_devices and largest > goal else f"{goal:,}"
        limits = [f"a minimum separation of {rules.gap:,}"] if min(rules.gap, rounds) > 1 else []
        if _cap_binds(rules.limits, rounds):
            limits.append(f"max_participations {rules.max_participations:,}")
        within = f", with {' and '.join(limits)}," if limits else ""
        demand = (
            f"{rounds:,} rounds of {size} clients{within} need"
            if rounds > 1
            else f"a round of {size} clients needs"
        )
        settings = "report_goal"
    if found < needed:
        raise InputError.of(
            f"{demand} {needed:,} clients, and the data has {found:,}",
            f"a rehearsal has no stand-in cohort: build with a smaller {settings}, give more data, "
            f"or deal the examples out anew with --split {needed}",
        )


def _require_evaluators(rules: EvaluationRules, evaluations: int, found: int, as_devices: bool) -> None:
    goal, limits = rules.report_goal, Limits(most_rounds=rules.max_participations)
    needed = _fewest(limits, goal, max(rules.max_aggregation_size, goal), evaluations, as_devices)
    if found < needed:
        demand = f"an evaluation with a report goal of {goal:,} needs"
        if needed > goal:
            cap = f"max_participations {limits.most_rounds:,}"
            demand = f"{evaluations:,} evaluations of {goal:,} clients, with {cap}, need"
        raise InputError.of(
            f"{demand} {needed:,} clients, and {found:,} can evaluate",
            "build with a smaller report_goal for the evaluation, or give more data",
        )


def _fewest(limits: Limits, goal: int, largest: int, rounds: int, as_devices: bool) -> int:
    """Sites take turns. Devices are taken as they come, so the last round must be full even in the worst order."""
    if not as_devices:
        return limits.fewest_participants(goal, rounds)
    resting = largest * (min(limits.gap, rounds) - 1)
    used_up = 0
    if limits.most_rounds and _cap_binds(limits, rounds):
        used_up = largest * (rounds - limits.gap) // limits.most_rounds
    return goal + resting + used_up


def _cap_binds(limits: Limits, rounds: int) -> bool:
    return (limits.most_rounds or math.inf) < math.ceil(rounds / limits.gap)


def as_sites(sites: Sequence[Site], rules: Rules, folder: pathlib.Path) -> Participants:
    for site in sites:
        for phase, examples in site.examples.items():
            write_records(folder / site.name / f"{phase}.tfrecord", examples)
    records = rules.records
    environment = {
        settings.SITE_DATA: str(folder / "{site}" / "{phase}.tfrecord"),
        settings.SITE_SCRIPT: "",  # A script of the user's would expect the user's own files.
        # A rehearsal must not spend, or be stopped by, a real site's budget.
        settings.SITE_DIR: str(folder / "{site}" / "ledger"),
        BUDGET_SETTING: f"{records.epsilon!r} {records.delta!r}" if records else "",
        settings.SITE_TRUSTS_SERVER: "false" if records else "true",
    }
    return Participants({}, {site.name: environment for site in sites})
