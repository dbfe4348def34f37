"""Holds some of each site's people or records out of training."""

import hashlib
from collections.abc import Sequence

import numpy as np

from task_builder.runtime.data import Clients
from task_builder.runtime.data.records import values_of
from task_builder.runtime.schema import Feature

HELD_OUT_SHARE = 0.2


class Part:
    """Some of each client's examples, in memory."""

    def __init__(self, whole: Clients, name: str, examples: Sequence[list[bytes]]) -> None:
        self.ids, self.findings, self._examples = whole.ids, whole.findings, examples
        self.fingerprint = hashlib.sha256(f"{whole.fingerprint} {name}".encode()).hexdigest()

    def count(self, index: int) -> int:
        return len(self._examples[index])

    def examples(self, index: int) -> list[bytes]:
        return self._examples[index]

    def close(self) -> None:
        """The whole is closed by whoever opened it."""


def split_within_sites(sites: Clients, person: Feature | None) -> tuple[Part, Part]:
    """The training part and the held-out one. A person's id alone decides their side, at every site."""
    training, held_out = [], []
    for index, site in enumerate(sites.ids):
        examples = sites.examples(index)
        names = (
            values_of(examples, person).ravel()
            if person
            else (f"{site!a} {row}".encode() for row in range(len(examples)))
        )
        is_out = [hashlib.sha256(name).digest()[0] < 256 * HELD_OUT_SHARE for name in names]
        training.append([each for each, out in zip(examples, is_out, strict=True) if not out])
        held_out.append([each for each, out in zip(examples, is_out, strict=True) if out])
    return Part(sites, "training", training), Part(sites, "held out", held_out)


def split_caveat(*, by_person: bool, within_a_site: bool) -> str:
    held = "people, each with all their rows," if by_person else "records"
    words = (
        f"About {HELD_OUT_SHARE:.0%} of each site's {held} are held out, and every model trains on the rest."
    )
    if within_a_site:
        words += (
            " A private step still divides by the site's stated size, so it has that much less signal under the same "
            "noise, and any noised evaluation has few to count. --eval_data leaves all of --data to train on."
        )
    return words


def people_in(clients: Clients, person: Feature) -> dict[str, set[bytes]]:
    """By client."""
    return {
        name: set(np.ravel(values_of(clients.examples(index), person))) - {b""}
        for index, name in enumerate(clients.ids)
    }
