"""The graphs under test, each as a way to clip canaries and to release their noised sum."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from task_builder.compiler.graph.nodes import node_name
from task_builder.compiler.graph.pool import pool_of
from task_builder.compiler.processes.record_gradients import GRADIENT, each_alone
from task_builder.privacy.plan import PrivacyRequest
from task_builder.runtime.round.graphs import MODEL_ROLES, Graph, Port, Role, Round, Steps, with_role
from task_builder.runtime.round.noise import NoiseStream
from task_builder.runtime.round.runner import Program, Runner, Values
from task_builder.runtime.round.seeding import Seed
from task_builder.support.diagnostics import TaskBuilderError

# A canary's norm, in clip norms. A tree would zero it above 100.
OVERSIZE = 10
_MOST_ROWS = 3


@dataclasses.dataclass(frozen=True)
class Canaries:
    """Unit vectors, one in each row. No two share a coordinate, so none disturbs another's score."""

    places: np.ndarray
    values: np.ndarray

    def __getitem__(self, chosen: Any) -> "Canaries":
        return Canaries(self.places[chosen], self.values[chosen])


class Subject(Protocol):
    name: str
    size: int  # Of an update.
    is_sparse: bool  # Whether a canary must be a single coordinate.

    def start(self, seed: Seed) -> None:
        """Begins the task anew."""

    def clip_norm(self) -> float:
        """In the coming round."""

    def clipped_sum(self, canaries: Canaries) -> np.ndarray: ...

    def release(self, total: np.ndarray, seed: Seed) -> np.ndarray:
        """Runs a round on this sum, and returns it with its noise."""

    def close(self) -> None: ...


def subjects_of(round_: Round, weights: Values, request: PrivacyRequest) -> list[Subject]:
    if round_.steps:
        return [Site(round_, round_.steps, weights, request.clip_norm)]
    forms = {"": round_}
    if round_.drawing_result:
        forms = {"our servers": round_, "ODP and TFF": round_.self_drawing()}
    return [Server(name, form, weights, request) for name, form in forms.items()]


class Server:
    """A device's clip and the server's graph, read where the mean update enters the optimizer."""

    is_sparse = False

    def __init__(self, name: str, round_: Round, weights: Values, request: PrivacyRequest) -> None:
        self.name, self._request = name, request
        self._sums = with_role(round_.client.outputs, Role.UPDATE)
        sizes = [port.fixed_shape[0] for port in self._sums]
        self.size, self._cuts = sum(sizes), np.cumsum(sizes)[:-1]
        self._taps = _taps(
            round_,
            round_.result,
            with_role(round_.result.inputs, Role.UPDATE),
            with_role(round_.result.outputs, *MODEL_ROLES),
        )
        result = dataclasses.replace(round_.result, outputs=(*round_.result.outputs, *self._taps))
        self._runner = Runner(dataclasses.replace(round_, result=result))
        # A bundle has the clip twice: at the end of `client`, and alone for updates that were computed elsewhere.
        assert round_.protect is not None
        tail = _cut(round_.client, [*round_.client.inputs, *round_.protect.inputs], self._sums)
        self._clippers = [self._runner, Runner(dataclasses.replace(round_, protect=tail))]
        self._turns = itertools.cycle(self._clippers)
        self._initial = weights | {port.name: np.zeros(0) for port in self._taps}
        adapts = with_role(round_.client.outputs, Role.UNCLIPPED_COUNT)
        self._adaptive_clips = with_role(round_.prepare.outputs, Role.CLIP_NORM) if adapts else ()
        # Every other sum stays zero. For an adaptive clip, that is as if half the cohort were clipped.
        self._zeros = self._runner.add_up([])

    def start(self, seed: Seed) -> None:
        self._state = self._runner.initialize(self._initial, seed)

    def clip_norm(self) -> float:
        if not self._adaptive_clips:
            return self._request.clip_norm
        return float(self._runner.broadcast(self._state)[self._adaptive_clips[0].name])

    def clipped_sum(self, canaries: Canaries) -> np.ndarray:
        broadcast, norm = self._runner.broadcast(self._state), OVERSIZE * self.clip_norm()
        update, total = np.zeros((2, self.size), np.float32)
        for places, values in zip(canaries.places, canaries.values, strict=True):
            update[places] = norm * values
            upload = next(self._turns).protect(broadcast, [update])
            for part, port in zip(np.split(total, self._cuts), self._sums, strict=True):
                part += upload[port.name]
            update[places] = 0
        return total

    def release(self, total: np.ndarray, seed: Seed) -> np.ndarray:
        sums = {port.name: part for port, part in zip(self._sums, np.split(total, self._cuts), strict=True)}
        self._state, _ = self._runner.finish(self._state, self._zeros | sums, seed)
        mean = np.concatenate([self._state[port.name] for port in self._taps], dtype=np.float64)
        return mean * self._request.report_goal

    def close(self) -> None:
        for runner in self._clippers:
            runner.close()


class Site:
    """A site's private step: a canary stands in for a record's gradient or a person's few, and a step for a round."""

    name = ""
    is_sparse = True  # A dense layer's gradient enters the clip as an outer product.

    def __init__(self, round_: Round, steps: Steps, weights: Values, clip_norm: float) -> None:
        self._steps, self._clip_norm = steps, clip_norm
        (self._sum,) = (port for port in steps.clip.outputs if port.name == GRADIENT)
        (self.size,) = self._sum.fixed_shape
        self._parts = round_.gradient_parts
        self._starts = np.cumsum([0, *(math.prod(part.shape) for part in self._parts)])
        sums = [port for port in steps.step.inputs if port.name == GRADIENT]
        (self._tap,) = _taps(round_, steps.step, sums, steps.step.outputs)
        inputs = [*(port for part in self._parts for port in part.ports), *round_.beside_rows]
        self._clip = Program(_cut(steps.clip, inputs, [self._sum]))
        self._most_rows = min(steps.most_rows, _MOST_ROWS)
        self._step = Program(dataclasses.replace(steps.step, outputs=(*steps.step.outputs, self._tap)))
        self._zeros = {port.name: np.zeros(port.fixed_shape) for port in steps.clip.outputs}
        with Runner(round_) as runner, contextlib.closing(Program(steps.begin)) as begin:
            self._first = begin.run(runner.broadcast(runner.initialize(weights)))

    def start(self, seed: Seed) -> None:
        self._steps_done = 0

    def clip_norm(self) -> float:
        return self._clip_norm

    def clipped_sum(self, canaries: Canaries) -> np.ndarray:
        total, at_once = np.zeros(self.size), self._steps.records_at_once
        for start in range(0, len(canaries.places), at_once):
            total += self._clip.run(self._rows(canaries[start : start + at_once]))[GRADIENT]
        return total

    def _rows(self, canaries: Canaries) -> Values:
        count = len(canaries.places)
        ports = (port for part in self._parts for port in part.ports)
        rows = {port.name: np.zeros((count, port.shape[1] or 0), port.dtype) for port in ports}
        for record, ((place,), (sign,)) in enumerate(zip(canaries.places, canaries.values, strict=True)):
            index = int(np.searchsorted(self._starts, place, side="right")) - 1
            part = self._parts[index]
            *row, column = np.unravel_index(place - self._starts[index], part.shape)
            if part.table_rows:
                rows[part.ports[0].name][record, 0] = row[0]
            elif row:
                rows[part.ports[0].name][record, row[0]] = 1
            rows[part.ports[-1].name][record, column] = sign * OVERSIZE * self._clip_norm
        # Were a person's rows clipped one by one, the canary would count several times.
        return {name: each.repeat(self._most_rows, 0) for name, each in (rows | each_alone(count)).items()}

    def release(self, total: np.ndarray, seed: Seed) -> np.ndarray:
        if self._steps_done % self._steps.count == 0:
            self._kept = self._first
        self._steps_done += 1
        stream, ports = NoiseStream(seed), with_role(self._steps.step.inputs, Role.NOISE)
        draws = {port.name: stream.draw(port.fixed_shape) for port in ports}
        self._kept = self._kept | self._step.run(self._kept | self._zeros | draws | {GRADIENT: total}, seed)
        return self._kept[self._tap.name].astype(np.float64)

    def close(self) -> None:
        self._clip.close()
        self._step.close()


def _cut(graph: Graph, inputs: Sequence[Port], outputs: Sequence[Port]) -> Graph:
    """The clip alone, with `inputs` in place of what it takes from the examples."""
    cut = None
    with contextlib.suppress(ValueError):
        cut = pool_of(graph).cut(inputs, outputs)
    if cut is None or with_role(cut.inputs, Role.EXAMPLES):
        raise unreadable("examples reach the sum by a way that goes around the clip")
    return cut


def _taps(round_: Round, graph: Graph, sums: Sequence[Port], outputs: Sequence[Port]) -> Sequence[Port]:
    """The round's released ports, if the outputs see the sums through all of those and in no other way."""
    pool, found = pool_of(graph), round_.released
    taps, starts = ({node_name(port.tensor) for port in ports} for ports in (found, sums))
    seen = set(pool.ancestors((port.tensor for port in outputs), taps))
    if not (len(taps) == len(starts) > 0 and taps <= seen and starts <= set(pool.ancestors(taps)) - seen):
        raise unreadable("the updates do not reach the weights through one noised sum")
    return found


def unreadable(reason: str) -> TaskBuilderError:
    return TaskBuilderError.of(
        f"the audit failed: {reason}", "no build writes such a graph; build the bundle again"
    )
