"""What the server and the sites put in NVFlare's messages.

The server sends WEIGHTS. A site answers a training task with WEIGHTS or WEIGHT_DIFF (new minus old), and an
evaluation task with METRICS. A poll and its answer are METRICS with none.
"""

from collections.abc import Mapping

from nvflare.apis.dxo import DXO, DataKind, MetaKey, from_shareable
from nvflare.apis.fl_constant import ReturnCode
from nvflare.apis.shareable import Shareable
from nvflare.app_common.abstract.fl_model import FLModel
from nvflare.app_common.utils.fl_model_utils import FLModelUtils

from ....runtime.round.graphs import TRAINING
from ....runtime.server.errors import BadReply, shown
from ....runtime.server.replies import Readiness, Reply, Request

# Keys of a message's meta.
EXTRAS = "broadcast"
TIMEOUT = "timeout_seconds"  # How long the server waits.
UPLOADS = "uploads"
_PHASES, _COMPILED = "phases", "compiled"


def poll_message(timeout: int) -> Shareable:
    return FLModelUtils.to_shareable(FLModel(metrics={}, meta={TIMEOUT: timeout}))


def readiness_message(readiness: Readiness) -> Shareable:
    meta = {_PHASES: list(readiness.phases), _COMPILED: readiness.is_compiled}
    return FLModelUtils.to_shareable(FLModel(metrics={}, meta=meta))


def read_readiness(message: Shareable) -> Readiness:
    try:
        dxo = _opened(message, DataKind.METRICS)
    except BadReply:
        return Readiness()
    phases = dxo.get_meta_prop(_PHASES)
    return Readiness(phases if isinstance(phases, list) else (), dxo.get_meta_prop(_COMPILED) is True)


def task_message(request: Request, timeout: int) -> Shareable:
    meta = {EXTRAS: request.extras, TIMEOUT: timeout}
    return FLModelUtils.to_shareable(
        FLModel(params=request.weights, current_round=request.index, total_rounds=request.rounds, meta=meta)
    )


def read_reply(request: Request, message: Shareable) -> Reply | BadReply:
    kinds = (DataKind.WEIGHT_DIFF, DataKind.WEIGHTS) if request.phase == TRAINING else (DataKind.METRICS,)
    try:
        dxo = _opened(message, *kinds)
    except BadReply as fault:
        return fault
    uploads = dxo.get_meta_prop(UPLOADS)
    metrics = (
        dxo.data if dxo.data_kind == DataKind.METRICS else dxo.get_meta_prop(MetaKey.INITIAL_METRICS, {})
    )
    return Reply(
        dxo.data,
        dxo.data_kind == DataKind.WEIGHT_DIFF,
        uploads if isinstance(uploads, Mapping) else {},
        metrics,
    )


def _opened(reply: Shareable, *kinds: DataKind) -> DXO:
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
