"""Runs a round's graphs in TensorFlow sessions."""

import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Self

import numpy as np
import tensorflow as tf

from ..people import rows_by_person
from . import graphs, seeding
from .noise import NoiseStream
from .seeding import Seed

Values = dict[str, np.ndarray]  # By port name.
OnMisfit = Callable[[Exception], None]
Watch = Callable[[Values], None]

# What an example that does not fit the model raises. Such a failure cancels any loop beside it, which may report first.
# TensorFlow cannot decode its own message if that quotes an example's bytes.
MISFITS = (
    tf.errors.InvalidArgumentError,
    tf.errors.OutOfRangeError,
    tf.errors.CancelledError,
    UnicodeDecodeError,
)


def session_config() -> tf.compat.v1.ConfigProto:
    config = tf.compat.v1.ConfigProto(device_count={"GPU": 0})
    # Grappler costs more than it saves on these graphs.
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    return config


class Program:
    """One graph, ready to run. Threads may share it: each gets a session, and so random state, of its own."""

    def __init__(self, graph: graphs.Graph, config: tf.compat.v1.ConfigProto | None = None) -> None:
        self._ports, self._config = graph, config or session_config()
        graph_def = tf.compat.v1.GraphDef.FromString(graph.graph_def)
        self._random_ops = seeding.make_seedable(graph_def)
        with tf.Graph().as_default() as self._graph:
            tf.import_graph_def(graph_def, name="")
        self._sessions: dict[int, tf.compat.v1.Session] = {}

    def run(self, values: Mapping[str, np.ndarray], seed: Seed = None) -> Values:
        """Feeds the graph's inputs from `values`, which may hold more. Without a seed, randomness is fresh."""
        if not self._ports.outputs:
            return {}
        thread = threading.get_ident()
        if thread not in self._sessions:
            self._sessions[thread] = tf.compat.v1.Session(graph=self._graph, config=self._config)
        session = self._sessions[thread]
        if self._random_ops:
            states = seeding.generator_states(self._random_ops, seed)
            session.run(seeding.SET_STATES, {f"{seeding.STATES_INPUT}:0": states})
        return self._fetch(session, values)

    def _fetch(self, session: tf.compat.v1.Session, values: Mapping[str, np.ndarray]) -> Values:
        feeds = {port.tensor: values[port.name] for port in self._ports.inputs}
        return session.run({port.name: port.tensor for port in self._ports.outputs}, feeds)

    def close(self) -> None:
        while self._sessions:
            self._sessions.popitem()[1].close()


def _in_calls(units: Sequence[np.ndarray], most: int) -> Iterator[tuple[int, Sequence[np.ndarray]]]:
    """Runs of whole units with at most so many rows, or of one unit, each after the place of its first."""
    start = rows = 0
    for index, unit in enumerate(units):
        if rows and rows + len(unit) > most:
            yield start, units[start:index]
            start, rows = index, 0
        rows += len(unit)
    if rows:
        yield start, units[start:]


class Runner:
    """The steps of a round. It keeps no count of rounds: its callers enforce the budget."""

    def __init__(self, round_: graphs.Round) -> None:
        self.round = round_
        self._programs: dict[str, Program] = {}
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for program in self._programs.values():
            program.close()

    def _run(self, graph: str, values: Mapping[str, np.ndarray], seed: Seed = None) -> Values:
        with self._lock:
            if graph not in self._programs:
                if (found := self.round.graph(graph)) is None:
                    raise ValueError(f"this round has no {graph} graph")
                self._programs[graph] = Program(found)
        return self._programs[graph].run(values, seed)

    def initialize(self, weights: Mapping[str, np.ndarray], seed: Seed = None) -> Values:
        """Returns a new state around the model's weights. Any secret in it is new."""
        values = {**weights, **self._run("initialize", {}, seed)}
        return {port.name: values[port.name] for port in self.round.state}

    def broadcast(self, state: Values) -> Values:
        return self._run("prepare", state)

    def client(
        self,
        broadcast: Values,
        examples: Sequence[bytes],
        seed: Seed = None,
        on_misfit: OnMisfit | None = None,
        *,
        site: str = "",
        watch: Watch = lambda _: None,
    ) -> Values:
        """With `on_misfit`, a record or person that a private step cannot compute counts as zero, and it is told why.

        `site` is needed if the task lists its sites. `watch` sees the clipped sums before their noise.
        """
        records = np.array(examples, object)
        if not (steps := self.round.steps):
            return self._run("client", {**broadcast, graphs.EXAMPLES: records}, seed)
        kept = self._run("begin", broadcast) | {
            graphs.SITE_SHARE: np.asarray(steps.share_of(site), np.float32)
        }
        stream, noise = NoiseStream(seed), graphs.with_role(steps.step.inputs, graphs.Role.NOISE)
        people = rows_by_person(records, person) if (person := self.round.schema.person) else None
        # DP-SGD. Every step is taken and noised, even one that drew nobody.
        for number in range(steps.count):
            sums = {p.name: np.zeros(p.fixed_shape) for p in steps.clip.outputs if p.name != graphs.EXCESS}
            if people is None:
                units = list(stream.sample(len(records), steps.odds)[:, np.newaxis])
            else:
                within = NoiseStream(None if seed is None else (*seed, number))
                units = [
                    within.some(people[i], steps.most_rows) for i in stream.sample(len(people), steps.odds)
                ]
            for start, some in _in_calls(units, steps.records_at_once):
                own_seed = None if seed is None else (*seed, number, start)
                for found in self._clipped(kept, records, some, own_seed, on_misfit):
                    watch(found)
                    for name in sums:
                        sums[name] += found[name]
            kept |= self._run("step", kept | sums | {p.name: stream.draw(p.fixed_shape) for p in noise})
        return self._run("client", kept)

    def _clipped(
        self,
        kept: Values,
        records: np.ndarray,
        units: Sequence[np.ndarray],
        seed: Seed,
        on_misfit: OnMisfit | None,
    ) -> Iterator[Values]:
        """Each of `units` is the rows of one record or person. They must be in one call, to be clipped as one."""
        try:
            yield self._run("clip", kept | {graphs.EXAMPLES: records[np.concatenate(units)]}, seed)
        except MISFITS as failure:
            # A failure would tell the server that this record is there, and was drawn.
            if on_misfit is None:
                raise
            if len(units) == 1:
                on_misfit(failure)
            else:
                middle = (len(units) + 1) // 2
                for half in (units[:middle], units[middle:]):
                    yield from self._clipped(kept, records, half, seed, on_misfit)

    def weighed(self, uploads: Values, site: str) -> Values:
        """The server divides the sum of updates by that of their counts, so this makes it a mean by public sizes."""
        if not self.round.steps or (share := self.round.steps.share_of(site)) == 1:
            return uploads
        ports = graphs.with_role(self.round.client.outputs, graphs.Role.UPDATE, graphs.Role.DEVICE_COUNT)
        return uploads | {port.name: uploads[port.name] * np.float32(share) for port in ports}

    def site_metric_names(self, site: str) -> dict[str, str]:
        """By their ports, such as site/north/eval/loss. Empty unless the task lists that site."""
        ports = self.round.estimates.outputs if self.round.steps and site in self.round.steps.sizes else ()
        ends = {
            port.name: port.name.removeprefix(graphs.METRIC).removeprefix("client_work/") for port in ports
        }
        return {port: f"{graphs.BY_SITE}{site}/{end}" for port, end in ends.items()}

    def site_metrics(self, site: str, uploads: Values) -> dict[str, float]:
        """From one site's statistics alone. It has noised those, so they cost nothing more."""
        names, ports = self.site_metric_names(site), self.round.estimates.inputs
        if not (self.round.steps and names and all(port.name in uploads for port in ports)):
            return {}
        # Metrics are quotients. Scaled so, one site's noise is as large as their standard errors take it to be.
        scale = math.sqrt(self.round.steps.report_goal)
        found = self._run("estimates", {port.name: uploads[port.name] * scale for port in ports})
        return {
            name: float(found[port]) / (scale if port.endswith(f"/{graphs.PARTICIPANTS}") else 1)
            for port, name in names.items()
        }

    def protect(self, broadcast: Values, update: Sequence[np.ndarray]) -> Values:
        """Returns the aggregator's uploads for an update: old minus new trainable weights, or a gradient."""
        if self.round.protect is None:
            raise ValueError("an evaluation round has no update")
        ports = graphs.with_role(self.round.protect.inputs, graphs.Role.UPDATE)
        flat = np.concatenate([np.ravel(tensor) for tensor in update], dtype=np.float32)
        vectors = np.split(flat, np.cumsum([port.fixed_shape[0] for port in ports])[:-1])
        return self._run("protect", {**broadcast, **{p.name: v for p, v in zip(ports, vectors, strict=True)}})

    def add_up(self, uploads: Iterable[Values]) -> Values:
        """Sums uploads in the order given. One that a device left out counts as zero."""
        sums = {port.name: np.zeros(port.fixed_shape, port.dtype) for port in self.round.client.outputs}
        for upload in uploads:
            for name, value in upload.items():
                sums[name] += value
        return sums

    def finish(
        self, state: Values, sums: Values, seed: Seed = None, *, adds_noise: bool = True
    ) -> tuple[Values, dict[str, float]]:
        """Returns the next state, and the metrics under names such as client_work/train/loss.

        Without a seed, each call has noise of its own.
        """
        stream, ports = NoiseStream(seed), graphs.with_role(self.round.result.inputs, graphs.Role.NOISE)
        draws = {port.name: (stream.draw if adds_noise else np.zeros)(port.fixed_shape) for port in ports}
        values = self._run("result", {**state, **sums, **draws}, seed)
        metrics = {p.name.removeprefix(graphs.METRIC): float(values[p.name]) for p in self.round.metrics}
        return {port.name: values[port.name] for port in self.round.state}, metrics
