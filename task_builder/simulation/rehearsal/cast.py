"""Which of the data's clients each site or device holds, and what it does with them."""

import dataclasses
from collections.abc import Mapping, Sequence

from task_builder.diagnostics import InputError, error
from task_builder.runtime.data import Clients
from task_builder.runtime.graphs import EVALUATION, TRAINING
from task_builder.runtime.server.rules import Rules
from task_builder.simulation.datasets import Datasets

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


def cast_devices(datasets: Datasets, rules: Rules) -> list[Device]:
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


def cast_sites(datasets: Datasets, rules: Rules) -> list[Site]:
    """The server may ask any site for either phase, so held-out data is dealt out to the sites in turn."""
    clients = datasets.training if rules.training else datasets.evaluation
    if (count := len(clients.ids)) > MOST_SITES:
        raise InputError(
            error(
                f"the data has {count:,} clients, and a rehearsal starts at most {MOST_SITES} sites, "
                "since each takes half a gigabyte of memory",
                f"deal the examples out anew with --split {MOST_SITES} or fewer; for devices, build the edge target",
            )
        )
    sites = []
    for index in range(count):
        examples = dict.fromkeys(rules.phases, clients.examples(index))
        if rules.training and datasets.held_out:
            examples[EVALUATION] = _held_out_share(datasets, index, count)
            if len(examples[EVALUATION]) < least_examples(rules):
                message = (
                    f"--eval_data is too small to give each of the {count:,} sites examples to evaluate on"
                )
                help = (
                    "give it a client for each site, or no client column, so that its examples are dealt out"
                )
                raise InputError(error(message, help))
        sites.append(Site(f"site-{index + 1}", examples))
    return sites


def _held_out_share(datasets: Datasets, place: int, sites: int) -> list[bytes]:
    clients = datasets.evaluation
    indices = range(len(clients.ids))
    if datasets.pooled:
        return [example for index in indices for example in clients.examples(index)][place::sites]
    return [example for index in indices[place::sites] for example in clients.examples(index)]


def least_examples(rules: Rules) -> int:
    return max(rules.min_example_count, 1)
