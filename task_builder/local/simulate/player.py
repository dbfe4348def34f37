"""Plays one round of a bundle's training or evaluation, with a client on each core."""

import collections
import concurrent.futures
import dataclasses
import enum
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Self

import numpy as np

from task_builder.bundle import layout
from task_builder.bundle.contents import read_round
from task_builder.bundle.reading import Bundle
from task_builder.compiler.graph.internals import GraphDef
from task_builder.compiler.graph.nodes import needed_nodes, node_name
from task_builder.local.runs.metric_names import CLIPPED_SHARE, EVAL, NON_FINITE, TRAIN, is_score, short_name
from task_builder.local.simulate.devices import GraphDevice, LiteRtDevice
from task_builder.models.vocabularies import UNKNOWN_TOKEN
from task_builder.proto import plan_pb2
from task_builder.report.sections.simulation import EXACT
from task_builder.runtime.data import Clients
from task_builder.runtime.device.manifest import DeviceError, VocabularyError
from task_builder.runtime.round import graphs
from task_builder.runtime.round.graphs import CLIP_MARGIN, Role, with_role
from task_builder.runtime.round.runner import MISFITS, Program, Runner, Values
from task_builder.runtime.round.seeding import Seed
from task_builder.support.diagnostics import InputError, printable, quoted
from task_builder.targets.odp.phone import DeviceRunner

# Each metric is a quotient of sums. Scaling them up leaves it as it is, and puts the server's rounding out of sight.
_MAGNIFIER = 2.0**30


class Use(enum.IntEnum):
    """A resumed run relies on these numbers."""

    INITIAL_STATE = 0
    TRAINING_COHORT = 1
    EVALUATION_COHORT = 2
    CLIENT = 3
    SERVER = 4
    EVALUATION_SERVER = 5
    TRAINING_DROPOUTS = 6
    EVALUATION_DROPOUTS = 7


@dataclasses.dataclass(frozen=True)
class Seeds:
    """Without a seed, everything comes from fresh entropy."""

    seed: int | None = dataclasses.field(default=None, repr=False)

    def of(self, use: Use, round_number: int = 0, client: int = 0) -> tuple[int, ...] | None:
        # The seed is last because it alone may take two of SeedSequence's 32-bit words.
        return None if self.seed is None else (int(use), round_number, client, self.seed)

    def generator(self, use: Use, round_number: int) -> np.random.Generator:
        return np.random.default_rng(self.of(use, round_number))


# In the runtimes' messages: node names, a batch's other labels, and places in their own source.
_STRICT_LOOKUP = re.compile(rf"([\w.-]+)/{UNKNOWN_TOKEN}")
_NOISE = re.compile(r"\{\{.*?\}\}|\[\[.*?\]\]|Label values:.*|Node number .*|\S+\.cc:\d+ .*? was not true\.")


class RoundPlayer:
    """It keeps no count of rounds: its caller enforces the budget."""

    def __init__(self, bundle: Bundle | graphs.Round, phase: str, device_runtime: str = "tensorflow") -> None:
        """A round that is in no bundle runs in TensorFlow."""
        self.runner = Runner(read_round(bundle, phase) if isinstance(bundle, Bundle) else bundle)
        client = self.runner.round.client
        self._graph_device: GraphDevice | None = None
        self._run_client: Callable[[Values, Sequence[bytes], Seed], Values] = self.runner.client
        if isinstance(bundle, Bundle) and device_runtime == "tflite":
            plan = (bundle.path / "odp" / phase / layout.ODP_CLIENT_PLAN).read_bytes()
            self._run_client = DeviceRunner(plan_pb2.ClientOnlyPlan.FromString(plan).tflite_graph).run_on
        elif isinstance(bundle, Bundle) and device_runtime == "litert":
            self._run_client = LiteRtDevice(bundle.path / "litert" / phase, self.runner.round.schema).run
        elif not self.runner.round.steps:
            self._graph_device = GraphDevice(client)
            self._run_client = self._graph_device.run
        self._prefix = TRAIN if phase == layout.TRAINING else EVAL
        self._aggregator_sums = with_role(
            client.outputs, Role.UPDATE, Role.UNCLIPPED_COUNT, Role.DEVICE_COUNT, Role.BOUNDED_STATISTICS
        )
        self._server = Use.SERVER if phase == layout.TRAINING else Use.EVALUATION_SERVER
        self._vector = next((port.name for port in with_role(client.outputs, Role.BOUNDED_STATISTICS)), None)
        self._exact = ExactMetrics(self.runner.round.result) if self._vector else None
        # A tally is within its bound by construction, so there is no clipped share to tell.
        clips = with_role(client.inputs, Role.CLIP_NORM) if self.runner.round.schema.label else ()
        self._clip_norm = next((port.name for port in clips), None)
        self._update = [port.name for port in with_role(client.outputs, Role.UPDATE)]
        self._threads = len(os.sched_getaffinity(0))
        self._pool = concurrent.futures.ThreadPoolExecutor(self._threads)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)
        if self._graph_device:
            self._graph_device.close()
        self.runner.close()
        if self._exact:
            self._exact.close()

    @property
    def metric_names(self) -> list[str]:
        released = [short_name(port.name.removeprefix(graphs.METRIC)) for port in self.runner.round.metrics]
        local = [*self._exact.names, self._prefix + NON_FINITE] if self._exact else []
        return [f"{self._prefix}clients", *released, *local, *([CLIPPED_SHARE] if self._clip_norm else [])]

    def play(
        self,
        state: Values,
        clients: Clients,
        cohort: Sequence[int],
        *,
        round_number: int = 1,
        seeds: Seeds = Seeds(),
        scale: float = 1.0,
        on_norms: Callable[[Sequence[float]], None] = lambda _: None,
    ) -> tuple[Values, dict[str, float]]:
        """Returns the next state and the metrics. In the sums that get noise, a client counts `scale` times.

        `on_norms` is told the norm of each update as it was sent, if updates are clipped.
        """
        broadcast = self.runner.broadcast(state)
        norms, silent = [], []

        def work(index: int) -> Values:
            examples = clients.examples(index)
            try:
                upload = self._run_client(broadcast, examples, seeds.of(Use.CLIENT, round_number, index))
            except (*MISFITS, InputError, DeviceError) as failure:
                raise _misfit(clients.ids[index], self._prefix, failure) from failure
            if self._clip_norm:
                norms.append(math.sqrt(sum(float(np.square(upload[name]).sum()) for name in self._update)))
            if self._vector:  # Every client here has examples, so it sends zeros only if it is not finite.
                silent.append(not upload[self._vector][0])
            return upload

        def uploads() -> Iterator[Values]:
            """In the cohort's order, so that the sums repeat exactly, and with only a few in memory."""
            pending: collections.deque[concurrent.futures.Future[Values]] = collections.deque()
            for index in cohort:
                pending.append(self._pool.submit(work, index))
                if len(pending) > 2 * self._threads:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()

        sums = self.runner.add_up(uploads())
        for port in self._aggregator_sums:
            sums[port.name] *= scale
        local = (
            self._exact.of(state, sums) | {self._prefix + NON_FINITE: float(sum(silent))}
            if self._exact
            else {}
        )
        state, released = self.runner.finish(state, sums, seeds.of(self._server, round_number))
        metrics = {f"{self._prefix}clients": float(len(cohort))} | {
            short_name(n): v for n, v in released.items()
        }
        # The graph's 0/0 is 0, which looks like a fine loss.
        if metrics.get(f"{self._prefix}num_examples") == 0:
            metrics |= {n: math.nan for n in metrics if is_score(n)}
        if self._clip_norm:
            clipped = np.array(norms) >= broadcast[self._clip_norm] * (1 - 2 * CLIP_MARGIN)
            metrics[CLIPPED_SHARE] = float(np.mean(clipped)) if norms else math.nan
            on_norms(norms)
        return state, metrics | local


def _misfit(client: str, prefix: str, failure: Exception) -> InputError:
    # A session wraps the kernel's own message in a Python traceback, and keeps the original as the context.
    text = str(failure if isinstance(failure, VocabularyError) else failure.__context__ or failure)
    lines = (_NOISE.sub("", line).strip() for line in text.split("\n"))
    cause = next(filter(None, lines), "")[:300]
    doing = "train on" if prefix == TRAIN else "be evaluated on"
    help = "look for a label or an id out of range: n classes, or an Embedding of n rows, take 0 to n - 1"
    if strict := _STRICT_LOOKUP.search(text):
        cause = f"one has a token that the vocabulary of the layer {strict[1]!r} lacks"
    if strict or isinstance(failure, VocabularyError):
        help = "correct the data or the vocabulary; a layer with num_oov_indices=0 takes no unknown token"
    return InputError.of(
        f"the model cannot {doing} the examples of client {quoted(client)}: {printable(cause)}", help
    )


class ExactMetrics:
    """Runs the round's own estimates on the same sum, with draws of zero."""

    def __init__(self, result: graphs.Graph) -> None:
        named = {
            short_name(p.name.removeprefix(graphs.METRIC)): p
            for p in with_role(result.outputs, Role.DEVICE_METRIC)
        }
        outputs = tuple(
            dataclasses.replace(p, name=name + EXACT) for name, p in named.items() if is_score(name)
        )
        nodes = {node.name: node for node in GraphDef.FromString(result.graph_def).node}
        needed = set(needed_nodes([port.tensor for port in outputs], lambda name: nodes[name].input))
        self._inputs = tuple(port for port in result.inputs if node_name(port.tensor) in needed)
        self._program = Program(graphs.Graph(result.graph_def, self._inputs, outputs))
        self.names = [port.name for port in outputs]

    def of(self, state: Values, sums: Values) -> dict[str, float]:
        draws = {port.name: np.zeros(port.fixed_shape) for port in with_role(self._inputs, Role.NOISE)}
        totals = {p.name: sums[p.name] * _MAGNIFIER for p in with_role(self._inputs, Role.BOUNDED_STATISTICS)}
        found = self._program.run(state | draws | totals)
        has_data = all(total[0] > 0 for total in totals.values())
        return {name: float(value) if has_data else np.nan for name, value in found.items()}

    def close(self) -> None:
        self._program.close()
