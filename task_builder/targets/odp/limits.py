"""Sizes that ODP's server v0.7.1 and Android's client accept at first, and fail on once the task runs."""

import hashlib
from collections.abc import Iterator

from task_builder.spec.task import Task
from task_builder.support.diagnostics import Diagnostic, InputError, error, warning

MOST_CHECKPOINT_BYTES = 50_000_000
_MOST_TENSOR_BYTES = 500 << 20  # Without use_daf.
LONGEST_NAME = 64  # In the server's database: of a metric, of a population, and of name/task/round/attempt.
_LONGEST_SAFE_POPULATION = 55
_HEAD, _TAIL = 40, len("standard_error")


def check(task: Task) -> Iterator[Diagnostic]:
    if task.data.columns:
        message = "ODP's phones hold finished examples, and cannot prepare data.columns"
        raise InputError.of(message, "leave odp out of the targets", field="data.columns")
    length = len(task.population_name)
    most = min(_LONGEST_SAFE_POPULATION, LONGEST_NAME - len(f"/1/{task.rounds}/0"))
    if length > most:
        outcome = (
            f"ODP's server refuses one over {LONGEST_NAME}"
            if length > LONGEST_NAME
            else f"the task may stall: ODP's server keeps name/task/round/attempt in {LONGEST_NAME}"
        )
        message = f"the population's name has {length} characters, and {outcome}"
        yield warning(message, f"use at most {most} characters", field="population_name")
    if task.evaluation and not task.evaluation.traffic_weight:
        field = "federated_learning.evaluation.evaluation_traffic"
        message = f"{field} gives a traffic weight of 0, so on ODP no device would run the evaluation"
        yield warning(message, "use a share from 0.01 to 1, such as 0.2", field=field)


def check_download(size: int) -> Iterator[Diagnostic]:
    """`size` is that of the checkpoint that a phone gets in each round."""
    if size > MOST_CHECKPOINT_BYTES:
        yield warning(
            f"a phone would download a checkpoint of {size:,} bytes, and by default drops one over "
            f"{MOST_CHECKPOINT_BYTES:,}, so no round would finish on ODP",
            "use a smaller model (frozen weights count too), or leave odp out of --targets",
            field="model",
        )


def check_bands(task: Task, longest_vector: int) -> None:
    """For each vector of the update, one tensor gains a float64 row in each round, up to one less than the bands."""
    most = 1 + _MOST_TENSOR_BYTES // (8 * longest_vector)
    if task.bands > most and not task.use_daf:
        found = error(
            f"the noise of {task.bands} bands would outgrow the 500 MiB that ODP's server allows a tensor, "
            f"so the task would stall after about {most} rounds",
            f"set bands to {most} or fewer, use BLT, or leave odp out of --targets",
            field="differential_privacy.bands",
        )
        raise InputError(found)


def stored_metric_name(name: str) -> str:
    """A name that is too long gets a hash of the whole in place of its middle, whatever other metrics there are."""
    if len(name) <= LONGEST_NAME:
        return name
    digest = hashlib.sha256(name.encode()).hexdigest()[: LONGEST_NAME - _HEAD - _TAIL - 2]
    return f"{name[:_HEAD]}_{digest}_{name[-_TAIL:]}"
