"""What a run calls its metrics."""

CLIPPED_SHARE = "clipped_share"
TRAIN, EVAL = "train/", "eval/"
_COUNTS = ("clients", "num_examples", "non_finite_devices")


def short_name(released: str) -> str:
    """For a metric as the round's graph names it."""
    return released.removeprefix("client_work/").replace("/mean/dp_query_metrics/", "/")


def is_score(name: str) -> bool:
    """Whether it says how well the model does."""
    return name.startswith((TRAIN, EVAL)) and name.partition("/")[2] not in _COUNTS


def is_curve(name: str) -> bool:
    return is_score(name) or name == CLIPPED_SHARE
