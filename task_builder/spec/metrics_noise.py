"""How large the vector of statistics can be, and what its noise does to each metric. It needs no model."""

import dataclasses
import math
from collections.abc import Sequence

from task_builder.spec.metrics import DEFAULT_NUM_THRESHOLDS, LOSS, Form, MetricChoice
from task_builder.spec.task import Task

# With a standard error above this share of a metric's range, two readings hardly tell good from bad.
USELESS_ERROR = 0.1


@dataclasses.dataclass(frozen=True)
class ExpectedError:
    """Standard errors at the report goal, as shares of the metric's range."""

    metric: str
    training: float | None
    evaluation: float | None
    # Where the spec states no outcome's share and the error depends on it: the least that leaves this readable.
    least_outcome_share: float | None = None

    @property
    def is_useless(self) -> bool:
        return min(self.training or math.inf, self.evaluation or math.inf) > USELESS_ERROR


def vector_bound(choices: Sequence[MetricChoice]) -> float:
    """It holds a 1, the loss and each metric's statistics, all in [0, 1]. A histogram adds up to 1."""
    return math.sqrt(2 + sum(2 if choice.form is Form.RATIO else 1 for choice in choices))


def expected_errors(task: Task, choices: Sequence[MetricChoice]) -> list[ExpectedError]:
    """For the loss and these metrics. Empty if the metrics are exact."""
    if not (plan := task.privacy) or not (noise := plan.metrics):
        return []
    bound, records, goal = vector_bound(choices), plan.request.records, plan.request.report_goal
    # Within a site, each site adds noise in each step, so it grows as the root of their number.
    in_training = (
        noise.training
        * bound
        / (records.batch_size * records.mean_share * math.sqrt(records.steps * goal) if records else goal)
    )
    in_evaluation = None
    if task.evaluation and noise.evaluation:
        goal = task.evaluation.cohort.report_goal
        in_evaluation = (
            noise.evaluation
            * bound
            / (records.records_per_site * records.mean_share * math.sqrt(goal) if records else goal)
        )
    stated, errors = task.model.outcome_share, []
    for choice in (MetricChoice(LOSS, LOSS), *choices):
        gain = _gain(choice, min(stated, 1 - stated) if stated else 0.5)
        error = ExpectedError(choice.key, gain * in_training or None, in_evaluation and gain * in_evaluation)
        if not (stated or error.is_useless or choice.form is Form.AVERAGE):
            least = min(filter(None, (in_training, in_evaluation)), default=0)
            error = dataclasses.replace(error, least_outcome_share=_least_share(choice, least))
        errors.append(error)
    return list({error.metric: error for error in errors}.values())


def _least_share(choice: MetricChoice, error: float) -> float:
    """At which one statistic's `error` leaves the metric readable. The gain falls all the way to a half."""
    low, high = 0.0, 0.5
    for _ in range(30):
        middle = (low + high) / 2
        low, high = (middle, high) if _gain(choice, middle) * error > USELESS_ERROR else (low, middle)
    return high


def _gain(choice: MetricChoice, share: float) -> float:
    """The metric's standard error over one statistic's, when the rarer class has this share of the examples.

    A quotient of two noised sums has up to √2 times the error of one. An area is taken at ½, where each of the
    2·thresholds bins moves it by its distance from the middle rank, whose variance is 1/12. The area under
    the precision-recall curve rests on the few highest scores, and is measured to have about twice that.
    """
    match choice.form:
        case Form.AVERAGE:
            return math.sqrt(2)
        case Form.RATIO:
            return math.sqrt(2) / share
    # Each class's histogram is divided by that class's share.
    of_one_class = math.sqrt((choice.num_thresholds or DEFAULT_NUM_THRESHOLDS) / 12)
    return (2 if choice.name == "auc-pr" else 1) * of_one_class * math.hypot(1 / share, 1 / (1 - share))
