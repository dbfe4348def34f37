"""Follows each sum through the server's graph, to see where it goes and whether noise comes first."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping, Sequence

from task_builder.compiler.lowering.rounds import Lowered
from task_builder.graph.nodes import draws_entropy, node_name, with_callees
from task_builder.graph.pool import NodePool
from task_builder.runtime import graphs
from task_builder.runtime.graphs import Port

WEIGHTS, STATE, METRICS = "weights", "state", "metrics"


@dataclasses.dataclass(frozen=True)
class Flow:
    """Its mappings are by the sum's name."""

    reaches: Mapping[str, set[str]]  # Some of WEIGHTS, STATE and METRICS.
    reaches_without_noise: Mapping[str, set[str]]
    noises: Mapping[str, list[str]]  # The random tensors that are added to it directly.
    secret_broadcasts: Sequence[str]  # Those that depend on the noise's seed, or on noise not yet used.


@dataclasses.dataclass(frozen=True)
class _Origin:
    """What a node's value depends on. A node that calls a function depends on all that goes into it."""

    sums: frozenset[str] = frozenset()
    raw_sums: frozenset[str] = frozenset()
    random: bool = False


def trace(lowered: Lowered) -> Flow:
    pool, round_ = lowered.pool, lowered.round
    sums = {crossing.received.name for crossing in lowered.sums}
    initial, _ = _origins(pool, round_.initialize.outputs, set(), set())
    secrets = {port.name for port in round_.initialize.outputs if initial[node_name(port.tensor)].random}
    origins, noises = _origins(pool, round_.result.outputs, sums, secrets)

    reaches, reaches_without_noise = collections.defaultdict(set), collections.defaultdict(set)
    for port in round_.result.outputs:
        origin = origins[node_name(port.tensor)]
        for name in origin.sums:
            reaches[name].add(_destination(port))
        for name in origin.raw_sums:
            reaches_without_noise[name].add(_destination(port))
        if origin.random and not origin.sums:
            secrets.add(port.name)
    sent, _ = _origins(pool, round_.prepare.outputs, set(), secrets)
    leaked = [port.name for port in round_.prepare.outputs if sent[node_name(port.tensor)].random]
    return Flow(reaches, reaches_without_noise, noises, leaked)


def _destination(port: Port) -> str:
    if port.role in graphs.MODEL_ROLES:
        return WEIGHTS
    return STATE if port.role in graphs.STATE_ROLES else METRICS


def _origins(
    pool: NodePool, outputs: Iterable[Port], sums: set[str], secrets: set[str]
) -> tuple[dict[str, _Origin], dict[str, list[str]]]:
    origins: dict[str, _Origin] = {}
    noises = collections.defaultdict(list)
    for name in pool.ancestors(port.tensor for port in outputs):
        node = pool.nodes[name]
        inputs = [origins[node_name(reference)] for reference in node.input]
        own = frozenset(sums & {name})
        raw_sums = own.union(*(origin.raw_sums for origin in inputs))
        if node.op in ("Add", "AddV2"):
            for value, noise in (node.input[:2], node.input[1::-1]):
                sum_, origin = node_name(pool.source(value)), origins[node_name(noise)]
                if sum_ in sums and origin.random and not origin.sums:
                    noises[sum_].append(pool.source(noise))
                    raw_sums = frozenset()
        random = name in secrets or any(origin.random for origin in inputs)
        random = random or any(map(draws_entropy, with_callees([node], pool.library)))
        origins[name] = _Origin(own.union(*(origin.sums for origin in inputs)), raw_sums, random)
    return origins, noises
