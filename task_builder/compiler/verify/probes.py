"""Finds the clipping in a device's graph, and measures it and the server's noise by running them."""

import collections
import contextlib
import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np

from task_builder.compiler.graph.pool import NodePool
from task_builder.compiler.lowering.rounds import Lowered
from task_builder.runtime.round.graphs import Graph, Port
from task_builder.runtime.round.runner import Program, Runner, Values

# Probes are seeded, so that a build passes or fails the same way each time. Nothing that they draw is kept.
_SEED = (0,)
_HUGE_NORM = 1e15


@dataclasses.dataclass(frozen=True)
class ClipGroup:
    """Uploads whose joint L2 norm the device bounds."""

    uploads: tuple[str, ...]
    bound: float


@dataclasses.dataclass(frozen=True)
class NoiseSample:
    """What a sum of zero became, for one draw."""

    size: int
    squared_draw: float  # The squared norm of the draw, as the graph that draws for itself made it.
    stddev: float  # The noise's norm over the draw's, when that draw is fed.
    released: np.ndarray


@dataclasses.dataclass(frozen=True)
class Probe:
    """Runs parts of the first round."""

    lowered: Lowered
    state: Values
    broadcast: Values

    @classmethod
    def of(cls, lowered: Lowered) -> "Probe":
        round_ = lowered.round.self_drawing()
        with Runner(round_) as runner:
            made = {port.name for port in round_.initialize.outputs}
            weights = {p.name: np.zeros(p.fixed_shape, p.dtype) for p in round_.state if p.name not in made}
            state = runner.initialize(weights, _SEED)
            return cls(lowered, state, runner.broadcast(state))

    def sample(self, total: Port, draw: Port, noise: str, release: str) -> NoiseSample:
        round_ = self.lowered.round
        drawn = self._run(round_.self_drawing().result.inputs, {draw.name: draw.tensor}, {})
        zero = {total.name: np.zeros(total.fixed_shape, total.dtype)}
        fed = self._run(round_.result.inputs, {"noise": noise, "release": release}, drawn | zero)
        norm = l2_norm([drawn[draw.name]])
        return NoiseSample(
            math.prod(draw.fixed_shape), norm**2, l2_norm([fed["noise"]]) / (norm or 1), fed["release"]
        )

    def _run(self, inputs: Sequence[Port], tensors: Mapping[str, str], values: Values) -> Values:
        outputs = [Port(name, tensor, "", ()) for name, tensor in tensors.items()]
        # The seed differs with what is asked for, or every draw of one shape would be the same.
        seed = (*_SEED, *"".join(tensors).encode())
        with contextlib.closing(Program(self.lowered.pool.cut(inputs, outputs))) as program:
            return program.run(self.state | values, seed)

    def clip_groups(self, clips: Sequence[Graph]) -> list[ClipGroup]:
        return [
            ClipGroup(tuple(p.name for p in clip.outputs), _bound(clip, self.broadcast)) for clip in clips
        ]


def find_clips(lowered: Lowered) -> list[Graph]:
    """A clip multiplies values by one scale, which sees the examples only through those values' norms.

    Each graph returned takes the values, and the broadcast, to the uploads.
    """
    pool = lowered.pool
    by_scale = collections.defaultdict(list)
    for upload in lowered.round.client.outputs:
        node = pool.node(pool.source(upload.tensor))
        if node.op == "Mul":
            value = dataclasses.replace(upload, name=f"unclipped/{upload.name}", tensor=node.input[0])
            by_scale[pool.source(node.input[1])].append((value, upload))
    received = [crossing.received for crossing in lowered.broadcasts]
    clips = []
    for scale, pairs in by_scale.items():
        values, uploads = zip(*pairs, strict=True)
        if _takes_norm_of_all(pool, scale, values):
            with contextlib.suppress(ValueError):  # The scale sees the examples some other way.
                clips.append(pool.cut([*received, *values], uploads))
    return clips


def _takes_norm_of_all(pool: NodePool, scale: str, values: Sequence[Port]) -> bool:
    tensors = {value.tensor for value in values}
    nodes = (pool.nodes[name] for name in pool.ancestors([scale], tensors))
    return tensors <= {node.input[0] for node in nodes if node.op == "L2Loss"}


def _bound(clip: Graph, broadcast: Values) -> float:
    """The larger of the norms that come out for a huge value, and for one just over what that gave."""
    values = [port for port in clip.inputs if port.name not in broadcast]
    size = sum(math.prod(port.fixed_shape) for port in values)
    with contextlib.closing(Program(clip)) as program:

        def norm_after(norm: float) -> float:
            feeds = {p.name: np.full(p.fixed_shape, norm / math.sqrt(size), p.dtype) for p in values}
            return l2_norm(list(program.run({**broadcast, **feeds}).values()))

        bound = norm_after(_HUGE_NORM)
        return max(bound, norm_after(1.5 * bound))


def l2_norm(arrays: Sequence[np.ndarray]) -> float:
    return math.sqrt(sum(float(np.square(array, dtype=np.float64).sum()) for array in arrays))
