"""report.html: one file that loads nothing and runs nothing."""

import base64
import functools
import hashlib
import importlib.resources
from collections.abc import Iterable, Mapping

import jinja2
import markupsafe

from task_builder.bundle.manifest import FileRecord
from task_builder.diagnostics.wording import printable
from task_builder.privacy.figures import at_most, exactly
from task_builder.proto.report_pb2 import TaskReport
from task_builder.proto.spec_pb2 import TaskConfig
from task_builder.report import (
    canary_findings,
    charts,
    simulation_section,
    statement_sections,
    task_sections,
    traffic_section,
)
from task_builder.report.blocks import Section
from task_builder.report.model_noise import swamping
from task_builder.report.simulation_section import SimulationRecord
from task_builder.report.verdict import Verdict, is_sampled, judge


def render_page(
    report: TaskReport,
    config: TaskConfig,
    files: Mapping[str, FileRecord],
    simulation: SimulationRecord | None = None,
    progress: Section | None = None,
    audit: canary_findings.Audit | None = None,
) -> str:
    sections = [
        *([canary_findings.section(audit)] if audit else []),
        statement_sections.warnings(report),
        swamping(report),
        *([simulation_section.simulation(simulation)] if simulation else []),
        *([progress] if progress else []),
        task_sections.task(report, config),
        statement_sections.all_tasks(report),
        statement_sections.noised_metrics(report),
        statement_sections.spending(report, _spending_chart(report)),
        statement_sections.comparison(report, _comparison_chart(report)),
        statement_sections.statement(report),
        traffic_section.traffic(report),
        task_sections.example_schema(report),
        task_sections.android(report),
        task_sections.artifacts(files),
    ]
    return _render(
        sections,
        name=report.task.population_name,
        outline=f"Task report: {task_sections.outline(report)}",
        verdict=judge(report),
        run=simulation_section.verdict(simulation) if simulation else None,
        audit=canary_findings.verdict(audit) if audit else None,
        seeded=bool(simulation and simulation.seeded),
        conditions=statement_sections.conditions(report),
    )


def render_plain_page(name: str, outline: str, opening: Verdict, sections: Iterable[Section]) -> str:
    """A page in the report's style that is not a task's report."""
    return _render(
        sections,
        name=name,
        outline=outline,
        verdict=opening,
        run=None,
        audit=None,
        seeded=False,
        conditions=(),
    )


def _render(sections: Iterable[Section], **parts: object) -> str:
    style = _resource("page.css")
    return _template().render(
        **parts,
        sections=[section for section in sections if section.blocks],
        style=markupsafe.Markup(style),
        style_hash=base64.b64encode(hashlib.sha256(style.encode()).digest()).decode(),
    )


def _spending_chart(report: TaskReport) -> charts.LineChart:
    privacy = report.privacy
    points = [(spend.rounds, spend.epsilon) for spend in privacy.epsilon_by_round]
    by_server = is_sampled(report) and not privacy.HasField("records")
    label = "ε, only if rounds are sampled" if by_server else "ε"
    budget = (privacy.target_epsilon, f"Budget of {exactly(privacy.target_epsilon)}")
    return charts.line_chart("Privacy spent", "Epsilon (ε)", {label: points}, covering=[0], limit=budget)


def _comparison_chart(report: TaskReport) -> charts.BarChart:
    bars = [
        (statement_sections.candidate_name(each), statement_sections.compared_noise(each), each.chosen)
        for each in report.privacy.comparison
    ]
    return charts.bar_chart(
        f"Noise in the {statement_sections.compared_in(report)} (standard deviation)", bars, at_most
    )


def _resource(name: str) -> str:
    return importlib.resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True,
        finalize=_legible,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        optimized=False,  # It is rendered once, so folding constants would cost more than it saves.
    )
    return environment.from_string(_resource("page.html"))


def _legible(value: object) -> object:
    """Escaping leaves characters that hide or reorder text, so they are spelt out first."""
    if not isinstance(value, str) or isinstance(value, markupsafe.Markup):
        return value
    return printable(value).replace(" = ", "\N{NO-BREAK SPACE}=\N{NO-BREAK SPACE}")
