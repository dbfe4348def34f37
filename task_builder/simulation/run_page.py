"""A run folder's report.html."""

from collections.abc import Mapping

from task_builder.bundle import layout
from task_builder.bundle.reading import Bundle
from task_builder.proto.spec_pb2 import TaskConfig
from task_builder.report.page import render_page
from task_builder.report.restating import current_report, weaknesses
from task_builder.report.simulation_section import SimulationRecord
from task_builder.runtime.files import write_private
from task_builder.runtime.graphs import STANDARD_ERROR
from task_builder.simulation import run_folder
from task_builder.simulation.metric_names import is_curve


def write_page(
    bundle: Bundle,
    config: TaskConfig,
    run: run_folder.Simulation,
    settings: Mapping[str, str],
    *,
    seeded: bool = False,
    kind: str = SimulationRecord.kind,
) -> None:
    record = SimulationRecord(
        caveats=(
            *run.caveats,
            *(f"Warning: {each.message}." for each in run.warnings if each not in weaknesses(bundle)),
        ),
        settings={"Rounds": f"{run.rounds:,} of {bundle.report.task.rounds:,}", **settings},
        curves={name: curve for name, curve in run.metrics.items() if is_curve(name)},
        seeded=seeded,
        standard_errors={
            name: errors for name in run.metrics if (errors := run.metrics.get(name + STANDARD_ERROR))
        },
        kind=kind,
    )
    page = render_page(current_report(bundle), config, bundle.manifest.files, record)
    with run_folder.writing(run.path):
        write_private(run.path / layout.REPORT_HTML, page.encode())
