"""Reads what a site sent, trusting none of it."""

import dataclasses
import numbers
import re
from collections.abc import Mapping

import numpy as np
from nvflare.apis.dxo import DXO, DataKind, MetaKey, from_shareable
from nvflare.apis.fl_constant import ReturnCode
from nvflare.apis.shareable import Shareable

from ....runtime import graphs
from ....runtime.runner import Runner
from . import messages
from .errors import BadReply, shown
from .messages import Arrays

_MOST_METRICS = 100
_METRIC_NAME = re.compile(r"\w[\w ./@%:+()-]{0,99}")
_LARGEST = 1e19  # The client graph's own limit. Sums of such numbers stay finite in float32.


@dataclasses.dataclass(frozen=True)
class Measurements:
    statistics: Arrays = dataclasses.field(default_factory=dict)  # From the client graph, to be summed.
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)  # From a site's own code.


@dataclasses.dataclass(frozen=True)
class Update:
    uploads: Arrays  # Screened and clipped by the server.
    zeroed: bool  # Always False when only noised values are released.


def opened(reply: Shareable | None, *kinds: DataKind) -> DXO:
    if reply is None:
        raise BadReply("did not answer in time")
    try:
        if (code := reply.get_return_code()) != ReturnCode.OK:
            raise BadReply(f"failed with {shown(code)}; its own log says why")
        dxo = from_shareable(reply)
    except (ValueError, TypeError) as cause:
        raise BadReply("sent something that is not a DXO") from cause
    if not isinstance(dxo.data_kind, str) or dxo.data_kind not in kinds:
        kind = dxo.data_kind.value if isinstance(dxo.data_kind, DataKind) else dxo.data_kind
        raise BadReply(f"sent {shown(kind)}, not {' or '.join(kind.value for kind in kinds)}")
    if (algorithm := dxo.get_meta_prop(MetaKey.PROCESSED_ALGORITHM)) is not None:
        raise BadReply(f"sent data processed by {shown(algorithm)}, which the server cannot read")
    return dxo


def read_update(dxo: DXO, weights: Arrays, runner: Runner, broadcast: Arrays) -> Update:
    """An update that is not finite becomes zeros, as on a device, and is not refused.

    Refusing it would let a site's data decide who takes its place, and the guarantee covers only zeros.
    """
    if unknown := [name for name in dxo.data if name not in weights]:
        raise BadReply(f"sent {shown(unknown[0])}, which is not a weight of the model")
    update = []
    with np.errstate(all="ignore"):
        for name, old in messages.trainable(weights).items():
            sent = _array(dxo.data, name, old.shape)
            update.append(old - sent if dxo.data_kind == DataKind.WEIGHTS else -sent)
    uploads = runner.protect(broadcast, update)

    # A compiled site has screened and clipped already, so only it knows whether that changed anything.
    claims = _uploads(dxo)
    if messages.UNCLIPPED in uploads and _scalar(claims.get(messages.UNCLIPPED)) in (-0.5, 0.5):
        uploads[messages.UNCLIPPED] = np.asarray(claims[messages.UNCLIPPED], np.float32)
    zeroed = uploads.pop(messages.ZEROED, None)
    return Update(uploads, zeroed is not None and (bool(zeroed) or _scalar(claims.get(messages.ZEROED)) == 1))


def read_measurements(dxo: DXO, round_: graphs.Round) -> Measurements:
    sent = dxo.data if dxo.data_kind == DataKind.METRICS else dxo.get_meta_prop(MetaKey.INITIAL_METRICS, {})
    return Measurements(_statistics(_uploads(dxo), round_), _metrics(sent))


def _uploads(dxo: DXO) -> Mapping:
    uploads = dxo.get_meta_prop(messages.UPLOADS)
    return uploads if isinstance(uploads, Mapping) else {}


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


def _statistics(uploads: Mapping, round_: graphs.Round) -> Arrays:
    ports = [port for port in round_.client.outputs if port.name.startswith(messages.STATISTICS)]
    if not any(port.name in uploads for port in ports):
        return {}
    statistics = {port.name: _array(uploads, port.name, port.shape) for port in ports}
    for name, value in statistics.items():
        if not np.all(np.abs(value) < _LARGEST):
            raise BadReply(f"sent {name} with a value that is not finite, or is too large to add up")
    examples, broken = (statistics[messages.STATISTICS + n] for n in ("num_examples", "non_finite_devices"))
    if examples < 0 or broken not in (0, 1):
        raise BadReply("sent a count that no site could have")
    return statistics


def _metrics(sent: object) -> dict[str, float]:
    if not isinstance(sent, Mapping) or len(sent) > _MOST_METRICS:
        raise BadReply(f"sent metrics that are not a dict of at most {_MOST_METRICS} numbers")
    for name, value in sent.items():
        if not isinstance(name, str) or not _METRIC_NAME.fullmatch(name):
            raise BadReply(f"sent a metric called {shown(name)}, which is not a short, plain name")
        if not isinstance(value, numbers.Real) or not abs(float(value)) < _LARGEST:
            raise BadReply(f"sent the metric {shown(name)} as something other than a finite number")
    return {name: float(value) for name, value in sent.items()}
