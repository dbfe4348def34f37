"""A simulated run on the page: what it can claim, and its curves."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

from task_builder.report.render import charts
from task_builder.report.render.blocks import Block, Facts, Heading, Notice, Paragraph, Section, Table
from task_builder.report.sections.baselines import Baselines
from task_builder.report.statement.verdict import Tone, Verdict
from task_builder.runtime.round.graphs import BY_SITE, STANDARD_ERROR

Curves = Mapping[str, Sequence[tuple[int, float]]]


@dataclasses.dataclass(frozen=True)
class SimulationRecord:
    """One simulated run.

    Attributes:
        caveats: How the run differs from the real task, in sentences.
        settings: What was run, as label and value, in the order to show.
        curves: (round, value) pairs under "train/<metric>", "eval/<metric>" or "clipped_share".
            A curve may be empty, and a value that is not finite leaves a gap. A name with EXACT after it
            is a noised metric without its noise.
        seeded: Whether the noise came from a chosen seed. Such a run is not private.
        standard_errors: (round, value) pairs under the name of each noised curve.
        kind: What the page calls the run.
        by_site: The listed sites' own curves and standard errors, under their names in metrics.csv.
        baselines: What the run was compared with.
    """

    caveats: tuple[str, ...]
    settings: Mapping[str, str]
    curves: Curves
    seeded: bool
    standard_errors: Curves = dataclasses.field(default_factory=dict)
    kind: str = "simulation"
    by_site: Curves = dataclasses.field(default_factory=dict)
    baselines: Baselines | None = None


EXACT = "_exact"
_PHASES = {"train": "Training", "eval": "Evaluation"}
_LONGEST_LABEL = 28  # What fits beside a plot.


def verdict(record: SimulationRecord) -> Verdict:
    if record.seeded:
        return Verdict(
            Tone.NONE,
            "This simulation is not private",
            "It ran with a chosen seed, so any noise in it can be drawn again and removed. "
            "What follows about privacy describes the built task, never this run or its weights.",
        )
    return Verdict(
        Tone.CAUTION,
        f"This is a {record.kind}",
        "What follows about privacy describes the built task, not this run, its curves or its weights.",
    )


def simulation(record: SimulationRecord) -> Section:
    plots: list[Block] = [*metric_charts(record.curves, record.standard_errors)]
    if len(clipped := record.curves.get("clipped_share", ())):
        curves = {labelled("Clipped", clipped): clipped}
        plots.append(charts.line_chart("Updates clipped", "Share of updates", curves, covering=[0, 1]))
    return Section(
        record.kind.capitalize(),
        [
            *map(Notice, record.caveats),
            *(plots or [Paragraph("The run recorded no curves.")]),
            Facts(list(record.settings.items())),
            *site_metrics(record.by_site),
        ],
    )


def site_metrics(curves: Curves) -> list[Block]:
    """Each listed site's latest. Curves that are no site's are passed over."""
    cells: dict[tuple[str, str], dict[str, str]] = {}
    rounds: dict[tuple[str, str], int] = {}
    for name, curve in curves.items():
        parts = name.split("/", 3)
        if len(parts) == 4 and name.startswith(BY_SITE) and curve and not name.endswith(STANDARD_ERROR):
            _, site, phase, metric = parts
            cells.setdefault((site, phase), {})[metric] = latest(curves, name)
            rounds[site, phase] = max(rounds.get((site, phase), 0), curve[-1][0])
    if not cells:
        return []
    metrics = list(dict.fromkeys(metric for row in cells.values() for metric in row))
    rows = [
        [site, _PHASES.get(phase, phase), f"{rounds[site, phase]:,}", *(row.get(m, "–") for m in metrics)]
        for (site, phase), row in sorted(cells.items())
    ]
    firsts = [index for index, row in enumerate(rows) if not index or row[0] != rows[index - 1][0]]
    header = ["Site", "Phase", "Round", *metrics]
    return [
        Heading("Noised metrics by site"),
        Paragraph(
            "Each site noises its own, so they cost no more privacy. After ± is one standard error of that noise, "
            "which is largest at the smallest site."
        ),
        Table(header, rows, numeric=range(2, len(header)), starts=firsts),
    ]


def latest(curves: Curves, name: str) -> str:
    """A curve's last value, with any standard error."""
    number, value = curves[name][-1]
    spread = dict(curves.get(name + STANDARD_ERROR, ())).get(number, math.nan)
    return f"{value:.4g}" + (f" ± {spread:.2g}" if spread >= 0 else "")


def metric_charts(curves: Curves, standard_errors: Curves) -> list[charts.LineChart]:
    """One for each metric, with training and evaluation together."""
    metrics = dict.fromkeys(name.partition("/")[2].removesuffix(EXACT) for name in curves if "/" in name)
    plots = []
    for metric in metrics:
        names = {label: f"{prefix}/{metric}" for prefix, label in _PHASES.items()}
        names |= {f"{label} without noise": name + EXACT for label, name in names.items()}
        phases = {label: curves.get(name, ()) for label, name in names.items()}
        if any(map(len, phases.values())):
            lines = {labelled(label, points): points for label, points in phases.items()}
            errors = {
                key: standard_errors.get(name, ()) for key, name in zip(lines, names.values(), strict=True)
            }
            y_label = metric if len(metric) <= _LONGEST_LABEL else "Value"
            plots.append(charts.line_chart(metric, y_label, lines, errors=errors))
    return plots


def labelled(label: str, points: charts.Points) -> str:
    if not len(points):
        return label
    last = points[-1][1]
    return f"{label}, last {last:{',.0f' if 1000 <= abs(last) < 1e9 else '.4g'}}"
