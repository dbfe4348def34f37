"""A site that trains with its own code."""

import importlib.util
import pathlib
import sys
from collections.abc import Mapping
from importlib.machinery import SourceFileLoader
from typing import Any

import numpy as np
from nvflare.apis.dxo import MetaKey
from nvflare.app_common.abstract.fl_model import FLModel, ParamsType

from ....runtime.round.graphs import TRAINING
from ....runtime.server.errors import JobError, shown
from ....runtime.server.replies import Arrays, trainable
from ....runtime.server.rules import Rules
from . import decorators, settings

_MODULE = "site_script"


class ScriptSite:
    def __init__(self, script: pathlib.Path, site: str, rules: Rules) -> None:
        namespace = _load(script)
        self._train, self._evaluate = (decorators.find(namespace, role) for role in ("train", "evaluate"))
        self._site, self._rules = site, rules

    def check(self, phase: str, data: pathlib.Path | None) -> None:
        """The script alone knows what its data's path means."""
        if phase == TRAINING and self._train is None:
            raise JobError("the script has no function marked @train")
        if phase != TRAINING and self._evaluate is None and not self._rules.noised_metrics:
            raise JobError("the task has evaluation rounds, but the script has no function marked @evaluate")

    def zeros(self, phase: str, task: FLModel) -> FLModel:
        if phase != TRAINING:
            return FLModel(metrics={})
        return FLModel(
            ParamsType.DIFF, {name: np.zeros_like(w) for name, w in trainable(task.params).items()}
        )

    def train(self, task: FLModel, data: pathlib.Path | None) -> FLModel:
        assert self._train is not None
        silent = self._rules.trains_without_metrics
        metrics = self.evaluate(task, data).metrics if self._evaluate and not silent else {}
        trained = self._train(self._own_copy(task, data))
        if not isinstance(trained, FLModel):
            raise JobError(
                f"the @train function returned {_kind(trained)}; return the FLModel that it was given, "
                "or FLModel(params=new_weights)"
            )
        result = FLModel(trained.params_type, _trainable(trained.params, task.params))
        if not silent:
            result.metrics = {**_metrics(trained.metrics or {}, "train"), **metrics} or None
            if (steps := trained.meta.get(MetaKey.NUM_STEPS_CURRENT_ROUND)) is not None:
                result.meta[MetaKey.NUM_STEPS_CURRENT_ROUND] = int(steps)
        return result

    def evaluate(self, task: FLModel, data: pathlib.Path | None) -> FLModel:
        if self._rules.noised_metrics:
            return FLModel(metrics={})  # The script's own figures would be exact.
        assert self._evaluate is not None
        return FLModel(metrics=_metrics(self._evaluate(self._own_copy(task, data)), "evaluate"))

    def _own_copy(self, task: FLModel, data: pathlib.Path | None) -> FLModel:
        return FLModel(
            params={name: np.array(weight) for name, weight in task.params.items()},
            current_round=task.current_round,
            total_rounds=task.total_rounds,
            meta={MetaKey.SITE_NAME: self._site, "data": data and str(data)},
        )


def _load(script: pathlib.Path) -> dict[str, Any]:
    if not script.is_file():
        raise JobError(f"there is no script at {script}; correct {settings.SITE_SCRIPT}")
    loader = SourceFileLoader(_MODULE, str(script))
    spec = importlib.util.spec_from_loader(_MODULE, loader)
    assert spec is not None
    module = sys.modules[_MODULE] = importlib.util.module_from_spec(spec)
    if str(script.parent) not in sys.path:
        sys.path.append(str(script.parent))
    loader.exec_module(module)
    return vars(module)


def _kind(value: object) -> str:
    return "nothing" if value is None else f"a value of type {type(value).__name__}"


def _trainable(params: object, weights: Arrays) -> Arrays:
    """Non-trainable weights stay at the site: they would be statistics of its data, without noise."""
    if not isinstance(params, Mapping):
        raise JobError(f"the @train function's model has {_kind(params)} as params; give a dict of arrays")
    if unknown := [name for name in params if name not in weights]:
        raise JobError(f"the @train function returned {shown(unknown[0])}, which is not one of model.params")
    arrays = {}
    for name, weight in trainable(weights).items():
        if name not in params:
            raise JobError(f"the @train function returned no {name}; return every trainable weight")
        array = np.asarray(params[name])
        if array.shape != weight.shape or array.dtype.kind not in "fiu":
            raise JobError(
                f"the @train function returned {name} as {array.dtype} of shape {array.shape}; "
                f"it must be numbers of shape {weight.shape}"
            )
        arrays[name] = array.astype(np.float32)
    return arrays


def _metrics(returned: object, role: str) -> dict[str, float]:
    metrics = {}
    for name, value in returned.items() if isinstance(returned, Mapping) else [("metric", returned)]:
        number = np.asarray(value)
        if not isinstance(name, str) or number.shape or number.dtype.kind not in "fiu":
            raise JobError(
                f"the @{role} function gave {_kind(value)} for {shown(name)}; "
                "metrics are a float, or a dict from names to floats"
            )
        metrics[name] = float(number)
    return metrics
