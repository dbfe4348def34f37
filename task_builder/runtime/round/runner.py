"""Runs a round's graphs in TensorFlow sessions."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Self

import numpy as np
import tensorflow as tf

from . import graphs, seeding
from .noise import NoiseStream
from .seeding import Seed

Values = dict[str, np.ndarray]  # By port name.
OnMisfit = Callable[[Exception], None]

# What an example that does not fit the model raises. Such a failure cancels any loop beside it, which may report first.
MISFITS = (tf.errors.InvalidArgumentError, tf.errors.OutOfRangeError, tf.errors.CancelledError)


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
        feeds = {port.tensor: values[port.name] for port in self._ports.inputs}
        return session.run({port.name: port.tensor for port in self._ports.outputs}, feeds)

    def close(self) -> None:
        while self._sessions:
            self._sessions.popitem()[1].close()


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
    ) -> Values:
        """With `on_misfit`, a record that a private step cannot compute counts as zero, and it is told why."""
        records = np.array(examples, object)
        if self.round.steps:
            return self._run(
                "client", self._take_steps(self.round.steps, broadcast, records, seed, on_misfit)
            )
        return self._run("client", {**broadcast, graphs.EXAMPLES: records}, seed)

    def _take_steps(
        self,
        steps: graphs.Steps,
        broadcast: Values,
        records: np.ndarray,
        seed: Seed,
        on_misfit: OnMisfit | None,
    ) -> Values:
        """DP-SGD. Every step is taken and noised, even one that drew no record."""
        kept, stream = self._run("begin", broadcast), NoiseStream(seed)
        for number in range(steps.count):
            drawn = records[stream.sample(len(records), steps.odds)]
            sums = {port.name: np.zeros(port.fixed_shape) for port in steps.clip.outputs}
            for start in range(0, len(drawn), steps.records_at_once):
                own_seed = None if seed is None else (*seed, number, start)
                self._add_clipped(
                    sums, kept, drawn[start : start + steps.records_at_once], own_seed, on_misfit
                )
            noise = graphs.with_role(steps.step.inputs, graphs.Role.NOISE)
            kept |= self._run(
                "step", kept | sums | {port.name: stream.draw(port.fixed_shape) for port in noise}
            )
        return kept

    def _add_clipped(
        self, sums: Values, kept: Values, records: np.ndarray, seed: Seed, on_misfit: OnMisfit | None
    ) -> None:
        try:
            for name, value in self._run("clip", kept | {graphs.EXAMPLES: records}, seed).items():
                sums[name] += value
        except MISFITS as failure:
            # A failure would tell the server that this record is there, and was drawn.
            if on_misfit is None:
                raise
            if len(records) == 1:
                on_misfit(failure)
            else:
                for half in np.array_split(records, 2):
                    self._add_clipped(sums, kept, half, seed, on_misfit)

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

    def finish(self, state: Values, sums: Values, seed: Seed = None) -> tuple[Values, dict[str, float]]:
        """Returns the next state, and the metrics under names such as client_work/train/loss.

        Without a seed, each call has noise of its own.
        """
        stream, ports = NoiseStream(seed), graphs.with_role(self.round.result.inputs, graphs.Role.NOISE)
        draws = {port.name: stream.draw(port.fixed_shape) for port in ports}
        values = self._run("result", {**state, **sums, **draws}, seed)
        metrics = {p.name.removeprefix(graphs.METRIC): float(values[p.name]) for p in self.round.metrics}
        return {port.name: values[port.name] for port in self.round.state}, metrics
