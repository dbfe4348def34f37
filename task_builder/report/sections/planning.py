"""What `build_task plan` found, laid out for the terminal and for its page."""

import dataclasses
from collections.abc import Sequence

from task_builder.privacy.figures import at_most, exactly
from task_builder.privacy.plan import PrivacyRequest, RecordSteps
from task_builder.report.render import charts
from task_builder.report.render.blocks import Bullets, Facts, Notice, Paragraph, Section, Table, counted
from task_builder.report.sections.model_noise import rounded_count
from task_builder.report.statement.verdict import Figure, Tone, Verdict
from task_builder.spec.model_noise import ModelNoise
from task_builder.spec.text.editing import Changes
from task_builder.support.diagnostics import Diagnostic

_COLUMNS = ("Mechanism", "Separation", "Noise", "Most parameters")
_SITE_COLUMNS = ("A round", "Noise multiplier", *_COLUMNS[2:])


@dataclasses.dataclass(frozen=True)
class Choice:
    changes: Changes  # That make the spec into this.
    mechanism: str
    is_sampled: bool
    separation: int
    bands: int
    noise_multiplier: float
    noise: ModelNoise
    epsilon: float
    steps: RecordSteps | None = None  # Where each site takes private steps.

    @property
    def name(self) -> str:
        if self.steps:
            return f"{counted(self.steps.steps, 'step')} with a batch size of {self.steps.batch_size:,}"
        return (
            self.mechanism
            + f", {counted(self.bands, 'band')}" * bool(self.bands)
            + ", sampled" * self.is_sampled
        )


@dataclasses.dataclass(frozen=True)
class Variation:
    label: str
    best: Choice | None
    obstacle: str = ""


@dataclasses.dataclass(frozen=True)
class Planning:
    """What `plan` found. A choice's `changes` map a field's path to its new value, or to None to remove it."""

    name: str
    targets: Sequence[str]
    request: PrivacyRequest
    available: float
    choices: Sequence[Choice]  # For the spec's own goal, rounds and ε. The best is first.
    variations: Sequence[Variation]
    notes: Sequence[str]
    warnings: Sequence[Diagnostic]  # Of the best choice's spec.
    changed: Sequence[tuple[str, str, str]] = ()  # Each field that the best choice changes, before and after.


def opening(planning: Planning) -> Verdict:
    request, best = planning.request, planning.choices[0]
    rule = "" if best.is_sampled else f", at a separation of {best.separation:,}"
    epsilon = at_most(best.epsilon) if request.noise_multiplier else exactly(request.target_epsilon)
    summary = (
        f"For {counted(request.rounds, 'round')} with a report goal of {request.report_goal:,}, at "
        f"ε = {epsilon} and δ = {at_most(request.delta)}, on {', '.join(planning.targets)}. "
    )
    filling = (
        f"Every round fills{' on average' * best.is_sampled} if {100 * planning.available:g}% of the population of "
        f"{request.population:,} is available, even if that is always the same part."
    )
    figures = (
        Figure("Noise in the model", f"{best.noise.stddev:.3g}"),
        Figure("Most parameters", rounded_count(best.noise.most_parameters)),
        Figure("Noise multiplier", f"{best.noise_multiplier:g}"),
    )
    if best.steps:
        return Verdict(Tone.PASS, f"In each round: {best.name}", summary.rstrip(), figures=figures)
    return Verdict(Tone.PASS, f"The least noise: {best.name}{rule}", summary + filling, figures=figures)


def summary(planning: Planning) -> Section:
    verdict = opening(planning)
    facts = Facts([(figure.label, figure.value) for figure in verdict.figures])
    return Section(verdict.headline, [Paragraph(verdict.summary), facts])


def sections(planning: Planning) -> list[Section]:
    best = planning.choices[0]
    columns = _SITE_COLUMNS if best.steps else _COLUMNS
    rows = [Variation("As in the spec", best), *planning.variations]
    bars = [(row.label, row.best.noise.stddev, row is rows[0]) for row in rows if row.best]
    table = Table(
        ("With", *columns),
        [(row.label, *(_cells(row.best) if row.best else ("none", "n/a", "n/a", "n/a"))) for row in rows],
        numeric=(2, 3, 4),
    )
    meaning = (
        "The noise is the standard deviation on each weight of the final model. "
        "In a model with more than the most parameters, it outweighs all that the updates can add."
    )
    if not best.steps:
        meaning = (
            f"Each row has its own best choice. {meaning} Compare rounds "
            "by that column: more rounds add noise, but also move the model further."
        )
    chart = charts.bar_chart("Noise in the model (standard deviation)", bars, lambda value: f"{value:.3g}")
    obstacles = [Notice(f"{row.label}: {row.obstacle}") for row in rows if row.obstacle]
    changes = Table(("Field", "In the spec", "In the plan"), planning.changed, code=(0, 1, 2))
    return [
        Section(
            "Changes to the spec",
            [changes if planning.changed else Paragraph("None: it has the best choice.")],
        ),
        Section("Halving and doubling", [Paragraph(meaning), chart, table, *obstacles]),
        Section(
            "Batch sizes compared" if best.steps else "Mechanisms compared",
            [Table(columns, [*map(_cells, planning.choices)], numeric=(1, 2, 3))],
        ),
        Section("Notes", [Bullets(planning.notes)] if planning.notes else []),
    ]


def _cells(choice: Choice) -> tuple[str, ...]:
    separation = "none" if choice.is_sampled and choice.separation == 1 else f"{choice.separation:,}"
    second = f"{choice.noise_multiplier:g}" if choice.steps else separation
    return choice.name, second, f"{choice.noise.stddev:.3g}", rounded_count(choice.noise.most_parameters)
