"""One or two stored runs, for the terminal and as a page."""

import statistics
from collections.abc import Mapping, Sequence

from task_builder.local.runs.metric_names import CLIPPED_SHARE, EVAL, TRAIN, is_curve, is_released_curve
from task_builder.local.runs.stored_run import StoredRun
from task_builder.report.render import charts
from task_builder.report.render.blocks import (
    Block,
    Facts,
    Folded,
    Heading,
    Notice,
    Paragraph,
    Section,
    Table,
    counted,
)
from task_builder.report.render.page import PageOutput, render_plain_page
from task_builder.report.sections.simulation import EXACT, labelled
from task_builder.report.statement.verdict import Tone, Verdict
from task_builder.runtime.round.graphs import STANDARD_ERROR

_OUTLINE = "Settings and curves, from build_task inspect"
_LONGEST_NAME = 24
_BARS, _BARS_IN_A_LINE = "▁▂▃▄▅▆▇█", 16
_HASHED_WORDS = {"--data": "data", "--eval_data": "held-out data", "--seed": "seed"}


def differences(runs: Sequence[StoredRun]) -> dict[str, list[str | None]]:
    """Each setting that is not the same in all runs, with its values. None where a run lacks it."""
    return {name: values for name, values in _settings(runs).items() if len(set(values)) > 1}


def different_inputs(runs: Sequence[StoredRun]) -> list[str]:
    """Those that a run folder has only a hash of."""
    names = (name for name in runs[0].hashes if all(name in run.hashes for run in runs))
    found = (name for name in names if len({repr(run.hashes[name]) for run in runs}) > 1)
    return list(dict.fromkeys(_HASHED_WORDS.get(name, name) for name in found))


def terminal_sections(runs: Sequence[StoredRun]) -> list[Section]:
    header = ["", *(each for label in _labels(runs) for each in (label, "Last"))]
    last_round, rows = max(run.rounds for run in runs), []
    for name in _curve_names(runs):
        curves = [run.metrics.get(name, ()) for run in runs]
        cells = zip(_sparklines(curves, last_round), map(_last, curves), strict=True)
        rows.append([name, *(cell for pair in cells for cell in pair)])
    scale = Paragraph(
        f"Rounds 1 to {last_round:,}. Each row has its own scale, from its lowest bar to its highest."
    )
    table: list[Block] = (
        [scale, Table(header, rows, numeric=(2, 4))] if rows else [Paragraph("None was recorded.")]
    )
    return [_runs(runs), _settings_section(runs), Section("Curves", table), _caveats(runs)]


def write_page(runs: Sequence[StoredRun], path: str) -> None:
    plots = [_chart(runs, name) for name in _curve_names(runs) if is_released_curve(name)]
    sections = [_runs(runs), _settings_section(runs), Section("Curves", plots), _caveats(runs)]
    title = "These are local runs" if len(runs) > 1 else "This is a local run"
    notice = Verdict(Tone.CAUTION, title, "No ε is claimed for the curves on this page.")
    page = render_plain_page(" and ".join(map(_name, runs)), _OUTLINE, notice, sections)
    PageOutput.claim(path, "inspect", "--output").write(page, private=True)


def _name(run: StoredRun) -> str:
    return run.path.resolve().name


def _labels(runs: Sequence[StoredRun]) -> list[str]:
    names = [_name(run) for run in runs]
    if len(set(names)) == len(names) and all(0 < len(name) <= _LONGEST_NAME for name in names):
        return names
    return ["First", "Second"] if len(runs) > 1 else ["The run"]


def _runs(runs: Sequence[StoredRun]) -> Section:
    rows = [
        (label, f"{counted(run.rounds, 'round')} of build_task {run.command}, in {run.path}")
        for label, run in zip(_labels(runs), runs, strict=True)
    ]
    return Section("The runs" if len(runs) > 1 else "The run", [Facts(rows)])


def _settings(runs: Sequence[StoredRun]) -> dict[str, list[str | None]]:
    with_specs = all(run.spec for run in runs)
    each: list[Mapping[str, str]] = [{**run.settings, **(run.spec if with_specs else {})} for run in runs]
    return {name: [settings.get(name) for settings in each] for one in each for name in one}


def _settings_section(runs: Sequence[StoredRun]) -> Section:
    different = differences(runs)
    same = {name: str(values[0]) for name, values in _settings(runs).items() if name not in different}
    blocks: list[Block] = [
        Notice(
            f"{run.path} was written by an earlier release, which did not record the spec.",
            "run its command again, which adds the spec and keeps every round",
        )
        for run in runs
        if not run.spec and run.command != "tune"  # A search has a spec for each trial.
    ]
    if len(runs) == 1:
        return Section("Settings", [*blocks, *_grouped(same)])
    if different:
        rows = [
            [_short(name), *(value or "(none)" for value in values)] for name, values in different.items()
        ]
        blocks.append(Table(["", *_labels(runs)], rows))
    if inputs := different_inputs(runs):
        blocks.append(Paragraph(f"They {'also ' * bool(different)}differ in: {', '.join(inputs)}."))
    folded = Folded(f"The same in both: {counted(len(same), 'setting')}", _grouped(same))
    return Section("What differs", [*(blocks or [Paragraph("Nothing that was recorded.")]), folded])


def _short(name: str) -> str:
    """A spec's path, without the blocks that say nothing."""
    return (
        name.removeprefix("policies.").removeprefix("federated_learning.").removeprefix("learning_process.")
    )


def _grouped(settings: Mapping[str, str]) -> list[Block]:
    groups: dict[str, list[tuple[str, str]]] = {"": []}
    for path, value in settings.items():
        block, _, name = path.rpartition(".")
        groups.setdefault(block, []).append((f"  {name}" if block else name, value))
    return [
        each
        for block, rows in groups.items()
        for each in (*[Heading(f"{block}:")] * bool(block), Facts(rows))
    ]


def _caveats(runs: Sequence[StoredRun]) -> Section:
    labels, notices = _labels(runs), []
    for text in dict.fromkeys(text for run in runs for text in run.caveats):
        whose = [label for label, run in zip(labels, runs, strict=True) if text in run.caveats]
        notices.append(Notice(text if whose == labels else f"{whose[0]}: {text}"))
    return Section("Caveats", notices)


def _curve_names(runs: Sequence[StoredRun]) -> list[str]:
    names = dict.fromkeys(name for run in runs for name in run.metrics if is_curve(name))
    return sorted(names, key=lambda name: (not name.startswith(EVAL), not name.startswith(TRAIN)))


def _last(curve: charts.Points) -> str:
    return f"{curve[-1][1]:.4g}" if curve else "-"


def _sparklines(curves: Sequence[charts.Points], last_round: int) -> list[str]:
    """They share both axes. A bar is the mean over its rounds, or repeats the one before if it has no value."""
    width, lines = min(_BARS_IN_A_LINE, last_round), []
    for curve in curves:
        columns: dict[int, list[float]] = {}
        for number, value in curve:
            columns.setdefault((number - 1) * width // last_round, []).append(value)
        lines.append({column: statistics.mean(values) for column, values in columns.items()})
    values = [value / 2 for line in lines for value in line.values()]  # Halves cannot overflow a difference.
    low, spread = min(values), max(values) - min(values) or 1
    texts = []
    for line in lines:
        text, bar = "", " "
        for column in range(max(line, default=-1) + 1):
            if column in line:
                bar = _BARS[round((line[column] / 2 - low) / spread * (len(_BARS) - 1))]
            text += bar
        texts.append(text)
    return texts


def _chart(runs: Sequence[StoredRun], name: str) -> charts.LineChart:
    """A run has the same colour in every chart, and a dotted line for the same curve without noise."""
    curves: dict[str, charts.Points] = {}
    errors = {}
    for suffix, words in (("", ""), (EXACT, " without noise")):
        for label, run in zip(_labels(runs), runs, strict=True):
            curve = run.metrics.get(name + suffix, ())
            curves[key := labelled(label + words, curve)] = curve
            errors[key] = run.metrics.get(name + suffix + STANDARD_ERROR, ())
        if len(runs) == 1:
            curves[f"No second run{words}"] = ()
    covering = [0, 1] if name == CLIPPED_SHARE else []
    return charts.line_chart(name, "Value", curves, errors=errors, covering=covering)
