"""What the rest of the compiler knows of a target. The verdict, the report and `check` read this, and name none."""

import dataclasses
import enum
import pathlib
import pkgutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from task_builder.privacy.plan import Condition, Unit
from task_builder.spec.resolve.options import Serving
from task_builder.spec.task import Task
from task_builder.support.diagnostics import Diagnostic


class NoiseSource(enum.Enum):
    NONE = enum.auto()  # It is only the devices' side.
    GRAPH = enum.auto()  # Its server cannot feed the graphs, so they draw the noise themselves.
    RUNTIME = enum.auto()  # Its server is task_builder's runtime, which feeds them cryptographic noise.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Target:
    name: str  # In --targets, and of its folder in a bundle.
    title: str  # In a sentence.
    # What its server is called in a sentence. Empty if it has none, so that its user keeps every condition.
    server: str
    unit: str = "device"  # What a participant is: "device" or "site".
    # Those within a site need participants that run DP-SGD, and keep ledgers of their own.
    protects: frozenset[Unit] = frozenset({Unit.PARTICIPANT})
    enforces: frozenset[Condition] = frozenset()  # By its server, whatever participants do.
    provides: frozenset[Condition] = frozenset()  # Also kept, but by something that the report must assume.
    remarks: Mapping[Condition, str] = dataclasses.field(default_factory=dict)
    noise: NoiseSource = NoiseSource.GRAPH
    clips_again: bool = False  # Whether its server clips each update, whatever the participant did.
    aggregates_securely: bool = False  # When the spec asks for it.
    device_limits: str = ""  # What its devices keep themselves, in sentences.
    over_selects: bool = True
    evaluates_once: bool = False  # In a task that only evaluates: the given model, and not each checkpoint.
    trust: str = ""  # Who else must be trusted, in sentences.
    needs: tuple[str, ...] = ()  # Targets that are built with it, and before it.
    keeps_frozen_weights: bool = False  # Whether a participant gets them once, and not in each round.
    # In a model. If one of a build's targets does not, recurrent layers are unrolled.
    runs_loops: bool = True
    # Takes a models.model.Model, and yields an error for each layer that it cannot run, before any compiling.
    refusals: Callable[[Any], Iterable[Diagnostic]] = lambda model: ()
    # What a task asks for that it cannot do: yields warnings, and raises InputError.
    limits: Callable[[Task], Iterable[Diagnostic]] = lambda task: ()
    # Takes a compiler.phases.Compiled, fills the folder, and returns an Emitted.
    emit: Callable[[Any, pathlib.Path], Any]

    def lacks(self, condition: Condition) -> bool:
        """Whether it serves the task, and is known not to keep the condition."""
        return bool(self.server) and condition not in self.enforces | self.provides


def reported_targets(targets: Sequence[Target]) -> Sequence[Target]:
    """A device program says nothing of how a task is served, so a report speaks of it only when it stands alone."""
    return [target for target in targets if target.noise is not NoiseSource.NONE] or targets


def participant(targets: Sequence[Target]) -> str:
    """What a report calls one of those who take part."""
    return " or ".join(sorted({target.unit for target in targets}))


def serving_of(targets: Sequence[Target]) -> Serving:
    servers = [target for target in targets if target.server]
    return Serving(
        samples=bool(servers) and not any(target.lacks(Condition.SAMPLING) for target in servers),
        keeps_separation=not any(target.lacks(Condition.SEPARATION) for target in servers),
        over_selects=any(target.over_selects for target in servers or targets),
        evaluates_once=bool(servers) and all(target.evaluates_once for target in servers),
        aggregates_securely=bool(servers) and all(target.aggregates_securely for target in servers),
    )


def deferred(name: str) -> Callable[..., Any]:
    """The function called "module:name", imported at its first call, since a record must load without TensorFlow."""
    return lambda *arguments: pkgutil.resolve_name(name)(*arguments)
