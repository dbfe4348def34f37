"""report.html."""

import html
from collections.abc import Mapping

from task_builder.bundle.manifest import FileRecord
from task_builder.proto.report_pb2 import TaskReport
from task_builder.proto.spec_pb2 import TaskConfig
from task_builder.report.simulation_record import SimulationRecord


def render_page(
    report: TaskReport,
    config: TaskConfig,
    files: Mapping[str, FileRecord],
    simulation: SimulationRecord | None = None,
) -> str:
    return f"<!doctype html><meta charset=utf-8><p>{html.escape(report.privacy.summary)}"
