"""What a STATISTICS task found, laid out: a section for each column."""

from collections.abc import Sequence

from task_builder.report.render import charts
from task_builder.report.render.blocks import Block, Facts, Folded, Paragraph, Section, Table, counted
from task_builder.spec.statistics import ColumnStatistics, Count, Estimate, Statistics

_MOST_BARS = 25
_VOTES = (
    "Each participant has the same weight, shared among all that it holds. So these figures rank what was found, "
    "and are less than the number who hold it. What is longer than longest_word, or has a "
    "letter outside alphabet, is not found."
)


def shown(estimate: Estimate | None, *, percent: bool = False) -> str:
    if estimate is None:
        return ""
    value, error = ((100 if percent else 1) * each for each in (estimate.value, estimate.standard_error))
    unit = "%" if percent else ""
    return f"{_figure(value, 4)}{unit} ± {_figure(error, 2)}{unit}" if error else f"{_figure(value, 4)}{unit}"


def _figure(value: float, digits: int) -> str:
    return f"{value:,.0f}" if 10**digits <= abs(value) < 1e15 else f"{value:.{digits}g}"


def overview(found: Statistics) -> Section:
    most = found.max_examples_per_participant
    text = (
        "Each figure has one standard error of its noise after it. Counts are for an average round, and the noise can "
        "make one negative. A quantile is read off the histogram: that of the values lies between the two edges."
    )
    if most:
        text += f" A participant with more than {counted(most, 'row')} counts as {most:,}."
    return Section(
        "Statistics",
        [Paragraph(text), Facts.known(("Rounds", f"{found.rounds:,}"), ("Rows", shown(found.rows)))],
    )


def column_section(column: ColumnStatistics) -> Section:
    facts = Facts.known(
        ("Values", shown(column.count)),
        ("Missing", shown(column.missing_share, percent=True)),
        ("Clamped to", f"{column.min:g} to {column.max:g}" if column.histogram else ""),
        ("Mean", shown(column.mean)),
        ("Deviation", shown(column.deviation)),
        *(
            (f"{each.level:.0%} quantile", f"{shown(each)}, and between {each.min:.6g} and {each.max:.6g}")
            for each in column.quantiles or ()
        ),
    )
    blocks: list[Block] = [facts] if facts.rows else []
    if column.histogram:
        bins = [Count(b.value, b.standard_error, f"{b.min:.6g} to {b.max:.6g}") for b in column.histogram]
        blocks += _counts("Rows", "Range", bins)
    if column.categories and column.other:
        other = Count(column.other.value, column.other.standard_error, "Any other")
        blocks += _counts("Rows", "Category", [*column.categories, other])
    for noun, plural, words in (
        ("Word", "words", column.words),
        ("Category", "unlisted categories", column.unlisted_categories),
    ):
        if words:
            blocks += [
                Paragraph(f"Found: {len(words):,} {plural}. {_VOTES}"),
                *_counts("Weight", noun, words),
            ]
        elif words is not None:
            text = f"No {plural} stood out from the noise. Too few hold each, or none fits alphabet and longest_word."
            blocks.append(Paragraph(text))
    return Section(column.name, blocks)


def _counts(unit: str, noun: str, counts: Sequence[Count]) -> list[Block]:
    first = counts[:_MOST_BARS]
    bars, errors = [(each.name, each.value, False) for each in first], [each.standard_error for each in first]
    table = Table((noun, unit), [(each.name, shown(each)) for each in counts], numeric=(1,))
    chart = charts.bar_chart(unit, bars, lambda value: _figure(value, 4), errors)
    return [chart, Folded(f"All {len(counts):,}, with standard errors", [table])]
