"""What a canary audit found, and how the page and the terminal say it."""

import dataclasses
import pathlib
import statistics

from task_builder.privacy.figures import at_most
from task_builder.report.render import charts
from task_builder.report.render.blocks import Block, Bullets, Facts, Heading, Paragraph, Section, counted
from task_builder.report.statement.verdict import Figure, Tone, Verdict

LOWER_BOUND = "Lower bound"  # The name of the one check that chance can fail.
_OUTCOMES = {True: "Passed", False: "FAILED", None: "Inconclusive"}


@dataclasses.dataclass(frozen=True)
class AuditCheck:
    name: str
    server: str  # Whose form of the server's graph it ran, where there are two.
    passed: bool | None  # None if it could not have failed.
    detail: str

    @property
    def title(self) -> str:
        return f"{self.name} ({self.server})" if self.server else self.name


@dataclasses.dataclass(frozen=True)
class Audit:
    """What `audit` measured. Each ε is at `delta`.

    Attributes:
        claimed_epsilon: The report's.
        estimated_epsilon: The same figure, from how far the canaries stood out. It is no bound.
        standard_error: Of that estimate.
        tested_epsilon: What the report claims for the rounds that were run, without sampling.
        tested_scope: How that differs from `claimed_epsilon`, such as "without sampling". Empty if it does not.
        lower_bound: On `tested_epsilon`, with 95% confidence.
        gaussian_lower_bound: The same if the privacy curve is a Gaussian's. It decides nothing.
        claimed_mu: The most that an update may stand out in those rounds, in standard deviations of the noise.
        estimated_mu: How far the included canaries did.
        canaries: In all runs together.
        rounds: In each run. At a site, these are its steps.
        runs: Of the task from its start. A small model holds few canaries at once.
        at_a_site: Whether the canaries were records, in a site's private steps.
        too_small: Whether the model has too few parameters for a whole audit.
        checks: The audit fails if any of them does.
        limits: What was not tested, in sentences.
        detection: Percentages of the left-out canaries, and of the included, that score above a threshold.
        page: Where the report page was written.
    """

    claimed_epsilon: float
    delta: float
    estimated_epsilon: float
    standard_error: float
    tested_epsilon: float
    tested_scope: str
    lower_bound: float
    gaussian_lower_bound: float
    claimed_mu: float
    estimated_mu: float
    canaries: int
    rounds: int
    runs: int
    at_a_site: bool
    too_small: bool
    checks: tuple[AuditCheck, ...]
    limits: tuple[str, ...]
    detection: tuple[tuple[int, float], ...] = dataclasses.field(repr=False)
    page: pathlib.Path | None = None

    @property
    def failures(self) -> tuple[AuditCheck, ...]:
        return tuple(check for check in self.checks if check.passed is False)

    @property
    def passed(self) -> bool:
        return not self.failures


def verdict(audit: Audit) -> Verdict:
    figures = [
        Figure("Claimed ε", at_most(audit.claimed_epsilon)),
        Figure("Estimated ε", f"{_rough(audit.estimated_epsilon)} ± {_rough(audit.standard_error, 2)}"),
    ]
    if audit.tested_scope:
        figures.append(Figure(f"Claimed ε {audit.tested_scope}", at_most(audit.tested_epsilon)))
    label = f"95% lower bound {audit.tested_scope}".strip()
    figures.append(Figure(label, _rough(audit.lower_bound), audit.lower_bound > audit.tested_epsilon))
    if audit.failures:
        names = "; ".join(dict.fromkeys(check.name for check in audit.failures))
        summary = f"Its graphs are not the mechanism that its ε was worked out for. Failed: {names}."
        if names == LOWER_BOUND:
            summary = (
                "The 95% lower bound is above the claim, though no other test failed. Chance does that to a sound "
                "bundle at most one time in 20, so see whether a second audit agrees."
            )
        return Verdict(Tone.FAIL, "The audit failed: do not rely on this ε", summary, "", tuple(figures))
    summary = (
        "Passing proves nothing: it shows only that these attacks did no better than the report allows. "
        "Another attack, or a fault in a part that was not tested, may reveal more."
    )
    headline = "The audit found no fault"
    if audit.too_small:
        headline += ", but the model is too small to test in full"
    if unsure := dict.fromkeys(check.name for check in audit.checks if check.passed is None):
        summary += f" Inconclusive: {'; '.join(unsure)}."
    return Verdict(Tone.CAUTION, headline, summary, "", tuple(figures))


def section(audit: Audit) -> Section:
    run = (
        f"{audit.canaries:,} canaries, each included with probability ½, went through the bundle's graphs in "
        f"{counted(audit.runs, 'run')} of {counted(audit.rounds, 'step' if audit.at_a_site else 'round')}. "
        f"Each ε is at δ = {at_most(audit.delta)}. "
        f"If the privacy curve is a Gaussian's, the lower bound is {_rough(audit.gaussian_lower_bound)}."
    )
    checks = [(check.title, f"{_OUTCOMES[check.passed]}: {check.detail}.") for check in audit.checks]
    return Section(
        "Canary audit",
        [Paragraph(run), _chart(audit), Facts(checks), Heading("Limits"), Bullets(audit.limits)],
    )


def _chart(audit: Audit) -> Block:
    normal = statistics.NormalDist()
    allowed = [(at, 100 * normal.cdf(normal.inv_cdf(at / 100) + audit.claimed_mu)) for at in range(1, 100)]
    curves = {
        "Measured": audit.detection,
        "The most that the report allows": [(0, 0.0), *allowed, (100, 100.0)],
    }
    chart = charts.line_chart("How well the canaries were found", "Included and found (%)", curves)
    return dataclasses.replace(
        chart,
        x=dataclasses.replace(chart.x, label="Left out, but taken for included (%)"),
        note="Blind guessing gives the diagonal. Chance can put the measured curve a little above the other.",
    )


def _rough(epsilon: float, digits: int = 3) -> str:
    return f"{epsilon:,.0f}" if 10**digits - 0.5 <= epsilon < 1e9 else f"{epsilon:.{digits}g}"
