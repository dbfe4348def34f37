"""A STATISTICS task's result as a file and a page, from a server's state."""

import dataclasses
import json
from collections.abc import Mapping, Sequence

import numpy as np

from task_builder.bundle import layout
from task_builder.bundle.contents import initial_weights
from task_builder.bundle.estimates import estimate
from task_builder.bundle.reading import Bundle, read_verified
from task_builder.local.runs import run_folder
from task_builder.models.privacy_record import record_fields
from task_builder.privacy.totals import simulated
from task_builder.proto.privacy_report_pb2 import TaskRecord
from task_builder.report.render.blocks import Bullets, Section
from task_builder.report.render.page import render_plain_page
from task_builder.report.sections.statistics import column_section, overview
from task_builder.report.statement.restating import bundle_records, current_report
from task_builder.report.statement.verdict import Tone, Verdict, judge
from task_builder.runtime.files import write_private
from task_builder.runtime.round.checkpoints import decode_checkpoint
from task_builder.runtime.stored import from_plain
from task_builder.spec import statistics, tally


def file_and_page(
    bundle: Bundle, state: Mapping[str, np.ndarray], tasks: Sequence[TaskRecord], caveats: Sequence[str] = ()
) -> tuple[str, str]:
    """`tasks` are those that made the state."""
    stored = from_plain(tally.Tally, json.loads(read_verified(bundle, f"{layout.MODEL}/{tally.FILE}")))
    task = bundle.report.task
    found = estimate(
        stored, [state[name] for name in initial_weights(bundle)], task.population_name, record_fields(tasks)
    )
    verdict = judge(current_report(bundle))
    if reason := tasks[-1].no_guarantee:
        verdict = Verdict(Tone.NONE, "No guarantee covers these statistics", f"The task has none: {reason}.")
    if found.rounds < task.rounds:
        spoiled = " A round that a dishonest device has spoiled is left out." * bool(
            bundle.report.privacy.keyholder_key
        )
        caveats = (f"Only {found.rounds:,} of the {task.rounds:,} rounds are done.{spoiled}", *caveats)
    notes = Section("Notes", [Bullets(caveats)] if caveats else [])
    sections = [notes, overview(found), *map(column_section, found.columns)]
    return dataclasses.replace(found, caveats=tuple(caveats)).to_json(), render_plain_page(
        task.population_name, "Statistics", verdict, sections
    )


def with_statistics(bundle: Bundle, run: run_folder.Simulation) -> run_folder.Simulation:
    """Writes them into the folder of a simulation or a rehearsal, if the task finds any."""
    if not bundle.finds_statistics:
        return run
    *earlier, own = bundle_records(bundle)
    record = simulated(own)
    record.units.extend(own.units)  # So that a spec is told now if the real result will not fit it.
    with run_folder.writing(run.path):
        state = decode_checkpoint(run.checkpoint.read_bytes())
        texts = file_and_page(bundle, state, [*earlier, record], run.caveats)
        for name, text in zip((statistics.FILE, statistics.PAGE), texts, strict=True):
            write_private(run.path / name, text.encode())
    return dataclasses.replace(run, statistics=run.path / statistics.FILE)
