"""A search in words and charts, for its page and for the terminal."""

import dataclasses
import statistics
from collections.abc import Mapping

from task_builder.local.runs.metric_names import CLIPPED_SHARE
from task_builder.local.tune.results import Outcome, Trial, Tuning
from task_builder.report.render import charts
from task_builder.report.render.blocks import Facts, Notice, Paragraph, Section, Table, counted
from task_builder.report.render.page import render_plain_page
from task_builder.report.statement.verdict import Tone, Verdict

SPENDS_PRIVACY = (
    "Tuning on private data spends privacy that no ε here covers: the curves are exact, and the chosen settings "
    "depend on the data. Tune on public or stand-in data where you can."
)


def summary(tuning: Tuning) -> Section:
    outcomes = [each.outcome for each in tuning.trials]
    tally = ", ".join(f"{outcomes.count(each):,} {each}" for each in Outcome if each in outcomes)
    title = f"The best of {counted(len(outcomes), 'trial')}"
    if not (best := tuning.best):
        return Section(title, [Paragraph(f"None has reached the last round: {tally}.")])
    both = {"The spec's": tuning.start, f"Trial {best.number}": best}
    shown = {label: trial for label, trial in both.items() if trial}
    rows = [[name, *(f"{each.settings[name]:g}" for each in shown.values())] for name in best.settings]
    rows += [[_label(name), *(_last(each, name) for each in shown.values())] for name in best.curves]
    way = "highest" if tuning.goal.is_maximized else "lowest"
    text = f"It has the {way} held-out {tuning.goal.metric} after the last round. Trials: {tally}."
    return Section(title, [Paragraph(text), Table(["", *shown], rows, numeric=(1, 2))])


def render(tuning: Tuning, name: str, settings: Mapping[str, str]) -> str:
    scores = dict.fromkeys(name for each in tuning.trials for name in each.curves if name != CLIPPED_SHARE)
    notices = [*map(Notice, tuning.caveats[1:]), *(Notice(w.message, w.help) for w in tuning.warnings)]
    sections = [
        summary(tuning),
        Section("Every trial's curve", [_chart(tuning, score) for score in scores]),
        Section("How the trials ran", [*notices, Facts(list(settings.items()))]),
        Section("Every trial, with the complete ones ranked", [_table(tuning)]),
    ]
    notice = Verdict(Tone.CAUTION, "Tuning is not private", SPENDS_PRIVACY)
    return render_plain_page(name, "A search for the settings of training", notice, sections)


def _label(metric: str) -> str:
    return "Share of updates clipped" if metric == CLIPPED_SHARE else f"Held-out {metric}"


def _last(trial: Trial, metric: str) -> str:
    curve = trial.curves.get(metric)
    return f"{curve[-1][1]:.4g}" if curve and trial.outcome is not Outcome.DIVERGED else "-"


def _chart(tuning: Tuning, metric: str) -> charts.LineChart:
    curves = {each.number: each.curves[metric] for each in tuning.trials if metric in each.curves}
    # A trial that blows up would flatten all the others, so it leaves the chart at the top.
    low = min(value for curve in curves.values() for _, value in curve)
    usual = statistics.median(curve[0][1] for curve in curves.values())
    high = max(value for curve in curves.values() for _, value in curve)
    is_share = low >= 0 and high <= 1
    named = [
        (trial, label) for trial, label in ((tuning.start, "The spec's"), (tuning.best, "Best")) if trial
    ]
    if not is_share and len(curves) > 2:
        high = min(high, usual + 2 * (usual - low))
    top = charts.axis("", low, high).high
    cut = {str(number): [(at, min(value, top)) for at, value in curve] for number, curve in curves.items()}
    chart = charts.line_chart(f"Held-out {metric}", "Value", cut)
    lines = {int(line.label): line for line in chart.lines}
    drawn = [
        dataclasses.replace(line, label="" if index else "Other trials", series=0, dots=line.dots[-1:])
        for index, line in enumerate(lines.values())
    ]
    drawn += [
        dataclasses.replace(
            lines[trial.number], label=f"{label}, {_last(trial, metric)}", series=1 if label == "Best" else 2
        )
        for trial, label in named
        if trial.number in lines
    ]
    is_cut = any(value > top for curve in curves.values() for _, value in curve)
    note = f"Values above {top:g} are drawn at the top." if is_cut else ""
    return dataclasses.replace(chart, lines=tuple(drawn), note=note)


def _table(tuning: Tuning) -> Table:
    ranked, metric = tuning.goal.ranked(tuning.trials), tuning.goal.metric

    def reached(trial: Trial) -> int:
        return max((curve[-1][0] for curve in trial.curves.values()), default=0)

    others = [each for each in tuning.trials if each.outcome is not Outcome.COMPLETE]
    trials = [*ranked, *sorted(others, key=lambda each: (each.outcome is Outcome.DIVERGED, -reached(each)))]
    names = list(trials[0].settings)
    rows = [
        [
            f"Trial {each.number}" + ", the spec's" * each.is_start,
            *(f"{each.settings[name]:g}" for name in names),
            _last(each, metric),
            f"stopped at round {reached(each):,}" if each.outcome is Outcome.STOPPED else each.outcome,
        ]
        for each in trials
    ]
    flagged = [index for index, each in enumerate(trials) if each.is_start]
    return Table(
        ["Trial", *names, metric, "Outcome"], rows, numeric=range(1, len(names) + 2), flagged=flagged
    )
