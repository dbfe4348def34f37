"""Writes what the server has recorded as the files of a run folder."""

import pathlib

import numpy as np

from task_builder.bundle.contents import initial_weights
from task_builder.bundle.reading import Bundle
from task_builder.diagnostics import warning
from task_builder.report.restating import weaknesses
from task_builder.runtime.checkpoints import SIMULATION, decode_checkpoint, encode_checkpoint
from task_builder.runtime.files import write_private
from task_builder.runtime.participation import Attendance
from task_builder.simulation import caveats
from task_builder.simulation.metric_files import MetricFiles
from task_builder.simulation.rehearsal.records import LedgerFolder
from task_builder.simulation.run_folder import Simulation
from task_builder.simulation.snapshots import Snapshot, blank_table, checkpoint_path, origin_of


def write_results(folder: pathlib.Path, ledger: LedgerFolder, rounds: int, bundle: Bundle) -> Simulation:
    """The metrics of the first `rounds` rounds, and the checkpoint of the last of them."""
    records = [record for record in ledger.records() if record.round <= rounds]
    names = list(dict.fromkeys(name for record in records for name in record.metrics))
    table = blank_table(rounds, names)
    for record in records:
        table[record.round - 1, [names.index(name) for name in record.metrics]] = list(
            record.metrics.values()
        )
    snapshot = Snapshot(rounds, {}, Attendance.empty(0), table, names)
    MetricFiles(folder, snapshot).close()

    checkpoint = checkpoint_path(folder, rounds)
    checkpoint.parent.mkdir(exist_ok=True)
    state = (
        decode_checkpoint(ledger.checkpoint(rounds).read_bytes())
        if ledger.rules.training
        else initial_weights(bundle)
    )
    marks = {f"{SIMULATION}rehearsed": np.array(True), **origin_of(bundle).tensors()}
    write_private(checkpoint, encode_checkpoint(state | marks))

    left_out = (
        warning(f"the evaluation after round {record.round:,} was left out: {record.error}")
        for record in records
        if record.error
    )
    warnings = (*weaknesses(bundle), *caveats.troubles(snapshot.metrics), *left_out)
    return Simulation(folder, checkpoint, rounds, snapshot.curves, (), warnings)
