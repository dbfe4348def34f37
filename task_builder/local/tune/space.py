"""The settings that a search changes, and how far."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np

from task_builder.privacy.plan import LEAST_CLIP_NORM, PrivacyPlan
from task_builder.spec.resolve.limits import POSITIVE
from task_builder.spec.task import Algorithm, Task, Training

CLIENT_RATE, SERVER_RATE, CLIP = "client_learning_rate", "server_learning_rate", "clip_norm"
RELATIVE_CLIP, STEP = "clip_norm_over_update_norm", "step"

_REACH = 100  # Either way from the spec's value.
# At the low end nearly every update is clipped, and at the high end nearly none.
_RELATIVE_CLIPS = (0.05, 3.0)
# A step is a distance between weights, so its usual size is known even where the spec's is far off.
_USUAL_STEPS, _STEP_REACH = (0.01, 10.0), 3
_NEAR_THE_EDGE = 1.5
_PROBES, _ABOVE_ANY_UPDATE = 5, 1e12

Values = Mapping[str, float]
Norms = Sequence[Sequence[float]]  # Pairs of a client's learning rate and the median update's norm at it.


@dataclasses.dataclass(frozen=True)
class Space:
    """Settings are what a spec says, and a point is what Optuna draws.

    Good settings lie along narrow ridges, since each can make up for another. A point therefore has the clip norm
    as a multiple of an update's norm, and in place of the rate of a server's SGD it has the length of its step.
    """

    task: Task
    norms: Norms = ()  # Without them, the clip norm is searched around the spec's.

    @property
    def start(self) -> dict[str, float]:
        """The spec's settings."""
        training = self._training
        client = {CLIENT_RATE: training.client_optimizer.learning_rate}
        return {
            **({} if training.algorithm is Algorithm.FED_SGD else client),
            SERVER_RATE: training.server_optimizer.learning_rate,
            CLIP: self._plan.request.clip_norm,
        }

    @property
    def probes(self) -> list[Values]:
        """The settings at which to measure the norms, with nothing clipped."""
        unclipped = {**self.start, CLIP: _ABOVE_ANY_UPDATE}
        if CLIENT_RATE not in unclipped:
            return [unclipped]
        rates = np.geomspace(*self.ranges[CLIENT_RATE], _PROBES).tolist()
        return [{**unclipped, CLIENT_RATE: rate} for rate in rates]

    @property
    def ranges(self) -> dict[str, tuple[float, float]]:
        start = self.point(self.start)
        ranges = {name: (at / _REACH, at * _REACH) for name, at in start.items()}
        if RELATIVE_CLIP in start:
            ranges[RELATIVE_CLIP] = _RELATIVE_CLIPS
        if STEP in start:
            low, high = _USUAL_STEPS
            ranges[STEP] = (min(start[STEP] / _STEP_REACH, low), max(start[STEP] * _STEP_REACH, high))
        return ranges

    def point(self, settings: Values) -> dict[str, float]:
        """The nearest one, for a clip norm that is far from the updates' norms."""
        point = dict(settings)
        if self.norms:
            point[RELATIVE_CLIP] = float(np.clip(point.pop(CLIP) / self._norm(settings), *_RELATIVE_CLIPS))
        if self._training.server_optimizer.name == "SGD":
            point[STEP] = point.pop(SERVER_RATE) * self._length(settings)
        return point

    def settings(self, point: Values) -> dict[str, float]:
        """Rounded, so that the spec that is written says exactly what was run."""
        values = dict(point)
        if self.norms:
            values[CLIP] = point[RELATIVE_CLIP] * self._norm(point)
        values[CLIP] = max(values[CLIP], LEAST_CLIP_NORM)
        if STEP in point:
            values[SERVER_RATE] = point[STEP] / self._length(values)
        return {name: float(f"{min(values[name], POSITIVE.high):.3g}") for name in self.start}

    def at_the_edge(self, settings: Values) -> list[str]:
        """The settings that a search from these ones could take further."""
        return [SERVER_RATE if name == STEP else name for name in self._edges(settings)]

    def _edges(self, settings: Values) -> list[str]:
        point = self.point(settings)
        return [
            name
            for name, (low, high) in self.ranges.items()
            if name != RELATIVE_CLIP and not low * _NEAR_THE_EDGE < point[name] < high / _NEAR_THE_EDGE
        ]

    def field(self, name: str) -> str:
        return "init_clip_norm" if name == CLIP and self._plan.mechanism.adaptive else name

    def changes(self, settings: Values) -> dict[str, float]:
        """By the spec's field paths."""
        blocks = {CLIP: "differential_privacy"}
        return {
            f"{blocks.get(name, 'federated_learning.learning_process')}.{self.field(name)}": value
            for name, value in settings.items()
        }

    def task_with(self, settings: Values) -> Task:
        """The noise multiplier depends on none of these, so the accounting stands."""
        replace, training, plan = dataclasses.replace, self._training, self._plan
        client = training.client_optimizer
        training = replace(
            training,
            client_optimizer=replace(client, learning_rate=settings.get(CLIENT_RATE, client.learning_rate)),
            server_optimizer=replace(training.server_optimizer, learning_rate=settings[SERVER_RATE]),
            privacy=replace(plan, request=replace(plan.request, clip_norm=settings[CLIP])),
        )
        return replace(self.task, training=training)

    @property
    def _training(self) -> Training:
        assert self.task.built_training
        return self.task.built_training

    @property
    def _plan(self) -> PrivacyPlan:
        assert self._training.privacy
        return self._training.privacy

    def _norm(self, values: Values) -> float:
        rates, norms = np.log(self.norms).T
        # An update that grows faster than the rate has blown up, and says nothing of the rates just below.
        norms = rates + np.minimum.accumulate(norms - rates)
        return math.exp(np.interp(math.log(values.get(CLIENT_RATE, 1)), rates, norms))

    def _length(self, settings: Values) -> float:
        """About how long an update is when it reaches the server."""
        if self.task.unit.within_a_site:
            is_scaled_by_the_clip = self._training.client_optimizer.name == "SGD"
            return settings.get(CLIENT_RATE, 1) * (settings[CLIP] if is_scaled_by_the_clip else 1)
        if not self.norms:
            return settings[CLIP]
        norm = self._norm(settings)
        return norm if self._plan.mechanism.adaptive else min(norm, settings[CLIP])
