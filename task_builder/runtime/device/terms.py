"""terms.json: what a task's guarantee asks of each device. README.md describes each field."""

import dataclasses
import hashlib
import itertools
import json
import math
from collections.abc import Mapping

import numpy as np

from ..stored import from_plain, to_plain, versioned
from .manifest import reading

FORMAT_VERSION = 1
TERMS = "terms.json"
AGREEMENT_SLACK = 1 + 1e-6  # In comparing figures that two parties have each worked out.
_MARGIN = 2**-20  # For rounding to float32. It would not cover a subnormal number, hence the least figure.
_LEAST, _MOST = 1e-13, 1e60


@dataclasses.dataclass(frozen=True)
class Bound:
    """On the norm of a run of an upload's elements."""

    offset: int
    size: int
    norm: float | None  # None for an adaptive clip, whose norm is the broadcast's element at `norm_offset`.
    norm_offset: int | None = None
    # With secure aggregation: the run is sent in whole steps, and each party adds draws of this deviation.
    step: float | None = None
    stddev: float | None = None
    is_correlated: bool = False  # Across rounds, by the task's mechanism.
    longest_sum: float | None = None  # That honest devices and both noises can give.

    @property
    def run(self) -> slice:
        return slice(self.offset, self.offset + self.size)

    @property
    def fits_in_steps(self) -> bool:
        """Whether its step is a power of two, of which its norm has fewer than int32 holds."""
        return bool(
            self.norm and self.step and math.frexp(self.step)[0] == 0.5 and self.norm / self.step < 2**31
        )


@dataclasses.dataclass(frozen=True)
class SecureAggregation:
    keyholder_key: str  # X25519, in hexadecimal.
    mechanism: str
    parameters: Mapping[str, tuple[float, ...]]


@dataclasses.dataclass(frozen=True)
class PhaseTerms:
    manifest_sha256: str
    max_participations: int
    separation: int  # A device that joins round x joins no other before round x + separation.
    bounds: tuple[Bound, ...]
    rounds: int = 0  # Of this phase, in the whole task.

    @property
    def size(self) -> int:
        return sum(bound.size for bound in self.bounds)

    def in_steps(self, upload: np.ndarray) -> np.ndarray:
        """For a bounded upload. Rounding towards zero cannot make a norm grow."""
        runs = [
            np.trunc(upload[bound.run].astype(np.float64) / np.float64(bound.step)) for bound in self.bounds
        ]
        return np.concatenate(runs).astype(np.int32)

    def from_steps(self, steps: np.ndarray) -> np.ndarray:
        return np.concatenate([steps[bound.run] * np.float64(bound.step) for bound in self.bounds])

    def bounded(self, upload: np.ndarray, broadcast: np.ndarray) -> np.ndarray:
        """Whatever the program gave. A run that is not finite, and all that no bound covers, is zeros."""
        result = np.zeros(upload.size, np.float32)
        for bound in self.bounds:
            run = upload[bound.run].astype(np.float64)
            limit = float(broadcast[bound.norm_offset]) if bound.norm is None else bound.norm
            if math.isfinite(norm := float(np.linalg.norm(run))) and 0 < limit < math.inf:
                scale = 1 if norm <= limit else limit / norm * (1 - _MARGIN)
                result[bound.run] = run * scale
        return result


@dataclasses.dataclass(frozen=True)
class TaskTerms:
    task_id: str
    population_name: str
    rounds: int  # 0 for a task that only evaluates.
    epsilon: float
    delta: float
    mu: float | None  # Of the whole task, as one Gaussian mechanism. None if ε counts on sampling.
    phases: Mapping[str, PhaseTerms]
    secure_aggregation: SecureAggregation | None = None
    digest: str = ""  # The SHA-256 of the file that they were read from.

    @property
    def key(self) -> str:
        """A device counts a task once. One that comes back with other limits is another task."""
        if self.secure_aggregation:  # As its keyholder does.
            return self.digest
        limits = {
            name: [each.max_participations, each.separation, [bound.norm for bound in each.bounds]]
            for name, each in self.phases.items()
        }
        return json.dumps(
            [self.task_id, self.rounds, self.epsilon, self.delta, self.mu, limits], sort_keys=True
        )

    def to_json(self) -> str:
        del (fields := to_plain(self))["digest"]
        return json.dumps({"format_version": FORMAT_VERSION, **fields}, indent=2) + "\n"

    @classmethod
    def from_json(cls, data: bytes) -> "TaskTerms":
        with reading(TERMS, "not a task's"):
            terms = from_plain(
                cls, versioned(data, FORMAT_VERSION) | {"digest": hashlib.sha256(data).hexdigest()}
            )
            if not terms._is_sound():
                raise ValueError("a figure is out of range")
        return terms

    def _is_sound(self) -> bool:
        """NaN fails every comparison."""
        bounds = [bound for phase in self.phases.values() for bound in phase.bounds]
        counts = [
            number for each in self.phases.values() for number in (each.max_participations, each.separation)
        ]
        places = [number for each in bounds for number in (each.offset, each.size, each.norm_offset or 0)]
        norms = [each.norm for each in bounds if each.norm is not None or each.norm_offset is None]
        figures = [self.mu, *(n for each in bounds for n in (each.step, each.stddev, each.longest_sum))]
        return (
            isinstance(self.task_id, str)
            and all(_is_within(each, _LEAST) for each in norms)
            and all(each is None or _is_within(each, 1 / _MOST) for each in figures)
            and all(type(each.is_correlated) is bool for each in bounds)
            and all(type(number) is int and 0 <= number < 2**31 for number in (self.rounds, *counts, *places))
            and all(counts)
            and _is_within(self.epsilon, 0)
            and 0 < self.delta < 1
            and (not self.secure_aggregation or all(map(_can_be_masked, self.phases.values())))
        )


def _is_within(figure: object, least: float) -> bool:
    return isinstance(figure, int | float) and not isinstance(figure, bool) and least <= figure <= _MOST


def _can_be_masked(phase: PhaseTerms) -> bool:
    """Its runs must make up the whole upload, in order."""
    starts = itertools.accumulate((bound.size for bound in phase.bounds), initial=0)
    return bool(phase.bounds) and all(
        bound.offset == start and bound.fits_in_steps
        for bound, start in zip(phase.bounds, starts, strict=False)
    )
