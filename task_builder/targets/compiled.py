"""What a back end is given, and what it gives back."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from task_builder.audit.traffic import Traffic
from task_builder.diagnostics import Diagnostic
from task_builder.models.model import Model
from task_builder.proto.report_pb2 import TaskReport
from task_builder.runtime import graphs
from task_builder.task import Task


@dataclasses.dataclass(frozen=True)
class Phase:
    """Training or evaluation."""

    computations: Mapping[str, Any]  # TFF's protos by name: initialize, next, and perhaps get_model_weights.
    round: graphs.Round
    traffic: Traffic


@dataclasses.dataclass(frozen=True)
class Compiled:
    task: Task
    model: Model
    phases: Mapping[
        str, Phase
    ]  # By bundle.layout.TRAINING and EVALUATION; only those that the mode asks for.
    skip_flex_ops_check: bool = False

    @property
    def weights(self) -> dict[str, np.ndarray]:
        return graphs.named_weights(self.model.trainable, self.model.non_trainable)


@dataclasses.dataclass(frozen=True)
class Emitted:
    warnings: tuple[Diagnostic, ...] = ()
    report: TaskReport = dataclasses.field(default_factory=TaskReport)  # Merged into the bundle's report.
