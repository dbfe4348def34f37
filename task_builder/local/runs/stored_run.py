"""What a run folder says of its run, for `inspect`. Reading it needs neither the bundle nor TensorFlow."""

import csv
import dataclasses
import math
import pathlib
from collections.abc import Mapping
from typing import Any

from task_builder.local.runs import run_folder
from task_builder.privacy.figures import at_most, exactly
from task_builder.proto.report_pb2 import TaskReport
from task_builder.proto.spec_pb2 import TaskConfig
from task_builder.report.sections.differences import spec_fields
from task_builder.report.sections.simulation import Curves
from task_builder.report.statement.verdict import has_guarantee


@dataclasses.dataclass(frozen=True)
class StoredRun:
    path: pathlib.Path
    command: str  # That made it.
    caveats: tuple[str, ...]
    settings: Mapping[str, str]  # How it was run.
    spec: Mapping[str, str]  # By field path. Empty in a folder of an earlier release.
    hashes: Mapping[str, str | None]  # Of the data, the seed and so on.
    metrics: Curves  # The finite values, by the column's name in metrics.csv.

    @property
    def rounds(self) -> int:
        return max((curve[-1][0] for curve in self.metrics.values()), default=0)


def recorded(report: TaskReport, config: TaskConfig, settings: Mapping[str, str]) -> dict[str, Any]:
    """The entries of run.json that `read_run` gives back as `settings` and `spec`."""
    epsilon = at_most(report.privacy.epsilon) if has_guarantee(report) else "no guarantee"
    spec = {path: _text(value) for path, value in spec_fields(config).items()}
    return {"settings": {"The task's own ε": epsilon, **settings}, "spec": spec}


def _text(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return exactly(value) if isinstance(value, float) else str(value)


def read_run(folder: pathlib.Path) -> StoredRun:
    with run_folder.reading(folder) as fields:
        identity = dict(fields["identity"])
        command = str(identity.pop(run_folder.COMMAND, "simulate"))
        hashes = {name: identity.pop(name) for name in run_folder.HASHED if name in identity}
        flags = {name: value for name, value in identity.items() if value is not None}
        settings, spec = (
            {name: str(value) for name, value in dict(each).items()}
            for each in (fields.get("settings", flags), fields.get("spec", {}))
        )
        caveats = tuple(map(str, fields.get("caveats", ())))
    return StoredRun(
        folder, command, caveats, settings, spec, hashes, _read_metrics(folder / run_folder.METRICS)
    )


def _read_metrics(path: pathlib.Path) -> Curves:
    curves: dict[str, list[tuple[int, float]]] = {}
    try:
        # A run that is still going may have written only a part of its last line.
        header, *rows = [*csv.reader(path.read_text(encoding="utf-8").split("\n")[:-1])] or [[]]
        for number, *cells in rows:
            if not 0 < int(number) < 2**63:
                raise ValueError
            for name, cell in zip(header[1:], cells, strict=True):
                if cell and math.isfinite(value := float(cell)):
                    curves.setdefault(name, []).append((int(number), value))
    except FileNotFoundError:  # No round has ended yet.
        return {}
    except OSError as failure:
        raise run_folder.refusal(path, f"cannot read the file: {failure.strerror}", "") from None
    except (ValueError, csv.Error):
        help = "run the same command again, which writes it anew"
        raise run_folder.refusal(path, "the file is damaged", help) from None
    return {name: sorted(curve) for name, curve in curves.items()}
