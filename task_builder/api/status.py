"""`status`: how far a bundle's task has got on an NVFlare server, or all of that server's tasks."""

import dataclasses
import datetime
import math
import pathlib
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from task_builder.api.export import claim_model, export_weights
from task_builder.api.spending import Spent, spent_after, spent_of_total
from task_builder.bundle.reading import Bundle, load_bundle, read_config
from task_builder.local.runs.metric_names import EVAL, TRAIN, is_score, short_name
from task_builder.privacy.figures import at_most, exactly
from task_builder.report.render.blocks import Block, Facts, Notice, Section, Table, counted
from task_builder.report.render.page import PageOutput, render_page
from task_builder.report.render.terminal import render_sections
from task_builder.report.sections.simulation import Curves, latest, metric_charts, site_metrics
from task_builder.report.statement.restating import current_report, weaknesses
from task_builder.runtime.round.graphs import EVALUATION, STANDARD_ERROR, TRAINING
from task_builder.runtime.server.population import Population
from task_builder.support import toolchain
from task_builder.support.diagnostics import (
    Diagnostic,
    InputError,
    TaskBuilderError,
    error,
    printable,
    warning,
)
from task_builder.support.disk import explaining_full_disk
from task_builder.support.user_files import PathLike, user_path
from task_builder.targets.nvflare.admin.job_folder import JobFolder, choose_job
from task_builder.targets.nvflare.admin.jobs import State
from task_builder.targets.nvflare.admin.kit import AdminKit, read_kit
from task_builder.targets.nvflare.job.progress import Progress

if TYPE_CHECKING:
    from task_builder.targets.nvflare.admin.enquiry import Found

_DAY = 86400
_EXPIRY_WARNING_DAYS = 30


@dataclasses.dataclass(frozen=True)
class Status:
    """A figure that is not known, or does not apply, is None."""

    job_id: str
    state: str  # "waiting", "running", "stalled", "completed", "stopped" or "lost".
    rounds_done: int | None
    rounds: int
    epsilon: float | None  # Spent by the rounds done. It holds on this server, with no condition.
    delta: float | None
    conditional_epsilon: float | None  # The same, counting on conditions that this server does not meet.
    # (round, value) pairs, under the names of a simulation's metrics.
    metrics: Curves = dataclasses.field(repr=False)
    report: pathlib.Path
    warnings: tuple[Diagnostic, ...]
    summary: str
    # Of all the population's tasks on this server that have a guarantee, and the most that they may spend.
    total_epsilon: float | None = None
    total_delta: float | None = None
    total_budget: float | None = None
    leaves: tuple[str, ...] | None = None  # Those that serve the task now.
    last_round_at: str | None = None  # In ISO 8601.
    waits_for: str | None = None


@dataclasses.dataclass(frozen=True)
class TaskStatus:
    """The fields are those of `Status`."""

    population_name: str
    identity: str
    job_id: str
    state: str
    rounds_done: int | None
    rounds: int | None
    leaves: tuple[str, ...] | None
    last_round_at: str | None
    waits_for: str | None
    total_epsilon: float | None
    total_delta: float | None
    total_budget: float | None


@dataclasses.dataclass(frozen=True)
class ServerStatus:
    tasks: tuple[TaskStatus, ...]
    warnings: tuple[Diagnostic, ...]
    summary: str


def server_status(nvflare: PathLike) -> ServerStatus:
    """Lists the tasks that were uploaded to a server, and what each population has spent.

    Raises:
      InputError: The kit is at fault.
      TaskBuilderError: The server failed.
    """
    kit = read_kit(nvflare)
    from task_builder.targets.nvflare.admin.enquiry import enquire_all  # NVFlare is optional.

    found = enquire_all(kit)
    sections = [
        Section(
            f"{printable(each.job.name)}, task {printable(each.job.identity)}",
            [Facts.known(*_course(each, kit, _task_status(each).rounds), *_population(each.population))],
        )
        for each in found
    ]
    summary = render_sections(sections) if found else f"No task has been uploaded to {kit.server}."
    notes = [*(note for each in found for note in each.notes), *_expiries(kit, found)]
    return ServerStatus(tuple(map(_task_status, found)), tuple(dict.fromkeys(notes)), summary)


def status(
    bundle: Bundle | PathLike,
    nvflare: PathLike,
    *,
    target: str | None = None,
    output: PathLike | None = None,
    report: PathLike | None = None,
) -> Status:
    """Asks a server how far the bundle's task has got, and writes the report page with its curves.

    Each argument has the meaning of `build_task status`'s flag of the same name.

    Raises:
      InputError: The bundle, the kit or a path is at fault, or the server has no job of this task.
      TaskBuilderError: The server failed, or has no model to give for `output`.
    """
    toolchain.require_supported_platform()
    job = choose_job(load_bundle(bundle), target)
    opened, kit = job.bundle, read_kit(nvflare)
    report = report or f"runs/{job.rules.name}-status.html"
    if output and user_path(report).resolve() == user_path(output).resolve():
        raise InputError.of("--report and --output name the same file", "choose another for one of them")
    page = PageOutput.claim(report, "status", "--report")
    model = claim_model(opened, output) if output else None

    from task_builder.targets.nvflare.admin.enquiry import enquire  # NVFlare is optional.

    found = enquire(kit, job, with_weights=bool(output))
    progress = found.progress
    spent = spent_after(opened, job.target, progress.rounds_done) if progress else None
    curves = _curves(progress) if progress else {}
    rounds = job.rules.training.rounds if job.rules.training else 0
    notes = [*found.notes, *_expiries(kit, [found])]
    is_finished = progress and (progress.rounds_done >= rounds if rounds else progress.records)
    if progress and job.rules.evaluates_after(rounds):
        is_finished = any((each["round"], each["phase"]) == (rounds, EVALUATION) for each in progress.records)
    if found.job.state in (State.STOPPED, State.LOST) and not (is_finished or found.is_stopped):
        help = (
            "unless `watch` runs, run `build_task upload` again: the new job goes on from the server's ledger"
        )
        notes.append(warning("the job ended before it had finished", help))

    facts = Facts.known(
        *_course(found, kit, rounds),
        *(_spending(job, spent) if progress else [("ε spent", "Not known")]),
        *_population(found.population),
    )
    blocks = [facts, *_latest(curves), *site_metrics(curves)]
    _write_page(page, opened, [*(Notice(each.message, each.help) for each in notes), *blocks], curves)
    if model:
        if not progress:
            raise TaskBuilderError(*notes, error("the server has no model to give"))
        with explaining_full_disk(model.path):
            notes += export_weights(opened, progress.arrays() if progress.rounds_done else None, model)
    shared = vars(dataclasses.replace(_task_status(found), rounds=rounds))
    return Status(
        **{name: value for name, value in shared.items() if name in Status.__dataclass_fields__},
        epsilon=spent.epsilon if spent else None,
        delta=spent.delta if spent else None,
        conditional_epsilon=spent.conditional_epsilon if spent else None,
        metrics=curves,
        report=page.path,
        warnings=(*weaknesses(opened), *notes),
        summary=render_sections([Section(job.rules.name, blocks)]),
    )


def _task_status(found: "Found") -> TaskStatus:
    progress, activity = found.progress, found.activity
    population = found.population if found.population and found.population.terms else None
    return TaskStatus(
        population_name=found.job.name,
        identity=found.job.identity,
        job_id=found.job.id,
        state=found.state,
        rounds_done=progress.rounds_done if progress else None,
        rounds=progress.rounds if progress else None,
        leaves=tuple(activity.serving) if activity and activity.serving is not None else None,
        last_round_at=_moment(progress.last_round_at) if progress and progress.last_round_at else None,
        waits_for=(activity.waits_for or None) if activity else None,
        total_epsilon=population.spent() if population else None,
        total_delta=population.terms.delta if population and population.terms else None,
        total_budget=population.total if population and population.total < math.inf else None,
    )


def _moment(seconds: float) -> str:
    return datetime.datetime.fromtimestamp(seconds, datetime.UTC).isoformat(timespec="seconds")


def _course(found: "Found", kit: AdminKit, rounds: int | None) -> Iterator[tuple[str, str]]:
    progress, activity = found.progress, found.activity
    yield "Job", f"{found.job.id} on {kit.server}"
    yield "State", f"It {found.description}"
    of_all = "" if rounds is None else f" of {rounds:,}"
    yield "Rounds done", f"{progress.rounds_done:,}{of_all}" if progress else "Not known"
    if progress and progress.last_round_at:
        ago = datetime.timedelta(seconds=max(round(time.time() - progress.last_round_at), 0))
        yield "Last round", f"{_moment(progress.last_round_at)}, {ago} ago"
    if activity and activity.waits_for:
        yield "Waiting for", printable(activity.waits_for)
    if activity and activity.serving is not None:
        yield "Leaves that serve", printable(", ".join(activity.serving)) or "None"
    if activity and activity.silent:
        yield "Leaves that do not", printable(", ".join(activity.silent))


def _expiries(kit: AdminKit, found: Sequence["Found"]) -> Iterator[Diagnostic]:
    from task_builder.targets.nvflare.job.workspace import certificate_ends

    ends = {"this kit or the load balancer": certificate_ends(kit.folder)}
    for each in found:
        ends |= each.activity.certificates if each.activity else {}
    for name, end in ends.items():
        if end and end < time.time() + _EXPIRY_WARNING_DAYS * _DAY:
            help = "run `build_task deploy` again, copy the folders that it names, and restart their services"
            yield warning(f"a certificate of {printable(name)} is valid only until {_moment(end)}", help)


def _curves(progress: Progress) -> Curves:
    curves: dict[str, list[tuple[int, float]]] = {}
    for record in progress.records:
        phase = TRAIN if record["phase"] == TRAINING else EVAL
        for released, value in record["metrics"].items():
            # A site's own script names its metrics alike in both phases.
            name = phase + released if released.startswith("sites/") else short_name(released)
            curves.setdefault(name, []).append((record["round"], value))
    return curves


def _spending(job: JobFolder, spent: Spent | None) -> list[tuple[str, str]]:
    if not spent:
        return [("ε spent", "This task has no privacy guarantee")]
    budget = exactly(job.bundle.report.privacy.target_epsilon)
    rows = [("ε spent", f"{at_most(spent.epsilon)} at δ = {at_most(spent.delta)}, of a budget of {budget}")]
    if spent.conditional_epsilon is not None:
        text = f"The report's accounting gives ε = {at_most(spent.conditional_epsilon)} so far."
        rows.append(("CONDITIONAL", " ".join([text, *spent.conditions])))
    return rows


def _population(population: Population | None) -> list[tuple[str, str]]:
    if not (population and population.terms):
        return []
    tasks = sum(map(population.counts, population.tasks))
    text = f"With {counted(tasks, 'task')} on this server, it has spent {spent_of_total(population)}"
    rows = [("The population", text)]
    if gaps := "; ".join(population.gaps()):
        rows.append(("That does not cover", printable(gaps)))
    if population.totals:
        changes = (f"{exactly(total)} from {printable(seen)}" for seen, total in population.totals)
        rows.append(("The operator's totals", ", ".join(changes)))
    return rows


def _latest(curves: Curves) -> list[Block]:
    rows = [[name, f"{curves[name][-1][0]:,}", latest(curves, name)] for name in filter(is_score, curves)]
    return [Table(["Metric", "Round", "Latest"], rows, numeric=(1, 2), code=(0,))] if rows else []


def _write_page(file: PageOutput, bundle: Bundle, blocks: Sequence[Block], curves: Curves) -> None:
    scores = {name: curve for name, curve in curves.items() if is_score(name)}
    charts = metric_charts(scores, {name: curves.get(name + STANDARD_ERROR, ()) for name in scores})
    config = read_config(bundle)
    section = Section("Progress on the server", [*blocks, *charts])
    page = render_page(current_report(bundle), config, bundle.manifest.files, progress=section)
    file.write(page, private=True)  # No ε covers exact metrics.
