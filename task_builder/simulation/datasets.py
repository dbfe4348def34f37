"""Opens a run's training and evaluation data."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator

from task_builder.proto.spec_pb2 import TaskConfig
from task_builder.runtime.data import Clients, DataError, Split, open_clients
from task_builder.runtime.schema import ExampleSchema
from task_builder.simulation.options import PathLike, SimulationOptions

_POOLED_SHARE = 256  # The most pooled held-out examples that are evaluated as one client.


@dataclasses.dataclass(frozen=True)
class Datasets:
    training: Clients
    evaluation: Clients  # The training clients, unless there is held-out data.
    pooled: bool = False  # The held-out data names no clients, so each evaluation reads all of it.

    @property
    def held_out(self) -> bool:
        return self.evaluation is not self.training


@contextlib.contextmanager
def open_datasets(
    data: PathLike, schema: ExampleSchema, config: TaskConfig, options: SimulationOptions
) -> Iterator[Datasets]:
    # A resumed run needs the same clients, so a run without a seed deals them as seed 0 does.
    split = Split(options.split, options.label_skew, options.seed or 0) if options.split else None
    with contextlib.closing(
        open_clients(data, schema, client_column=options.client_column, split=split)
    ) as training:
        if options.eval_data is None:
            yield Datasets(training, training)
            return
        held_out, pooled = _open_held_out(options.eval_data, schema, config, options.client_column)
        with contextlib.closing(held_out):
            yield Datasets(training, held_out, pooled)


def _open_held_out(
    path: PathLike, schema: ExampleSchema, config: TaskConfig, client_column: str
) -> tuple[Clients, bool]:
    try:
        return open_clients(path, schema, client_column=client_column), False
    except DataError:  # Any fault but a lack of clients is met again below.
        if os.path.isdir(path):
            raise
    with contextlib.closing(open_clients(path, schema, client_column=client_column, split=Split(1))) as whole:
        examples = whole.count(0)
    policy, share = config.policies.dataset_policy, _POOLED_SHARE
    if policy.max_training_batches_per_client > 0:  # A larger client would have examples left unread.
        share = min(share, policy.max_training_batches_per_client * policy.batch_size)
    return open_clients(path, schema, client_column=client_column, split=Split(-(-examples // share))), True
