"""What a run calls its metrics."""

from task_builder.report.sections.simulation import EXACT
from task_builder.runtime.round.graphs import PARTICIPANTS, STANDARD_ERROR

NON_FINITE = "non_finite_devices"
CLIPPED_SHARE = "clipped_share"
TRAIN, EVAL = "train/", "eval/"
_COUNTS = ("clients", "num_examples", NON_FINITE, PARTICIPANTS)


def short_name(released: str) -> str:
    """For a metric as the round's graph names it."""
    return released.removeprefix("client_work/").replace("/mean/dp_query_metrics/", "/")


def is_score(name: str) -> bool:
    """Whether it says how well the model does."""
    return (
        name.startswith((TRAIN, EVAL))
        and name.partition("/")[2] not in _COUNTS
        and not name.endswith(STANDARD_ERROR)
    )


def is_curve(name: str) -> bool:
    return is_score(name) or name == CLIPPED_SHARE


def is_released_curve(name: str) -> bool:
    """Whether the real task would give it too, or it is the share of clipped updates."""
    return is_curve(name) and not name.endswith(EXACT)
