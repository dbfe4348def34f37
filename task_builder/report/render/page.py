"""report.html: one file that loads nothing and runs nothing."""

import base64
import dataclasses
import functools
import hashlib
import importlib.resources
import pathlib
from collections.abc import Iterable, Mapping

import jinja2
import markupsafe

from task_builder.bundle.manifest import FileHash, bundle_hash
from task_builder.privacy.figures import at_most, exactly
from task_builder.proto.report_pb2 import TaskReport
from task_builder.proto.spec_pb2 import TaskConfig
from task_builder.report.render import charts
from task_builder.report.render.blocks import Section
from task_builder.report.sections import baselines, canaries, guarantee, task_facts, traffic
from task_builder.report.sections import simulation as run_section
from task_builder.report.sections.answers import answers
from task_builder.report.sections.model_noise import too_much_noise
from task_builder.report.sections.simulation import SimulationRecord
from task_builder.report.statement.verdict import Verdict, is_sampled, judge, unit_of
from task_builder.support.diagnostics import InputError, printable
from task_builder.support.user_files import Destination, PathLike, ends_with, file_path


def render_page(
    report: TaskReport,
    config: TaskConfig,
    files: Mapping[str, FileHash],
    simulation: SimulationRecord | None = None,
    progress: Section | None = None,
    audit: canaries.Audit | None = None,
) -> str:
    sections = [
        *([canaries.section(audit)] if audit else []),
        guarantee.warnings(report),
        too_much_noise(report),
        *([baselines.section(simulation.baselines)] if simulation and simulation.baselines else []),
        *([run_section.simulation(simulation)] if simulation else []),
        *([progress] if progress else []),
        task_facts.task(report, config),
        task_facts.columns(report),
        guarantee.all_tasks(report),
        guarantee.noised_metrics(report),
        guarantee.spending(report, _spending_chart(report)),
        guarantee.comparison(report, _comparison_chart(report)),
        guarantee.statement(report),
        traffic.traffic(report),
        task_facts.example_schema(report),
        task_facts.android(report),
        task_facts.artifacts(files),
    ]
    return _render(
        sections,
        name=report.task.population_name,
        outline=f"Task report: {task_facts.outline(report)}",
        verdict=judge(report),
        run=run_section.verdict(simulation) if simulation else None,
        audit=canaries.verdict(audit) if audit else None,
        seeded=bool(simulation and simulation.seeded),
        conditions=guarantee.conditions(report),
        answers=answers(report),
        warnings=len(report.diagnostics),
        signed_for=bundle_hash(files) if files and not (simulation or progress or audit) else "",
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
        answers=(),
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
    by_server = is_sampled(report) and not unit_of(report).within_a_site
    label = "ε, only if rounds are sampled" if by_server else "ε"
    budget = (privacy.target_epsilon, f"Budget of {exactly(privacy.target_epsilon)}")
    return charts.line_chart("Privacy spent", "Epsilon (ε)", {label: points}, covering=[0], limit=budget)


def _comparison_chart(report: TaskReport) -> charts.BarChart:
    bars = [
        (guarantee.candidate_name(each), guarantee.compared_noise(each), each.chosen)
        for each in report.privacy.comparison
    ]
    return charts.bar_chart(
        f"Noise in the {guarantee.compared_in(report)} (standard deviation)", bars, at_most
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


@dataclasses.dataclass(frozen=True)
class PageOutput:
    """It replaces nothing but an earlier page of the same command, which it knows by the page's last line."""

    destination: Destination
    mark: bytes

    @classmethod
    def claim(cls, path: PathLike, command: str, flag: str) -> "PageOutput":
        mark = f"\n<!-- build_task {command} -->\n".encode()

        def objection(found: pathlib.Path) -> str:
            return "" if ends_with(found, mark) else f"it is not a page that {command} wrote"

        if file_path(path, flag).suffix.lower() not in (".html", ".htm"):
            raise InputError.of("the page's name must end in .html", f"choose another {flag}", at=path)
        return cls(Destination.claim(path, flag, "page", objection), mark)

    @property
    def path(self) -> pathlib.Path:
        return self.destination.path

    def write(self, page: str, *, private: bool = False) -> None:
        self.destination.write(page.encode() + self.mark, private=private)
