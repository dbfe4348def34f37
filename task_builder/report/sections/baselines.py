"""A private run beside its baselines, and what each site gains by joining."""

import dataclasses
from collections.abc import Mapping

from task_builder.report.render import charts
from task_builder.report.render.blocks import (
    Block,
    Bullets,
    Facts,
    Heading,
    Notice,
    Paragraph,
    Section,
    Table,
    counted,
)

AUC, ACCURACY, LOSS = "auc", "accuracy", "loss"
PRIVATE, NO_NOISE, POOLED, ALONE = "private", "no_noise", "pooled", "alone"
LAST_LAYER, SHIFTED = "last_layer", "shifted"
FEWEST = 5  # People, and for AUC people on each side of the outcome, for an interval.

_METRICS = {AUC: "AUC", ACCURACY: "Accuracy", LOSS: "Loss"}
# Each model's label, and what it is.
_MODELS = {
    PRIVATE: ("Private", "This run's model."),
    NO_NOISE: ("No noise", "The same rounds, with the same clip and no noise."),
    POOLED: ("Pooled", "All sites' training rows in one place, fitted with no clip, noise or class weights."),
    ALONE: ("Alone", "The same fit on one site's training rows."),
    LAST_LAYER: ("Last layer", "The private model, after a site has fitted its last layer at home."),
    SHIFTED: (
        "Shifted",
        "The private model, after a site has shifted its logit at home to match its own rate.",
    ),
}
_ALL = "All sites"


@dataclasses.dataclass(frozen=True)
class Estimate:
    value: float
    low: float | None = None  # The ends of a 95% interval. None with too few people.
    high: float | None = None


@dataclasses.dataclass(frozen=True)
class Result:
    """One model on one group. A figure that does not apply, or is not finite, is None."""

    score: Estimate | None
    minus_private: Estimate | None  # Its score less the private model's, on the same people.
    predicted_rate: Estimate | None


@dataclasses.dataclass(frozen=True)
class Group:
    """Held-out people: one site's, or everyone."""

    site: str | None
    size: int
    cases: int | None  # How many of them have the outcome in some row.
    true_rate: Estimate | None
    models: Mapping[str, Result]
    shift: float | None = None  # Of the logit, in the model SHIFTED.


@dataclasses.dataclass(frozen=True)
class Baselines:
    """Exact figures of the data, which no ε covers."""

    rounds: int
    metric: str  # What a score is: AUC, ACCURACY or LOSS.
    unit: str  # What a size counts, and the intervals resample: "people" or "records".
    overall: Group
    sites: tuple[Group, ...]
    notes: tuple[str, ...]


def section(found: Baselines) -> Section:
    groups = [found.overall, *found.sites]
    method = (
        f"In brackets are 95% intervals, from resampling the held-out {found.unit}. A difference is paired: both "
        "models are judged on each resample. The intervals leave out how another run's noise would change the "
        "model. Each fit without privacy has a ridge penalty, chosen by cross-validation on its training rows."
    )
    if found.sites:
        method += f" Under “{_ALL}”, a model that is fitted at a site judges that site's rows."
    return Section(
        "Baselines",
        [
            Paragraph(
                "These figures are exact, and no ε covers them. Share this page only as you would share the data."
            ),
            *map(Notice, found.notes),
            *_verdicts(found),
            Heading(f"{_METRICS[found.metric]} on held-out {found.unit}"),
            *_chart(found, groups),
            _table(found, groups),
            Facts([_MODELS[name] for name in found.overall.models]),
            Paragraph(method),
            *_recalibration(found),
        ],
    )


def summary(found: Baselines) -> Section:
    """For a terminal."""
    shown = [name for name in found.overall.models if name != SHIFTED]
    rows = [
        [_name(group), *(_value(_result(group, name).score) for name in shown)]
        for group in (found.overall, *found.sites)
    ]
    header = ["Site", *(_MODELS[name][0] for name in shown)]
    blocks: list[Block] = [Table(header, rows, numeric=range(1, len(header)))]
    if found.sites:
        blocks.append(Bullets([f"{group.site}: {_verdict(found, group)[1]}" for group in found.sites]))
    if found.overall.true_rate:
        blocks.append(Paragraph(_calibration(found.overall)))
    title = f"{_METRICS[found.metric]} on held-out {found.unit} (exact: not private)"
    return Section(title, [*blocks, *map(Notice, found.notes)])


def _name(group: Group) -> str:
    return _ALL if group.site is None else group.site


def _result(group: Group, model: str) -> Result:
    return group.models.get(model, Result(None, None, None))


def _value(estimate: Estimate | None, form: str = ".3f") -> str:
    return f"{estimate.value:{form}}" if estimate else "–"


def _text(estimate: Estimate | None, form: str = ".3f") -> str:
    if estimate is None or estimate.low is None:
        return _value(estimate, form)
    return f"{estimate.value:{form}} ({estimate.low:{form}} to {estimate.high:{form}})"


def _verdict(found: Baselines, group: Group) -> tuple[bool, str]:
    """Whether the site surely loses by joining, and the words."""
    gap = _result(group, ALONE).minus_private
    if not group.size:
        return False, f"It has no held-out {found.unit}."
    if found.metric == AUC and not group.cases:
        return False, "It has no held-out case, so there is no AUC."
    if gap is None:
        return False, f"There is no {_METRICS[found.metric]} to compare."
    if gap.low is None or gap.high is None:
        held = f"{group.size:,} held-out {found.unit}"
        cases = "" if group.cases is None else f"{counted(group.cases, 'case')} among "
        return False, f"Too few to tell: {cases}{held}."
    sign = -1 if found.metric == LOSS else 1
    worst, best = sorted((-sign * gap.low, -sign * gap.high))
    change = _text(Estimate(-gap.value, -gap.high, -gap.low), "+.3f")
    figures = f"{_METRICS[found.metric]} changes by {change} against training alone."
    if best < 0:
        return True, f"Loses by joining. {figures}"
    if worst > 0:
        return False, f"Gains by joining. {figures}"
    return False, f"{'May lose' if sign * gap.value > 0 else 'May gain'}, within chance. {figures}"


def _verdicts(found: Baselines) -> list[Block]:
    if not found.sites:
        return []
    rows, losers = [], []
    for group in found.sites:
        loses, words = _verdict(found, group)
        added = _result(group, LAST_LAYER).minus_private
        if added and added.low is not None:
            words += f" Fitting the last layer at home changes the private model's by {_text(added, '+.3f')}."
        rows.append((_name(group), words))
        if loses:
            losers.append(_name(group))
    alarm = [Notice(f"Better off alone than with the private model: {', '.join(losers)}.")] if losers else []
    return [Heading("What each site gains by joining"), *alarm, Facts(rows)]


def _table(found: Baselines, groups: list[Group]) -> Table:
    header = ["Site", "Model", _METRICS[found.metric], "Minus private"]
    if found.metric == AUC:
        header += ["Predicted rate", "True rate"]
    rows: list[list[str]] = []
    firsts = []
    for group in (each for each in groups if each.size):
        firsts.append(len(rows))
        cases = "" if group.cases is None else counted(group.cases, "case")
        about = iter([_name(group), f"{group.size:,} {found.unit}", cases])
        for name, result in group.models.items():
            is_same = name == PRIVATE or (name == SHIFTED and group.site is not None)
            row = [
                next(about, ""),
                _MODELS[name][0],
                _text(result.score),
                "" if is_same else _text(result.minus_private, "+.3f"),
                _text(result.predicted_rate, ".1%"),
                _text(group.true_rate, ".1%") if name == PRIVATE else "",
            ]
            rows.append(row[: len(header)])
    return Table(header, rows, numeric=range(2, len(header)), starts=firsts)


def _chart(found: Baselines, groups: list[Group]) -> list[Block]:
    drawn = {
        index: [
            (_MODELS[name][0], score.value, score.low, score.high, name == PRIVATE)
            for name, result in group.models.items()
            if (score := result.score) and name != SHIFTED
        ]
        for index, group in enumerate(groups)
    }
    named = [(_name(groups[index]), marks) for index, marks in drawn.items() if marks]
    label = f"{_METRICS[found.metric]}, with 95% intervals"
    return [charts.interval_chart(label, named)] if named else []


def _calibration(group: Group) -> str:
    predicted = _value(_result(group, PRIVATE).predicted_rate, ".1%")
    words = f"The private model predicts a rate of {predicted}, and the true one is {_text(group.true_rate, '.1%')}."
    if shifted := _result(group, SHIFTED).predicted_rate:
        words += f" With a shift fitted at each site, it predicts {_value(shifted, '.1%')}."
    return words


def _recalibration(found: Baselines) -> list[Block]:
    if not found.overall.true_rate:
        return []
    shifts = ", ".join(f"{each.site} {each.shift:+.2f}" for each in found.sites if each.shift is not None)
    advice = (
        "A site fits its own shift on the real task's model, with task_builder.Recalibration: see docs/simulate.md. "
        "A shift, like a last layer fitted at home, is outside ε and must stay at the site."
    )
    return [
        Heading("Recalibration"),
        Paragraph(
            _calibration(found.overall) + (f" The shifts of the logit are: {shifts}." if shifts else "")
        ),
        Paragraph(advice),
    ]
