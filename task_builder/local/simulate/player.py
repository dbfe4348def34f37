"""Plays one round of a bundle's training or evaluation, with a client on each core."""

import collections
import concurrent.futures
import dataclasses
import enum
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from task_builder.bundle import layout
from task_builder.bundle.contents import read_round
from task_builder.bundle.reading import Bundle
from task_builder.compiler.graph.internals import GraphDef
from task_builder.compiler.graph.nodes import needed_nodes, node_name
from task_builder.compiler.processes.record_gradients import STATISTICS
from task_builder.local.runs.metric_names import CLIPPED_SHARE, EVAL, NON_FINITE, TRAIN, is_score, short_name
from task_builder.local.simulate.devices import GraphDevice, LiteRtDevice
from task_builder.models.vocabularies import UNKNOWN_TOKEN
from task_builder.proto import plan_pb2
from task_builder.report.sections.simulation import EXACT
from task_builder.runtime.data import Clients
from task_builder.runtime.device.manifest import MANIFEST, DeviceError, Manifest, VocabularyError
from task_builder.runtime.device.terms import TaskTerms
from task_builder.runtime.round import graphs
from task_builder.runtime.round.graphs import CLIP_MARGIN, Role, with_role
from task_builder.runtime.round.runner import MISFITS, Program, Runner, Values
from task_builder.runtime.round.seeding import Seed
from task_builder.spec.resolve.records import site_name
from task_builder.support.diagnostics import InputError, printable, quoted
from task_builder.targets.odp.phone import DeviceRunner

# Each metric is a quotient of sums. Scaling them up leaves it as it is, and puts the server's rounding out of sight.
_MAGNIFIER = 2.0**30
_VECTORS = (Role.BOUNDED_STATISTICS, Role.NOISED_STATISTICS)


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
        self.runner = Runner(
            _with_excess(read_round(bundle, phase) if isinstance(bundle, Bundle) else bundle)
        )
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
        self._vector = next((port.name for port in with_role(client.outputs, *_VECTORS)), None)
        self._exact = ExactMetrics(self.runner.round.result) if self._vector else None
        # A tally is within its bound by construction, so there is no clipped share to tell.
        clips = with_role(client.inputs, Role.CLIP_NORM) if self.runner.round.schema.label else ()
        self._clip_norm = next((port.name for port in clips), None)
        self._tells_clipped = bool(
            self._clip_norm or (self.runner.round.excess and self.runner.round.schema.label)
        )
        self._update = [port.name for port in with_role(client.outputs, Role.UPDATE)]
        self._rounding = _rounding(bundle, phase) if isinstance(bundle, Bundle) else None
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
        steps = self.runner.round.steps
        local = [*self._exact.names, *[self._prefix + NON_FINITE] * (not steps)] if self._exact else []
        by_site = [
            name
            for site in (steps.sizes if steps else ())
            for name in self.runner.site_metric_names(site).values()
        ]
        return [f"{self._prefix}clients", *released, *local, *[CLIPPED_SHARE] * self._tells_clipped, *by_site]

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

        `on_norms` is told the norm of each update as it was sent, if updates are clipped. Within a site it is told
        each drawn record's or person's norm before the clip, over its limit.
        """
        broadcast = self.runner.broadcast(state)
        norms, silent = [], []
        sites = {index: _AtSite(site_name(clients.ids[index])) for index in cohort if self.runner.round.steps}

        def work(index: int) -> Values:
            examples, seed = clients.examples(index), seeds.of(Use.CLIENT, round_number, index)
            try:
                if sites:
                    return sites[index].run(self.runner, broadcast, examples, seed)
                upload = self._run_client(broadcast, examples, seed)
            except (*MISFITS, InputError, DeviceError) as failure:
                doing = "train on" if self._prefix == TRAIN else "be evaluated on"
                what = f"the model cannot {doing} the examples of client {quoted(clients.ids[index])}"
                raise misfit(what, failure) from failure
            if self._clip_norm:
                norms.append(math.sqrt(sum(float(np.square(upload[name]).sum()) for name in self._update)))
            if self._vector:  # Every client here has examples, so it sends zeros only if it is not finite.
                silent.append(not upload[self._vector][0])
            return self._rounding(upload) if self._rounding else upload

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
        local: dict[str, float] = {}
        if self._exact and self._vector and sites:
            exact = sum((each.statistics for each in sites.values()), np.zeros_like(sums[self._vector]))
            local = self._exact.of(state, {self._vector: exact})
        elif self._exact:
            local = self._exact.of(state, sums) | {self._prefix + NON_FINITE: float(sum(silent))}
        for each in sites.values():
            local |= each.metrics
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
        elif self._tells_clipped:
            norms = [norm for each in sites.values() for norm in each.excess]
            metrics[CLIPPED_SHARE] = float(np.mean(np.array(norms) > 1)) if norms else math.nan
            on_norms(norms)
        return state, metrics | local


def _rounding(bundle: Bundle, phase: str) -> Callable[[Values], Values] | None:
    """With secure aggregation, a device sends whole steps. The graphs already have both parties' noise."""
    if not bundle.report.privacy.keyholder_key:
        return None
    own = TaskTerms.from_json((bundle.path / layout.DEVICE_TERMS).read_bytes()).phases[phase]
    form = Manifest.from_json((bundle.path / "litert" / phase / MANIFEST).read_bytes()).upload
    return lambda upload: form.unpack(own.from_steps(own.in_steps(form.pack(upload))).astype(np.float32))


def _with_excess(round_: graphs.Round) -> graphs.Round:
    if not (steps := round_.steps) or set(round_.excess) <= set(steps.clip.outputs):
        return round_
    clip = dataclasses.replace(steps.clip, outputs=(*steps.clip.outputs, *round_.excess))
    return dataclasses.replace(round_, steps=dataclasses.replace(steps, clip=clip))


@dataclasses.dataclass
class _AtSite:
    """One site's round, with what a real site would keep to itself."""

    name: str
    statistics: Any = 0.0  # Before their noise.
    excess: list[float] = dataclasses.field(default_factory=list)
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)

    def run(self, runner: Runner, broadcast: Values, examples: Sequence[bytes], seed: Seed) -> Values:
        upload = runner.client(broadcast, examples, seed, site=self.name, watch=self._watch)
        self.metrics = runner.site_metrics(self.name, upload)
        return runner.weighed(upload, self.name)

    def _watch(self, found: Values) -> None:
        self.statistics = self.statistics + found.get(STATISTICS, 0.0)
        self.excess += np.ravel(found.get(graphs.EXCESS, ())).tolist()


def misfit(what: str, failure: Exception) -> InputError:
    # A session wraps the kernel's own message in a Python traceback, and keeps the original as the context.
    text = str(failure if isinstance(failure, VocabularyError) else failure.__context__ or failure)
    lines = (_NOISE.sub("", line).strip() for line in text.split("\n"))
    cause = next(filter(None, lines), "")[:300]
    help = "look for a label or an id out of range: n classes, or an Embedding of n rows, take 0 to n - 1"
    if strict := _STRICT_LOOKUP.search(text):
        cause = f"one has a token that the vocabulary of the layer {strict[1]!r} lacks"
    if strict or isinstance(failure, VocabularyError):
        help = "correct the data or the vocabulary; a layer with num_oov_indices=0 takes no unknown token"
    return InputError.of(f"{what}: {printable(cause)}", help)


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
        totals = {p.name: sums[p.name] * _MAGNIFIER for p in with_role(self._inputs, *_VECTORS)}
        found = self._program.run(state | draws | totals)
        has_data = all(total[0] > 0 for total in totals.values())
        return {name: float(value) if has_data else np.nan for name, value in found.items()}

    def close(self) -> None:
        self._program.close()
