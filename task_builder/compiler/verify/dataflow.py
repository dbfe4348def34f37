"""Follows each sum through the server's graph, to see where it goes and whether noise comes first."""

import collections
import dataclasses
import functools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from task_builder.compiler.graph.nodes import draws_entropy, node_name, with_callees
from task_builder.compiler.graph.pool import NodePool
from task_builder.compiler.lowering.rounds import Lowered
from task_builder.runtime.round import graphs
from task_builder.runtime.round.graphs import Port

WEIGHTS, STATE, METRICS = "weights", "state", "metrics"


@dataclasses.dataclass(frozen=True)
class Addition:
    """Of a random tensor to a sum."""

    noise: str
    draws: frozenset[str]  # The noise ports that it depends on.
    is_float64: bool


@dataclasses.dataclass(frozen=True)
class Flow:
    """Its mappings are by the sum's name."""

    reaches: Mapping[str, set[str]]  # Some of WEIGHTS, STATE and METRICS.
    reaches_without_noise: Mapping[str, set[str]]
    additions: Mapping[str, list[Addition]]
    releases: Mapping[str, str]  # The first float32 tensor that holds the noised sum.
    unrounded: frozenset[str]  # Sums that are used before they are rounded.
    leaks: Sequence[str]  # Broadcasts and metrics that depend on a secret, or on noise alone.
    weak_draws: Sequence[str]  # Noise ports whose in-graph draw lacks a secret or fresh entropy.


@dataclasses.dataclass(frozen=True)
class _Origin:
    """What a node's value depends on. A node that calls a function depends on all that goes into it."""

    sums: frozenset[str] = frozenset()
    raw_sums: frozenset[str] = frozenset()
    unrounded_sums: frozenset[str] = frozenset()
    draws: frozenset[str] = frozenset()
    fresh: bool = False  # On an unseeded random op.
    secret: bool = False  # On state that is random.

    @property
    def random(self) -> bool:
        return self.fresh or self.secret

    def __or__(self, other: "_Origin") -> "_Origin":
        return _Origin(**{name: value | getattr(other, name) for name, value in vars(self).items()})


def trace(lowered: Lowered) -> Flow:
    """Follows the form that draws its own noise. The fed form is the same graph, cut at the draws."""
    pool, round_ = lowered.pool, lowered.round.self_drawing()
    draws = {
        node_name(p.tensor): p.name for p in graphs.with_role(lowered.round.result.inputs, graphs.Role.NOISE)
    }
    initial = _Walk(pool, round_.initialize.outputs, {})
    secrets = {port.name for port in round_.initialize.outputs if initial.origin(port).random}
    sums = {crossing.received.name for crossing in lowered.sums}
    known = {name: _Origin(frozenset([name]), frozenset([name])) for name in sums}
    known |= {node: _Origin(draws=frozenset([name])) for node, name in draws.items()}
    walk = _Walk(pool, round_.result.outputs, known | dict.fromkeys(secrets, _Origin(secret=True)))

    reaches, reaches_without_noise = collections.defaultdict(set), collections.defaultdict(set)
    for port in round_.result.outputs:
        origin = walk.origin(port)
        for name in origin.sums:
            reaches[name].add(_destination(port))
        for name in origin.raw_sums:
            reaches_without_noise[name].add(_destination(port))
        if origin.random and not origin.sums:
            secrets.add(port.name)
    leaks = [port.name for port in round_.metrics if port.name in secrets]
    sent = _Walk(pool, round_.prepare.outputs, dict.fromkeys(secrets, _Origin(secret=True)))
    return Flow(
        reaches,
        reaches_without_noise,
        walk.additions,
        walk.releases,
        unrounded=frozenset().union(*(walk.origin(port).unrounded_sums for port in round_.result.outputs)),
        leaks=leaks + [port.name for port in round_.prepare.outputs if sent.origin(port).random],
        weak_draws=[
            name
            for node, name in draws.items()
            if not (walk.origins[node].fresh and walk.origins[node].secret)
        ],
    )


@dataclasses.dataclass(frozen=True)
class StepFlow:
    """The same for a site's private step, by the name of each sum's node."""

    additions: Mapping[str, list[Addition]]
    releases: Mapping[str, str]
    raw: frozenset[str]  # Sums that reach what the site keeps without noise.
    unrounded: frozenset[str]


def trace_step(
    pool: NodePool, sums: Sequence[Port], draws: Sequence[Port], outputs: Sequence[Port]
) -> StepFlow:
    known = {node_name(port.tensor): _Origin(draws=frozenset([port.name]), fresh=True) for port in draws}
    for node in (node_name(port.tensor) for port in sums):
        known[node] = _Origin(frozenset([node]), frozenset([node]))
    walk = _Walk(pool, outputs, known)
    reaching = functools.reduce(operator.or_, map(walk.origin, outputs), _Origin())
    return StepFlow(walk.additions, walk.releases, reaching.raw_sums, reaching.unrounded_sums)


def _destination(port: Port) -> str:
    if port.role in graphs.MODEL_ROLES:
        return WEIGHTS
    return STATE if port.role in graphs.STATE_ROLES else METRICS


class _Walk:
    def __init__(self, pool: NodePool, outputs: Iterable[Port], known: Mapping[str, _Origin]) -> None:
        self._pool = pool
        self.origins: dict[str, _Origin] = {}
        self.additions: dict[str, list[Addition]] = collections.defaultdict(list)
        self.releases: dict[str, str] = {}
        for name in pool.ancestors(port.tensor for port in outputs):
            self.origins[name] = self._visit(pool.nodes[name]) | known.get(name, _Origin())

    def origin(self, port: Port) -> _Origin:
        return self.origins[node_name(port.tensor)]

    def _visit(self, node: Any) -> _Origin:
        own = _Origin(fresh=any(map(draws_entropy, with_callees([node], self._pool.library))))
        origin = functools.reduce(operator.or_, (self.origins[node_name(each)] for each in node.input), own)
        if node.op in ("Add", "AddV2"):
            for value, noise in (node.input[:2], node.input[1::-1]):
                sum_, added = self._uncast(value), self.origins[node_name(noise)]
                if sum_ in origin.sums and added.random and not added.sums:
                    is_float64 = tf.as_dtype(node.attr["T"].type) == tf.float64
                    self.additions[sum_].append(Addition(self._pool.source(noise), added.draws, is_float64))
                    return dataclasses.replace(origin, raw_sums=frozenset(), unrounded_sums=origin.sums)
        if node.op == "Round":
            return dataclasses.replace(origin, unrounded_sums=frozenset())
        if node.op == "Cast" and tf.as_dtype(node.attr["DstT"].type) == tf.float32 and not origin.raw_sums:
            for sum_ in origin.sums:
                self.releases.setdefault(sum_, f"{node.name}:0")
        return origin

    def _uncast(self, tensor: str) -> str:
        node = self._pool.node(self._pool.source(tensor))
        return node_name(self._pool.source(node.input[0])) if node.op == "Cast" else node.name
