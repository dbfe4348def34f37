"""Converts a site's result between full weights and a difference.

NVFlare clears a task's data before its result filters run, so its own ConvertWeights finds no base weights there
and passes the result on unchanged. Here a task-data filter keeps a copy, which training in place cannot alter.
"""

from collections.abc import Mapping

import numpy as np
from nvflare.apis.dxo import DXO, DataKind, MetaKey
from nvflare.apis.dxo_filter import DXOFilter
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import Shareable
from nvflare.app_common.filters.convert_weights import ConvertWeights

from ....runtime.server.errors import JobError, shown

_BASE = "task_builder_base_weights"


class KeepBaseWeights(DXOFilter):
    """The copy lives in the task's own context, so no other task can see it."""

    def __init__(self) -> None:
        super().__init__(supported_data_kinds=[DataKind.WEIGHTS], data_kinds_to_filter=None)

    def process_dxo(self, dxo: DXO, shareable: Shareable, fl_ctx: FLContext) -> None:
        base = None if dxo.get_meta_prop(MetaKey.PROCESSED_ALGORITHM) else _copied(dxo.data)
        fl_ctx.set_prop(_BASE, base, private=True, sticky=False)


class ConvertKeptWeights(ConvertWeights):
    """A result filter. Its direction is "weights_to_diff" or "diff_to_weights"."""

    def _get_base_weights(self, fl_ctx: FLContext) -> dict[str, np.ndarray]:
        if not (base := fl_ctx.get_prop(_BASE)):
            raise JobError(
                "there are no base weights to convert the result with; "
                "put KeepBaseWeights among the task's task_data_filters, after any that decodes the weights"
            )
        return base

    def process_dxo(self, dxo: DXO, shareable: Shareable, fl_ctx: FLContext) -> DXO | None:
        wanted = DataKind.WEIGHT_DIFF if self.direction == self.WEIGHTS_TO_DIFF else DataKind.WEIGHTS
        if dxo.data_kind == wanted or dxo.get_meta_prop(MetaKey.PROCESSED_ALGORITHM):
            return None
        base = self._get_base_weights(fl_ctx)
        for name, value in dxo.data.items():
            if name not in base or np.shape(value) != base[name].shape:
                raise JobError(f"no base weight is called {shown(name)} and has shape {np.shape(value)}")
        # ConvertWeights works in place, and the arrays may be those of the site's live model.
        return super().process_dxo(DXO(dxo.data_kind, _copied(dxo.data), dxo.meta), shareable, fl_ctx)


def _copied(weights: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {name: np.array(value) for name, value in weights.items()}
