"""A simulated run on the page: what it can claim, and its curves."""

import dataclasses
from collections.abc import Mapping, Sequence

from task_builder.report.render import charts
from task_builder.report.render.blocks import Block, Facts, Notice, Paragraph, Section
from task_builder.report.statement.verdict import Tone, Verdict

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
    """

    caveats: tuple[str, ...]
    settings: Mapping[str, str]
    curves: Curves
    seeded: bool
    standard_errors: Curves = dataclasses.field(default_factory=dict)
    kind: str = "simulation"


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
        ],
    )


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
