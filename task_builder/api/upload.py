"""`upload`: what may be sent, where it goes, and what is said about it."""

import dataclasses
import os
import pathlib
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from task_builder.api.spending import guarantee_on_server, objections, spent_of_total
from task_builder.bundle import layout
from task_builder.bundle.reading import Bundle, load_bundle, read_config
from task_builder.privacy.figures import at_most
from task_builder.report.statement.restating import weaknesses
from task_builder.runtime.server.population import TOTAL, Entry, Population
from task_builder.support import toolchain
from task_builder.support.diagnostics import (
    Diagnostic,
    InputError,
    Location,
    TaskBuilderError,
    error,
    printable,
    warning,
)
from task_builder.support.storage.places import parse_place
from task_builder.support.user_files import check_outside_bundles
from task_builder.targets.journal import journal_folder
from task_builder.targets.nvflare.admin.job_folder import JobFolder, choose_job
from task_builder.targets.nvflare.admin.jobs import Job
from task_builder.targets.nvflare.admin.kit import read_kit
from task_builder.targets.nvflare.admin.submission import Submission, Submitted
from task_builder.targets.odp.upload.artifacts import Artifacts, Slot, read_artifacts, slots_in_spec
from task_builder.targets.odp.upload.delivery import Delivery, check_tasks
from task_builder.targets.odp.upload.journal import (
    JournalEntry,
    Stage,
    StuckError,
    locked_journal,
    read_entry,
)
from task_builder.targets.odp.upload.population import refuse_if_begun_earlier, refuse_if_blocked
from task_builder.targets.odp.upload.task_server import TaskServer

if TYPE_CHECKING:
    from task_builder.targets.nvflare.admin.server import Server


@dataclasses.dataclass(frozen=True, kw_only=True)
class UploadOptions:
    """Each has the meaning of `build_task upload`'s flag of the same name."""

    task_management_server: str | None = None
    build_artifact_only: bool = False
    storage_path: str | os.PathLike[str] | None = None
    dry_run: bool = False
    allow_no_guarantee: bool = False
    allow_over_budget: bool = False
    allow_repeat: bool = False
    retry_create: bool = False
    nvflare: str | os.PathLike[str] | None = None
    target: str | None = None


@dataclasses.dataclass(frozen=True)
class Upload:
    """What was done or, after a dry run, what would be."""

    task_ids: Mapping[str, int]  # By "training" and "evaluation". Empty if no task was created.
    urls: tuple[str, ...]  # In the order of upload. A dry run cannot know those that a server will give.
    warnings: tuple[Diagnostic, ...]
    summary: str
    job_id: str | None = None  # On NVFlare.


def upload(
    bundle: Bundle | str | os.PathLike[str],
    options: UploadOptions,
    *,
    progress: Callable[[str], None] | None = None,
    notify: Callable[[str], None] | None = None,
) -> Upload:
    """Submits a bundle's job to NVFlare, or creates its ODP tasks and uploads their artifacts with fresh noise.

    After a failure, the same call goes on from where it stopped. `progress` is told of each step, and
    `notify` of each warning and of what the task adds to its population's ε, before anything is sent.

    Raises:
      InputError: The bundle or the options are at fault, or the upload needs an `allow_` option.
      TaskBuilderError: The server or the storage failed. It says what exists, and what to do.
    """
    if sum(map(bool, (options.nvflare, options.task_management_server, options.build_artifact_only))) != 1:
        message = "give --nvflare or, for ODP, either --task_management_server or --build_artifact_only"
        help = "the first submits a job; the second creates tasks; the third only uploads, to the spec's URLs"
        raise InputError.of(message, help)
    progress, notify = progress or (lambda stage: None), notify or (lambda caution: None)
    if options.nvflare:
        return _to_nvflare(load_bundle(bundle), options.nvflare, options, progress, notify)
    if options.target:
        raise InputError.of("--target would be ignored: it chooses a job for --nvflare", "leave it out")
    return _to_odp(bundle, options, progress, notify)


def _to_nvflare(
    bundle: Bundle,
    kit: str | os.PathLike[str],
    options: UploadOptions,
    progress: Callable[[str], None],
    notify: Callable[[str], None],
) -> Upload:
    if options.storage_path:
        raise InputError.of("--storage_path would be ignored: a job carries its files", "leave it out")
    job = choose_job(bundle, options.target)
    submission = Submission(job, read_kit(kit), options.allow_repeat, options.retry_create)
    warnings = _check_guarantee(bundle, job.target, options)
    for caution in warnings:
        notify(str(caution))
    if options.dry_run:
        return Upload({}, (), warnings, _job_intent(submission))

    from task_builder.targets.nvflare.admin.server import connect  # NVFlare is optional.

    progress(f"Connecting to {submission.kit.server}")
    late: list[Diagnostic] = []

    def check(jobs: Sequence[Job]) -> None:
        late.extend(_check_population(server, job, jobs, options, notify))
        progress("Submitting the job")

    with connect(submission.kit) as server:
        submitted = submission.submit(server, check)
    return Upload({}, (), (*warnings, *late), _job_outcome(submission, submitted), submitted.job_id)


def _check_population(
    server: "Server",
    job: JobFolder,
    jobs: Sequence[Job],
    options: UploadOptions,
    notify: Callable[[str], None],
) -> list[Diagnostic]:
    """Says what the task would add, and returns warnings. The server decides, since this is only its last word."""
    from task_builder.targets.nvflare.admin.enquiry import last_account

    # Its job keeps no account, and stops beside a ledger that does.
    if job.bundle.manifest.format_version < 3:
        return []
    population, warnings = last_account(server, jobs)
    own = next((task for task in reversed(population.tasks) if task.identity == job.rules.identity), None)
    task = Entry.of(job.rules, own)
    if reason := population.why_not(task):
        if not options.allow_over_budget:
            help = (
                "lower dp_target_epsilon, or ask the server's operator to write a higher total in "
                f"{job.rules.name}/{TOTAL} in its ledger folder. Once that is done, pass --allow_over_budget: "
                "the server checks the total itself"
            )
            raise InputError.of(reason, help, at=job.bundle.path)
        warnings.append(
            warning(reason, "the job stops at once, unless the operator has raised the total since")
        )
    elif (after := population.with_task(task)).counts(task):
        notify(
            f"note: As this server's jobs last reported it, the population {job.rules.name} has spent "
            f"ε = {at_most(population.spent())}. With this task it will have spent {spent_of_total(after)}."
            + (f" That does not cover {printable(gaps)}." if (gaps := "; ".join(after.gaps())) else "")
        )
    for caution in warnings:
        notify(str(caution))
    return warnings


def _job(submission: Submission) -> str:
    job, training = submission.job, submission.job.rules.training
    size = (
        f"{training.rounds:,} rounds, report goal {training.report_goal:,}" if training else "evaluation only"
    )
    return f"the {job.target} job to {submission.kit.server}: population {job.rules.name}, {size}"


def _job_intent(submission: Submission) -> str:
    lines, record = ["Dry run: nothing was contacted or changed."], submission.record()
    if record.unanswered:
        lines.append("Would go on with an unfinished upload, whose job may or may not exist.")
    elif record.job_id:
        lines.append(f"This bundle went there as job {record.job_id}. Would go on only if that ended early.")
    lines.append(f"Would submit {_job(submission)}.")
    if (alone := Population().with_task(Entry.of(submission.job.rules, None))).terms:
        lines.append(f"On a population with no other task, it would spend {spent_of_total(alone)}.")
    return "\n".join(map(printable, lines))


def _job_outcome(submission: Submission, submitted: Submitted) -> str:
    lines = [f"Submitted {_job(submission)}.", f"Job: {submitted.job_id}"]
    if found := submitted.found:
        lines[0] = f"An earlier attempt submitted {_job(submission)}. It {found.description}."
    if earlier := submitted.follows:
        lines.append(f"Job {earlier.id} {earlier.description}. This one goes on from the server's ledger.")
    lines.append(
        "`build_task status` shows its progress. If it ends before its last round, `watch` submits it again, "
        "as this command would: the new job goes on from the server's ledger, and repeats no round."
    )
    return "\n".join(map(printable, lines))


def _to_odp(
    bundle: Bundle | str | os.PathLike[str],
    options: UploadOptions,
    progress: Callable[[str], None],
    notify: Callable[[str], None],
) -> Upload:
    server = TaskServer(options.task_management_server) if options.task_management_server else None
    toolchain.require_supported_platform()
    artifacts = read_artifacts(load_bundle(bundle))
    warnings = (
        *_check_guarantee(artifacts.bundle, "odp", options),
        *(check_tasks(artifacts) if server else ()),
    )
    for caution in warnings:
        notify(str(caution))
    slots = []
    if not server:
        config = read_config(artifacts.bundle)
        slots = slots_in_spec(config, artifacts.tasks, options.storage_path)
    local_folders = (parse_place(os.fspath(options.storage_path)),) if options.storage_path else ()
    for place in local_folders:
        if isinstance(place, pathlib.Path):
            check_outside_bundles(place, place, "--storage_path")
    folder = journal_folder(artifacts.fingerprint, server.url if server else "\n".join(_urls(slots)))

    if options.dry_run:
        resumed = _to_resume(read_entry(folder), options)
        return Upload({}, _urls(slots), warnings, intent(artifacts, server, slots, resumed))

    with locked_journal(folder) as journal:
        if not _to_resume(journal.earlier, options):
            if server:  # While the record of an earlier upload is still there.
                existing = server.tasks_of(artifacts.population)
                refuse_if_blocked(existing, artifacts.tasks, JournalEntry())
                if not options.allow_repeat:
                    refuse_if_begun_earlier(existing, artifacts.tasks)
            journal.start_again()
        journal.note(stage=Stage.UNDER_WAY)
        delivery = Delivery(artifacts, journal, progress)
        try:
            if server:
                slots = delivery.to_server(server, local_folders, retry_create=options.retry_create)
            else:
                delivery.to_slots(slots, replace=options.allow_repeat)
        except TaskBuilderError as failure:
            if isinstance(failure, StuckError):
                journal.note(stage=Stage.STUCK)
            kind = InputError if isinstance(failure, InputError) else TaskBuilderError
            raise kind(*failure.diagnostics, _unfinished(journal.record)) from failure
    task_ids = {phase: task.task_id for phase, task in journal.record.tasks.items()}
    return Upload(task_ids, _urls(slots), warnings, outcome(artifacts, task_ids, slots))


def _urls(slots: Sequence[Slot]) -> tuple[str, ...]:
    return tuple(str(slot.place) for slot in slots)


def _check_guarantee(bundle: Bundle, target: str, options: UploadOptions) -> tuple[Diagnostic, ...]:
    """Returns the warnings. Whoever uploads may not have read the report."""
    refusals = [
        error(
            each.message,
            f"{each.help}. To upload it as it is, pass --{each.flag}",
            location=Location(str(bundle.path)),
        )
        for each in objections(bundle, target)
        if not getattr(options, each.flag)
    ]
    if refusals:
        raise InputError(*refusals)
    guarantee = guarantee_on_server(bundle, target)
    return (*weaknesses(bundle), *(guarantee.warnings() if guarantee else ()))


def _to_resume(earlier: JournalEntry | None, options: UploadOptions) -> JournalEntry | None:
    """An unfinished upload is finished first, even with allow_repeat: a command must be safe to run again."""
    if earlier is None or (earlier.stage is not Stage.UNDER_WAY and options.allow_repeat):
        return None
    if earlier.stage is Stage.COMPLETE:
        tasks = " and ".join(f"{phase} task {task.task_id}" for phase, task in earlier.tasks.items())
        raise InputError.of(
            "this bundle has already been uploaded there in full" + (f", as {tasks}" if tasks else ""),
            "--allow_repeat uploads it again with fresh noise; a second task spends the privacy budget again",
        )
    return earlier


def _unfinished(record: JournalEntry) -> Diagnostic:
    help = "run the same command again: it goes on from here, and creates no task twice"
    if record.unanswered:
        help = (
            "run the same command again to look for that task; "
            "if it is still not found, add --retry_create to ask for it once more"
        )
    if record.stage is Stage.STUCK:
        help = (
            "mend that and run again without --allow_repeat; or with it, to give these tasks up for new ones, "
            "which the server accepts only when none of these is CREATED or OPEN"
        )
    return error(f"the upload is unfinished: {record.what_exists()}", help)


def intent(
    artifacts: Artifacts, server: TaskServer | None, slots: Sequence[Slot], resumed: JournalEntry | None
) -> str:
    lines = ["Dry run: nothing was contacted or changed."]
    if resumed:
        lines.append(f"Would go on with an unfinished upload: {resumed.what_exists()}.")
    if layout.TRAINING in artifacts.tasks and not resumed:
        lines.append("Would make a checkpoint with fresh noise.")
    if server:
        for phase in artifacts.tasks:
            if not (resumed and phase in resumed.tasks):
                verb = "look for" if resumed and resumed.unanswered == phase else "create"
                lines.append(f"Would {verb} the {phase} task on {server.url}: {_task(artifacts, phase, {})}.")
        lines.append("Would fill every URL that the server gives, the server plans last.")
    lines += [f"Would upload {slot.title} to {slot.place}" for slot in slots]
    return "\n".join(map(printable, lines))


def outcome(artifacts: Artifacts, task_ids: Mapping[str, int], slots: Sequence[Slot]) -> str:
    lines = [
        f"{phase.capitalize()} task {task_id} has all its artifacts: {_task(artifacts, phase, task_ids)}."
        for phase, task_id in task_ids.items()
    ] or [f"Uploaded {slot.title} to {slot.place}" for slot in slots]
    if not task_ids and artifacts.bundle.report.privacy.HasField("epsilon"):
        lines.append(
            "The report's ε holds for one task on these files, with the rounds, sizes and policies in "
            f"odp/{layout.TRAINING}/{layout.ODP_TASK}."
        )
    return "\n".join(map(printable, lines))


def _task(artifacts: Artifacts, phase: str, task_ids: Mapping[str, int]) -> str:
    task = artifacts.tasks[phase]
    text = f"population {task.population_name}, {task.total_iteration:,} rounds"
    text += f", report goal {task.min_aggregation_size:,}"
    if phase == layout.TRAINING:
        return text
    if layout.TRAINING in artifacts.tasks:
        return f"{text}, evaluating " + (
            f"task {task_ids[layout.TRAINING]}" if task_ids else "the training task"
        )
    source = task.info.evaluation_info
    return f"{text}, evaluating task {source.training_task_id} of {source.training_population_name}"
