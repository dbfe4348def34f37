"""The sites of an `nvflare` job, each with its examples in files of its own."""

import pathlib
from collections.abc import Sequence

from task_builder.runtime.data import write_records
from task_builder.runtime.server.rules import Rules
from task_builder.simulation.rehearsal.cast import Site
from task_builder.simulation.rehearsal.participants import Participants
from task_builder.targets.nvflare.job import settings


def as_sites(sites: Sequence[Site], rules: Rules, folder: pathlib.Path) -> Participants:
    for site in sites:
        for phase, examples in site.examples.items():
            write_records(folder / site.name / f"{phase}.tfrecord", examples)
    records = rules.records
    environment = {
        settings.SITE_DATA: str(folder / "{site}" / "{phase}.tfrecord"),
        settings.SITE_SCRIPT: "",  # A script of the user's would expect the user's own files.
        # A rehearsal must not spend, or be stopped by, a real site's budget.
        settings.SITE_DIR: str(folder / "{site}" / "ledger"),
        settings.SITE_BUDGET: f"{records.epsilon!r} {records.delta!r}" if records else "",
        settings.SITE_TRUSTS_SERVER: "false" if records else "true",
    }
    return Participants({}, {site.name: environment for site in sites})
