"""Plays one round of a bundle's training or evaluation, with a client on each core."""

import collections
import concurrent.futures
import dataclasses
import enum
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, TypeVar

import numpy as np

from task_builder.bundle import layout
from task_builder.bundle.contents import read_round
from task_builder.bundle.reading import Bundle
from task_builder.compiler.graph.internals import GraphDef
from task_builder.compiler.graph.nodes import needed_nodes, node_name
from task_builder.compiler.processes.record_gradients import STATISTICS
from task_builder.local.runs.metric_names import CLIPPED_SHARE, EVAL, NON_FINITE, TRAIN, is_score, short_name
from task_builder.local.simulate.devices import GraphDevice, LiteRtDevice, aligned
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
from task_builder.runtime.schema import ExampleSchema
from task_builder.spec.resolve.records import site_name
from task_builder.support.diagnostics import InputError, printable, quoted
from task_builder.targets.odp.phone import DeviceRunner

# Each metric is a quotient of sums. Scaling them up leaves it as it is, and puts the server's rounding out of sight.
_MAGNIFIER = 2.0**30
_VECTORS = (Role.BOUNDED_STATISTICS, Role.NOISED_STATISTICS)

T = TypeVar("T")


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


@dataclasses.dataclass
class _Seen:
    """What a simulation sees of a client's round, and a real one would keep to itself."""

    norms: list[float] = dataclasses.field(default_factory=list)
    is_silent: bool = False
    statistics: Any = 0.0  # A site's, before their noise.
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)


class RoundPlayer:
    """It keeps no count of rounds: its caller enforces the budget."""

    def __init__(self, bundle: Bundle | graphs.Round, phase: str, device_runtime: str = "tensorflow") -> None:
        """A round that is in no bundle runs in TensorFlow."""
        self.runner = Runner(
            _with_excess(read_round(bundle, phase) if isinstance(bundle, Bundle) else bundle)
        )
        client = self.runner.round.client
        self._graph_device: GraphDevice | None = None
        self._run_device: Callable[[Values, Clients, int, Seed], Values]
        if isinstance(bundle, Bundle) and device_runtime != "tensorflow":
            run = _other_runtime(bundle, phase, device_runtime, self.runner.round.schema)
            self._run_device = lambda broadcast, clients, i, seed: run(broadcast, clients.examples(i), seed)
        elif not self.runner.round.steps:
            self._graph_device = GraphDevice(client)
            self._run_device = self._graph_device.run_client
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
        broadcast = aligned(self.runner.broadcast(state))
        take_part = self._at_site if self.runner.round.steps else self._on_device
        seen: list[_Seen] = []

        def work(index: int) -> tuple[Values, _Seen]:
            try:
                return take_part(broadcast, clients, index, seeds.of(Use.CLIENT, round_number, index))
            except (*MISFITS, InputError, DeviceError) as failure:
                doing = "train on" if self._prefix == TRAIN else "be evaluated on"
                what = f"the model cannot {doing} the examples of client {quoted(clients.ids[index])}"
                raise misfit(what, failure) from failure

        def uploads() -> Iterator[Values]:
            for upload, each in self._in_order(work, cohort):
                seen.append(each)
                yield upload

        sums = self.runner.add_up(uploads())
        for port in self._aggregator_sums:
            sums[port.name] *= scale
        local = self._exact_metrics(state, sums, seen)
        for each in seen:
            local |= each.metrics
        state, released = self.runner.finish(state, sums, seeds.of(self._server, round_number))
        metrics = {f"{self._prefix}clients": float(len(cohort))} | {
            short_name(n): v for n, v in released.items()
        }
        # The graph's 0/0 is 0, which looks like a fine loss.
        if metrics.get(f"{self._prefix}num_examples") == 0:
            metrics |= {n: math.nan for n in metrics if is_score(n)}
        if self._tells_clipped:
            norms = np.array([norm for each in seen for norm in each.norms])
            # A site gives each norm divided by its limit.
            clipped = (
                norms >= broadcast[self._clip_norm] * (1 - 2 * CLIP_MARGIN) if self._clip_norm else norms > 1
            )
            metrics[CLIPPED_SHARE] = float(np.mean(clipped)) if norms.size else math.nan
            on_norms(norms.tolist())
        return state, metrics | local

    def _in_order(self, work: Callable[[int], T], cohort: Sequence[int]) -> Iterator[T]:
        """In the cohort's order, so that the sums repeat exactly, and with only a few results in memory."""
        if self._threads == 1:
            yield from map(work, cohort)
            return
        pending: collections.deque[concurrent.futures.Future[T]] = collections.deque()
        for index in cohort:
            pending.append(self._pool.submit(work, index))
            if len(pending) > 2 * self._threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    def _on_device(self, broadcast: Values, clients: Clients, index: int, seed: Seed) -> tuple[Values, _Seen]:
        upload, seen = self._run_device(broadcast, clients, index, seed), _Seen()
        if self._clip_norm:
            # Not a dot product, which would wake BLAS's threads.
            seen.norms.append(math.sqrt(sum(np.einsum("i,i", upload[n], upload[n]) for n in self._update)))
        # Every client here has examples, so it sends zeros only if it is not finite.
        seen.is_silent = bool(self._vector and not upload[self._vector][0])
        return self._rounding(upload) if self._rounding else upload, seen

    def _at_site(self, broadcast: Values, clients: Clients, index: int, seed: Seed) -> tuple[Values, _Seen]:
        name, seen = site_name(clients.ids[index]), _Seen()

        def watch(found: Values) -> None:
            seen.statistics = seen.statistics + found.get(STATISTICS, 0.0)
            seen.norms += np.ravel(found.get(graphs.EXCESS, ())).tolist()

        upload = self.runner.client(broadcast, clients.examples(index), seed, site=name, watch=watch)
        seen.metrics = self.runner.site_metrics(name, upload)
        return self.runner.weighed(upload, name), seen

    def _exact_metrics(self, state: Values, sums: Values, seen: Sequence[_Seen]) -> dict[str, float]:
        if not (self._exact and self._vector):
            return {}
        if self.runner.round.steps:
            exact = sum((each.statistics for each in seen), np.zeros_like(sums[self._vector]))
            return self._exact.of(state, {self._vector: exact})
        silent = float(sum(each.is_silent for each in seen))
        return self._exact.of(state, sums) | {self._prefix + NON_FINITE: silent}


def _other_runtime(
    bundle: Bundle, phase: str, runtime: str, schema: ExampleSchema
) -> Callable[[Values, Sequence[bytes], Seed], Values]:
    if runtime == "litert":
        return LiteRtDevice(bundle.path / "litert" / phase, schema).run
    plan = (bundle.path / "odp" / phase / layout.ODP_CLIENT_PLAN).read_bytes()
    return DeviceRunner(plan_pb2.ClientOnlyPlan.FromString(plan).tflite_graph).run_on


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
