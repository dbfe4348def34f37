"""What a server asks of a site, and what it makes of the reply, trusting none of it. It needs no TensorFlow."""

import dataclasses
import numbers
import re
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

import numpy as np

from ..round import graphs
from ..round.graphs import Role, with_role
from .errors import BadReply, shown

if TYPE_CHECKING:
    from ..round.runner import Runner

Arrays = dict[str, np.ndarray]

_MOST_METRICS = 100
_METRIC_NAME = re.compile(r"\w[\w ./@%:+()-]{0,99}")
_LARGEST = 1e19  # Above all that the client graph lets through. Sums of such numbers stay finite in float32.


@dataclasses.dataclass(frozen=True)
class Readiness:
    """A site's answer to a poll. It follows from the site's settings, and says nothing of what it holds."""

    phases: Collection[str] = ()  # That it can take part in.
    is_compiled: bool = False


@dataclasses.dataclass(frozen=True)
class Request:
    phase: str  # graphs.TRAINING or graphs.EVALUATION.
    index: int  # Of the round, from 0.
    rounds: int
    weights: Arrays  # As weights_of names them.
    extras: Arrays  # What the client graph takes beside the weights, such as the clip norm.


@dataclasses.dataclass(frozen=True)
class Reply:
    """Its values are whatever the site sent."""

    weights: Mapping  # After training: the new weights, or new minus old.
    is_difference: bool
    uploads: Mapping  # From a compiled site: what the client graph gives beside the update.
    metrics: object  # From a site's own code.


@dataclasses.dataclass(frozen=True)
class Measurements:
    statistics: Arrays = dataclasses.field(default_factory=dict)  # From the client graph, to be summed.
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)  # From a site's own code.


@dataclasses.dataclass(frozen=True)
class Update:
    uploads: Arrays  # Screened and clipped by the server.
    zeroed: Arrays  # Empty unless the update was zeroed, and the task counts that.


def weights_of(state: Mapping[str, np.ndarray]) -> Arrays:
    """Under the names that sites see: trainable/0, non_trainable/0 and so on."""
    return {
        name.removeprefix(graphs.WEIGHTS): np.asarray(value)
        for name, value in state.items()
        if name.startswith(graphs.WEIGHTS)
    }


def trainable(weights: Mapping[str, np.ndarray]) -> Arrays:
    """In the model's order, whatever order they came in."""
    count = sum(name.startswith("trainable/") for name in weights)
    return {f"trainable/{index}": weights[f"trainable/{index}"] for index in range(count)}


def read_update(reply: Reply, weights: Arrays, runner: "Runner", broadcast: Arrays) -> Update:
    """An update that is not finite becomes zeros, as on a device."""
    if unknown := [name for name in reply.weights if name not in weights]:
        raise BadReply(f"sent {shown(unknown[0])}, which is not a weight of the model")
    update = []
    with np.errstate(all="ignore"):
        for name, old in trainable(weights).items():
            sent = _array(reply.weights, name, old.shape)
            update.append(-sent if reply.is_difference else old - sent)
    uploads = runner.protect(broadcast, update)

    # A compiled site has screened and clipped already, so only it knows whether that changed anything.
    ports, claims = runner.round.client.outputs, reply.uploads
    for port in with_role(ports, Role.UNCLIPPED_COUNT):
        if _scalar(claims.get(port.name)) in (-0.5, 0.5):
            uploads[port.name] = np.asarray(claims[port.name], np.float32)
    counts = {port.name: uploads.pop(port.name) for port in with_role(ports, Role.ZEROED_COUNT)}
    zeroed = [name for name, count in counts.items() if count or _scalar(claims.get(name)) == 1]
    return Update(uploads, dict.fromkeys(zeroed, np.ones((), np.float32)))


def read_measurements(reply: Reply, round_: graphs.Round, broadcast: Arrays) -> Measurements:
    """With noised metrics, only the bounded vector counts: what a site's own code measured would be exact."""
    if ports := with_role(round_.client.outputs, Role.NOISED_STATISTICS):
        statistics = {port.name: _array(reply.uploads, port.name, port.shape) for port in ports}
        _require_addable(statistics)
        return Measurements(statistics)
    if ports := with_role(round_.client.outputs, Role.BOUNDED_STATISTICS):
        (bound,) = with_role(round_.prepare.outputs, Role.STATISTICS_BOUND)
        sent = (port for port in ports if port.name in reply.uploads)
        return Measurements(
            {p.name: clipped(_array(reply.uploads, p.name, p.shape), broadcast[bound.name]) for p in sent}
        )
    return Measurements(exact_statistics(reply.uploads, round_), _metrics(reply.metrics))


def clipped(vector: np.ndarray, bound: np.ndarray) -> np.ndarray:
    """Zeros if it is not finite."""
    if not np.isfinite(norm := float(np.linalg.norm(vector.astype(np.float64)))):
        return np.zeros_like(vector)
    return vector if norm <= float(bound) else vector * (float(bound) * (1 - graphs.CLIP_MARGIN) / norm)


def _array(values: Mapping, name: str, shape: tuple[int | None, ...]) -> np.ndarray:
    if name not in values:
        raise BadReply(f"sent no {name}")
    value = values[name]
    if not isinstance(value, np.ndarray | np.generic | float) or np.asarray(value).dtype.kind not in "fiu":
        raise BadReply(f"sent {name} as something other than an array of numbers")
    if np.shape(value) != shape:
        raise BadReply(f"sent {name} with shape {np.shape(value)}, not {shape}")
    with np.errstate(over="ignore"):
        return np.asarray(value, np.float32)


def _scalar(value: object) -> float | None:
    is_scalar = isinstance(value, np.ndarray | np.generic) and value.shape == () and value.dtype.kind == "f"
    return float(value) if is_scalar else None  # type: ignore[arg-type]


def exact_statistics(uploads: Mapping, round_: graphs.Round) -> Arrays:
    ports = with_role(round_.client.outputs, Role.STATISTIC)
    if not any(port.name in uploads for port in ports):
        return {}
    statistics = {port.name: _array(uploads, port.name, port.shape) for port in ports}
    _require_addable(statistics)
    examples, broken = statistics[graphs.NUM_EXAMPLES], statistics[graphs.NON_FINITE]
    if examples < 0 or broken not in (0, 1):
        raise BadReply("sent a count that no site could have")
    return statistics


def _require_addable(statistics: Arrays) -> None:
    for name, value in statistics.items():
        if not np.all(np.abs(value) < _LARGEST):
            raise BadReply(f"sent {name} with a value that is not finite, or is too large to add up")


def _metrics(sent: object) -> dict[str, float]:
    if not isinstance(sent, Mapping) or len(sent) > _MOST_METRICS:
        raise BadReply(f"sent metrics that are not a dict of at most {_MOST_METRICS} numbers")
    for name, value in sent.items():
        if not isinstance(name, str) or not _METRIC_NAME.fullmatch(name):
            raise BadReply(f"sent a metric called {shown(name)}, which is not a short, plain name")
        if not isinstance(value, numbers.Real) or not abs(float(value)) < _LARGEST:
            raise BadReply(f"sent the metric {shown(name)} as something other than a finite number")
    return {name: float(value) for name, value in sent.items()}
