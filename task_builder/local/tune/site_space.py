"""The settings that a search changes where each site takes private steps of its own."""

import dataclasses

from task_builder.local.tune.space import CLIENT_RATE, CLIP, STEP, Space, Values
from task_builder.privacy.plan import LEAST_CLIP_NORM, RecordSteps
from task_builder.privacy.planner import plan_privacy
from task_builder.spec.resolve.limits import POSITIVE
from task_builder.spec.task import Task
from task_builder.support.diagnostics import InputError

BATCH_SIZE, STEPS = "batch_size", "max_training_batches_per_client"
# Down and up from the spec's value. A clip that is too large only adds noise, while one too small still learns.
_REACH = {STEP: (10, 10), CLIP: (30, 5), STEPS: (3, 3)}
_LEAST_DRAWN_SHARE = 0.03


@dataclasses.dataclass(frozen=True)
class SiteSpace(Space):
    """The server's rate stays, since the site's makes up for it. A point has the length of a round in its place."""

    keeps_noise: bool = False  # The spec gives it, so another batch or more steps would spend another ε.

    @property
    def start(self) -> dict[str, float]:
        steps, start = self._steps, super().start
        sizes = {} if self.keeps_noise else {BATCH_SIZE: steps.batch_size, STEPS: steps.steps}
        return {CLIENT_RATE: start[CLIENT_RATE], CLIP: start[CLIP], **sizes}

    @property
    def ranges(self) -> dict[str, tuple[float, float]]:
        start, size = self.point(self.start), self._steps.records_per_site
        ranges = {
            name: (start[name] / down, start[name] * up)
            for name, (down, up) in _REACH.items()
            if name in start
        }
        if STEPS in start:
            ranges[STEPS] = (max(1, ranges[STEPS][0]), ranges[STEPS][1])
            ranges[BATCH_SIZE] = (min(start[BATCH_SIZE], max(1, _LEAST_DRAWN_SHARE * size)), size)
        return ranges

    def point(self, settings: Values) -> dict[str, float]:
        point = dict(settings)
        point[STEP] = point.pop(CLIENT_RATE) * self._length(settings)
        return point

    def settings(self, point: Values) -> dict[str, float]:
        values: dict[str, float] = {name: round(point[name]) for name in (BATCH_SIZE, STEPS) if name in point}
        clip = float(f"{min(max(point[CLIP], LEAST_CLIP_NORM), POSITIVE.high):.3g}")
        rate = min(point[STEP] / self._length({**values, CLIP: clip}), POSITIVE.high)
        return {CLIENT_RATE: float(f"{rate:.3g}"), CLIP: clip, **values}

    def at_the_edge(self, settings: Values) -> list[str]:
        """The batch size and the steps hardly matter over much of their ranges, so an end of those says nothing."""
        return [
            CLIENT_RATE if name == STEP else name for name in self._edges(settings) if name in (STEP, CLIP)
        ]

    def changes(self, settings: Values) -> dict[str, float]:
        sizes = {name: int(settings[name]) for name in (BATCH_SIZE, STEPS) if name in settings}
        others = super().changes({name: value for name, value in settings.items() if name not in sizes})
        return others | {f"policies.dataset_policy.{name}": value for name, value in sizes.items()}

    def task_with(self, settings: Values) -> Task:
        """The noise is calibrated anew, so every trial spends the spec's ε."""
        replace, task = dataclasses.replace, super().task_with({**super().start, **settings})
        batch_size = int(settings.get(BATCH_SIZE, self._steps.batch_size))
        steps = replace(self._steps, batch_size=batch_size, steps=int(settings.get(STEPS, self._steps.steps)))
        if steps == self._steps:
            return task
        plan, problems = plan_privacy(
            replace(self._plan.request, records=steps, noise_multiplier=None, clip_norm=settings[CLIP]),
            allow_overspend=False,
        )
        if plan is None:
            raise InputError(*problems)
        assert task.training
        training = replace(task.training, privacy=plan)
        return replace(task, training=training, batch_size=batch_size, max_batches=steps.steps)

    @property
    def _steps(self) -> RecordSteps:
        assert self._plan.request.records
        return self._plan.request.records

    def _length(self, settings: Values) -> float:
        """Of a round at a learning rate of 1, if every gradient is clipped."""
        return super()._length({CLIP: settings[CLIP]}) * settings.get(STEPS, 1)
