"""terms.json: what a task's guarantee asks of each device. docs/devices.md describes each field."""

import dataclasses
import json
import math
from collections.abc import Mapping

import numpy as np

from ..stored import NewerFormatError, from_plain, to_plain, versioned
from .manifest import DeviceError

FORMAT_VERSION = 1
TERMS = "terms.json"
_MARGIN = 2**-20  # For rounding to float32.


@dataclasses.dataclass(frozen=True)
class Bound:
    """On the norm of a run of an upload's elements."""

    offset: int
    size: int
    norm: float | None  # None for an adaptive clip, whose norm is the broadcast's element at `norm_offset`.
    norm_offset: int | None = None


@dataclasses.dataclass(frozen=True)
class PhaseTerms:
    manifest_sha256: str
    max_participations: int
    separation: int  # A device that joins round x joins no other before round x + separation.
    bounds: tuple[Bound, ...]

    def bounded(self, upload: np.ndarray, broadcast: np.ndarray) -> np.ndarray:
        """Whatever the program gave. A run that is not finite, and all that no bound covers, is zeros."""
        result = np.zeros(upload.size, np.float32)
        for bound in self.bounds:
            run = upload[bound.offset : bound.offset + bound.size].astype(np.float64)
            limit = float(broadcast[bound.norm_offset]) if bound.norm is None else bound.norm
            if math.isfinite(norm := float(np.linalg.norm(run))) and 0 < limit < math.inf:
                scale = 1 if norm <= limit else limit / norm * (1 - _MARGIN)
                result[bound.offset : bound.offset + bound.size] = run * scale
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

    @property
    def key(self) -> str:
        """A device counts a task once. One that comes back with other limits is another task."""
        limits = {name: [each.max_participations, each.separation] for name, each in self.phases.items()}
        return json.dumps(
            [self.task_id, self.rounds, self.epsilon, self.delta, self.mu, limits], sort_keys=True
        )

    def to_json(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION, **to_plain(self)}, indent=2) + "\n"

    @classmethod
    def from_json(cls, data: bytes) -> "TaskTerms":
        try:
            terms = from_plain(cls, versioned(data, FORMAT_VERSION))
            if not terms._is_sound():
                raise ValueError("a figure is out of range")
        except NewerFormatError as failure:
            raise DeviceError(f"{TERMS} {failure}; upgrade it") from None
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as cause:
            raise DeviceError(f"{TERMS} is damaged, or is not a task's") from cause
        return terms

    def _is_sound(self) -> bool:
        """NaN fails every comparison."""
        bounds = [bound for phase in self.phases.values() for bound in phase.bounds]
        counts = [
            number for each in self.phases.values() for number in (each.max_participations, each.separation)
        ]
        places = [number for each in bounds for number in (each.offset, each.size, each.norm_offset or 0)]
        return (
            isinstance(self.task_id, str)
            and all(type(number) is int and 0 <= number < 2**31 for number in (self.rounds, *counts, *places))
            and all(counts)
            and 0 <= self.epsilon < math.inf
            and 0 < self.delta < 1
            and (self.mu is None or 0 < self.mu < math.inf)
            and all(each.norm_offset is not None if each.norm is None else each.norm > 0 for each in bounds)
        )
