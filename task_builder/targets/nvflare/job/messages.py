"""What the server and the sites put in NVFlare's messages.

The server sends WEIGHTS. A site answers a training task with WEIGHTS or WEIGHT_DIFF (new minus old), and an
evaluation task with METRICS.
"""

from collections.abc import Iterable, Mapping

import numpy as np
from nvflare.apis.shareable import Shareable
from nvflare.app_common.abstract.fl_model import FLModel
from nvflare.app_common.utils.fl_model_utils import FLModelUtils

from ....runtime import graphs

Arrays = dict[str, np.ndarray]

# Keys of a message's meta.
EXTRAS = "broadcast"  # To sites: what the client graph takes beside the weights, such as the clip norm.
TIMEOUT = "timeout_seconds"  # To sites: how long the server waits.
UPLOADS = "uploads"  # From compiled sites: what the client graph gives beside the update.

TRAINABLE = "trainable/"
STATISTICS = f"{graphs.UPLOAD}metrics/"
ZEROED = f"{graphs.UPLOAD}zeroed_updates"
UNCLIPPED = f"{graphs.UPLOAD}quantile_estimator_state"  # An adaptive clip's count: ½ if not clipped, else -½.

_BROADCAST_WEIGHTS = graphs.BROADCAST + graphs.WEIGHTS.removeprefix(graphs.STATE)


def weights_of(state: Mapping[str, np.ndarray]) -> Arrays:
    """Under the names that sites see: trainable/0, non_trainable/0 and so on."""
    return {
        name.removeprefix(graphs.WEIGHTS): np.asarray(value)
        for name, value in state.items()
        if name.startswith(graphs.WEIGHTS)
    }


def trainable(weights: Mapping[str, np.ndarray]) -> Arrays:
    """In the model's order, whatever order they came in."""
    count = sum(name.startswith(TRAINABLE) for name in weights)
    return {f"{TRAINABLE}{index}": weights[f"{TRAINABLE}{index}"] for index in range(count)}


def update_ports(uploads: Iterable[str]) -> list[str]:
    """The uploads that are the update's flat vectors."""
    return [name for name in uploads if name.split("/")[-2] == "model_update"]


def task_message(weights: Arrays, broadcast: Arrays, index: int, rounds: int, timeout: int) -> Shareable:
    extras = {n: np.asarray(value) for n, value in broadcast.items() if not n.startswith(_BROADCAST_WEIGHTS)}
    meta = {EXTRAS: extras, TIMEOUT: timeout}
    return FLModelUtils.to_shareable(
        FLModel(params=weights, current_round=index, total_rounds=rounds, meta=meta)
    )


def broadcast_of(task: FLModel) -> Arrays:
    return {**{_BROADCAST_WEIGHTS + name: value for name, value in task.params.items()}, **task.meta[EXTRAS]}
