"""The row that commits rounds to a server's ledger with many devices in it."""

import hashlib
import itertools
import pathlib
import random
import uuid
from collections.abc import Iterator

import numpy as np

from task_builder.runtime.round.graphs import WEIGHTS
from task_builder.runtime.server import layout
from task_builder.runtime.server.ledger import open_ledger
from task_builder.runtime.server.rules import Rules, TrainingRules
from tools.bench.timing import Figure, Row, call, duration, median

DEVICES, COHORT, PARAMETERS = 10_000_000, 1000, 250_000
_STATE = {
    f"{WEIGHTS}trainable/0": np.zeros(PARAMETERS, np.float32),
    "server/momentum": np.zeros(PARAMETERS, "f"),
}


def _name(number: int, devices: int) -> str:
    """A UUID. They rise with the number, which fills the ledger quickly."""
    return str(
        uuid.UUID(int=number * (2**128 // devices) + int.from_bytes(hashlib.md5(b"%d" % number).digest()[:8]))
    )


def _commits(server_dir: pathlib.Path, devices: int, repeats: int) -> tuple[Figure, int]:
    """Also returns the ledger's size."""
    rules = Rules("population", TrainingRules(1000, COHORT, 1, 1000, None, True, 1), None, 1, None, 0, "task")
    chance, figures = random.Random(0), []
    with open_ledger(server_dir, rules) as ledger:
        for start in range(0, devices, 1_000_000):
            ledger.commit(
                _STATE, [_name(n, devices) for n in range(start, min(start + 1_000_000, devices))], {}
            )
        for _ in range(repeats):
            known = (_name(number, devices) for number in chance.sample(range(devices), COHORT // 2))
            new = (str(uuid.UUID(int=chance.getrandbits(128))) for _ in range(COHORT // 2))
            cohort = list(itertools.chain(known, new))

            def one_round(cohort: list[str] = cohort) -> None:
                invited = ledger.free_to_train(cohort)
                ledger.list_cohort(invited)
                ledger.commit(_STATE, invited, {"loss": 1.0})

            figures.append(call(one_round)())
        return median(figures), (ledger.folder / layout.DATABASE).stat().st_size


def ledger(folder: pathlib.Path, repeats: int) -> Iterator[Row]:
    few, _ = _commits(folder / "few", COHORT, 3 * repeats)
    many, size = _commits(folder / "many", DEVICES, 3 * repeats)
    yield Row(
        f"Committing a round of {COHORT:,} to a ledger of {DEVICES:,} devices, against one of {COHORT:,}",
        duration(many.seconds),
        duration(few.seconds),
        f"{size / 1e6:,.0f} MB",
        "< 200 ms",
        many.seconds < 0.2,
        many.peak_mib,
    )
