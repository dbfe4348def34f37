"""Follows each sum through the server's graph, to see where it goes and whether noise comes first."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from task_builder.lowering.pool import NodePool, node_of
from task_builder.lowering.rounds import Lowered
from task_builder.runtime import graphs
from task_builder.runtime.graphs import Port
from task_builder.runtime.seeding import RANDOM_OPS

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
    secrets = {port.name for port in round_.initialize.outputs if initial[node_of(port.tensor)].random}
    origins, noises = _origins(pool, round_.result.outputs, sums, secrets)

    reaches, reaches_without_noise = collections.defaultdict(set), collections.defaultdict(set)
    for port in round_.result.outputs:
        origin = origins[node_of(port.tensor)]
        for name in origin.sums:
            reaches[name].add(_destination(port))
        for name in origin.raw_sums:
            reaches_without_noise[name].add(_destination(port))
        if origin.random and not origin.sums:
            secrets.add(port.name)
    sent, _ = _origins(pool, round_.prepare.outputs, set(), secrets)
    leaked = [port.name for port in round_.prepare.outputs if sent[node_of(port.tensor)].random]
    return Flow(reaches, reaches_without_noise, noises, leaked)


def _destination(port: Port) -> str:
    if port.name.startswith(graphs.WEIGHTS):
        return WEIGHTS
    return METRICS if port.name.startswith(graphs.METRIC) else STATE


def _origins(
    pool: NodePool, outputs: Iterable[Port], sums: set[str], secrets: set[str]
) -> tuple[dict[str, _Origin], dict[str, list[str]]]:
    origins: dict[str, _Origin] = {}
    noises = collections.defaultdict(list)
    for name in pool.ancestors(port.tensor for port in outputs):
        node = pool.nodes[name]
        inputs = [origins[node_of(reference)] for reference in node.input]
        own = frozenset(sums & {name})
        raw_sums = own.union(*(origin.raw_sums for origin in inputs))
        if node.op in ("Add", "AddV2"):
            for value, noise in (node.input[:2], node.input[1::-1]):
                sum_, origin = node_of(pool.source(value)), origins[node_of(noise)]
                if sum_ in sums and origin.random and not origin.sums:
                    noises[sum_].append(pool.source(noise))
                    raw_sums = frozenset()
        random = name in secrets or any(origin.random for origin in inputs) or _draws_entropy(pool, node)
        origins[name] = _Origin(own.union(*(origin.sums for origin in inputs)), raw_sums, random)
    return origins, noises


def _draws_entropy(pool: NodePool, node: Any) -> bool:
    """An op with a fixed seed does not count: it gives the same numbers in every session."""

    def unseeded(op: Any) -> bool:
        return op.op in RANDOM_OPS and not any(op.attr[key].i for key in ("seed", "seed2") if key in op.attr)

    bodies = (function.node_def for function in pool.functions_called([node]).values())
    return unseeded(node) or any(unseeded(inner) for body in bodies for inner in body)
