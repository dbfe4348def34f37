"""At a site: shows its steward what a job will do there, and allows exactly that job."""

import dataclasses
import datetime
import importlib.util
import os
import pathlib
import tempfile
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from task_builder.bundle.reading import Bundle, load_bundle
from task_builder.runtime.files import write_private
from task_builder.runtime.server.errors import JobError
from task_builder.runtime.site.ledger import Spending
from task_builder.support import toolchain
from task_builder.support.diagnostics import InputError, TaskBuilderError, first_few, printable
from task_builder.support.user_files import PathLike, check_outside_bundles, file_path, user_path
from task_builder.targets.nvflare.job import settings

if TYPE_CHECKING:  # They import NVFlare, which is optional.
    from task_builder.targets.nvflare.approval.site_data import DataReview
    from task_builder.targets.nvflare.approval.site_job import SiteJob, Upload
    from task_builder.targets.nvflare.approval.site_kit import ApprovedJob, SiteKit

_CELLS_HEADING = b"# The cells that build_task approve found. This file quotes the site's data.\n"
_CELLS_SHOWN = 20


@dataclasses.dataclass(frozen=True, kw_only=True)
class ApproveOptions:
    nvflare: PathLike = "."  # The site's kit.
    cells: PathLike | None = None  # A file for the whole list of cells.
    allow_other_code: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class Approval:
    """It quotes the site's data."""

    site: str
    name: str
    job_hash: str
    unit: str
    epsilon: float | None  # These three are None unless the site adds the noise.
    delta: float | None
    spending: Spending | None
    uploads: tuple["Upload", ...]
    other_code: tuple[str, ...]
    data: tuple["DataReview", ...]
    warnings: tuple[str, ...]
    approved: bool = False
    needs_restart: bool = False  # The check was installed or renewed, and a running site has not loaded it.

    @property
    def summary(self) -> str:
        return "\n".join(map(printable, _lines(self)))


def approve(
    bundle: Bundle | PathLike,
    data: PathLike | None = None,
    options: ApproveOptions | None = None,
    *,
    agree: Callable[[Approval], bool] = lambda review: False,
) -> Approval:
    """Allows the job if `agree` says so of its review. The site's settings are read as its jobs read them."""
    options = options or ApproveOptions()
    kit = _kit(options.nvflare)
    from task_builder.targets.nvflare.approval.site_data import review_data
    from task_builder.targets.nvflare.approval.site_job import read_job
    from task_builder.targets.nvflare.approval.site_kit import ApprovedJob

    kit.require_no_other_deployer()
    kit.approvals()  # Fails before the steward is asked, if they cannot be read.
    cells = None if options.cells is None else _cells_path(options.cells, kit)
    with tempfile.TemporaryDirectory() as scratch:
        job = read_job(load_bundle(bundle), pathlib.Path(scratch))
    if job.other_code and not options.allow_other_code:
        raise InputError.of(
            f"the job's code is not this task_builder's own: {printable(first_few(job.other_code))}",
            "install the release that built it, from a source that you trust; or read those files, and add "
            "--allow_other_code",
        )
    try:
        own = settings.Settings.load(kit.folder)
        spending = _admit(job, kit, own)
        paths, warnings = _data_paths(job, kit, own, data)
    except JobError as refusal:
        raise InputError.of(printable(str(refusal))) from None
    records = job.rules.records
    review = Approval(
        site=kit.site,
        name=job.rules.name,
        job_hash=job.job_hash,
        unit=records.unit if records else "participant",
        epsilon=records.epsilon if records else None,
        delta=records.delta if records else None,
        spending=spending,
        uploads=job.uploads,
        other_code=job.other_code,
        data=tuple(
            review_data(job, kit.site, path, phases, own.site_encoding) for path, phases in paths.items()
        ),
        warnings=tuple(warnings),
    )
    if cells:
        _write_cells(cells, review)
    if not agree(review):
        return review
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    allowed = ApprovedJob(job.job_hash, review.name, review.unit, review.epsilon, review.delta, now)
    return dataclasses.replace(review, approved=True, needs_restart=kit.allow(allowed))


def list_approvals(nvflare: PathLike = ".") -> tuple["ApprovedJob", ...]:
    """Fails if the site has no check, since it then runs jobs that are on no list."""
    kit = _kit(nvflare)
    if not kit.has_gate:
        message = "this site does not check approvals, and runs any job that NVFlare lets in"
        raise InputError.of(message, "approving a job installs the check", at=kit.folder)
    return tuple(kit.approvals().values())


def withdraw_approval(job_hash: str, nvflare: PathLike = ".") -> "ApprovedJob":
    """The start of the hash will do. A job that is running goes on."""
    return _kit(nvflare).withdraw(job_hash)


def _kit(path: PathLike) -> "SiteKit":
    toolchain.require_supported_platform()
    if not importlib.util.find_spec("nvflare"):
        raise TaskBuilderError.of("approve needs NVFlare", 'pip install "nvflare>=2.9,<2.10"')
    from task_builder.targets.nvflare.approval.site_kit import read_site_kit

    return read_site_kit(path)


def _admit(job: "SiteJob", kit: "SiteKit", own: settings.Settings) -> Spending | None:
    """The job's own checks, made ahead of time."""
    from task_builder.targets.nvflare.job import executor

    if not (records := job.rules.records):
        executor.require_consent(own, simulated=False)
        return None
    records.require_listed(kit.site)
    ledger = executor.site_ledger(own, kit.folder, kit.site, records, simulated=False)
    spending = ledger.spending_with(records, earlier=kit.folder / executor.LEDGERS / kit.site)
    if reason := job.why_understated():
        raise InputError.of(reason, "its files were changed after the build; ask for another")
    return spending


def _data_paths(
    job: "SiteJob", kit: "SiteKit", own: settings.Settings, data: PathLike | None
) -> tuple[dict[pathlib.Path, list[str]], list[str]]:
    """Each file with the phases that read it, and warnings."""
    paths: dict[pathlib.Path, list[str]] = {}
    warnings, site = [], kit.site
    for phase in job.rules.phases:
        names = {"site": site, "task": job.rules.name, "phase": phase}
        in_job = settings.filled_path(own.site_data, **names)
        path = in_job if data is None else user_path(settings.filled(os.fspath(data), names))
        if path is None:
            raise InputError.of("there is no file to check", f"give --data, or set {settings.SITE_DATA}")
        if in_job and os.path.realpath(in_job) != os.path.realpath(path):
            warnings.append(f"for {phase} the job will read {in_job}, as {settings.SITE_DATA} says")
        paths.setdefault(path, []).append(phase)
    for path in filter(None, [*paths, settings.filled_path(own.site_dir, site=site)]):
        if path.resolve().is_relative_to(kit.folder.resolve()):
            warnings.append(
                f"{path} is inside the site's kit, where the server's admins can read it; move it out"
            )
    if own.site_script:
        warnings.append(f"{settings.SITE_SCRIPT} is set, and this review is of a site that has no script")
    return paths, warnings


def _cells_path(given: PathLike, kit: "SiteKit") -> pathlib.Path:
    path = pathlib.Path(os.path.realpath(file_path(given, "--cells")))
    check_outside_bundles(path.parent, given, "--cells")
    if path.is_relative_to(kit.folder.resolve()):
        message = "this is inside the site's kit, where the server's admins may be able to read it"
        raise InputError.of(message, "choose a --cells outside it", at=given)
    if path.exists() and not (path.is_file() and os.access(path, os.R_OK) and _is_replaceable(path)):
        raise InputError.of("this exists, and is no list of cells", "choose another --cells", at=given)
    return path


def _is_replaceable(path: pathlib.Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_CELLS_HEADING)) in (b"", _CELLS_HEADING)


def _write_cells(path: pathlib.Path, review: Approval) -> None:
    lines = (f"{printable(found.path)}: {cell}\n" for found in review.data for cell in found.cells)
    try:
        write_private(path, _CELLS_HEADING + "".join(lines).encode())
    except OSError as failure:
        raise InputError.of(f"cannot write this file: {failure.strerror}", at=path) from None


def _lines(review: Approval) -> Iterator[str]:
    yield f"The task {review.name} at {review.site}"
    yield f"  Hash: {review.job_hash}"
    if review.other_code:
        yield f"  Code: NOT this task_builder's own, so nothing below need hold: {first_few(review.other_code)}"
    else:
        yield "  Code: the same as this task_builder's own"
    yield from ("", "Privacy")
    if spending := review.spending:
        yield f"  The task spends ε = {review.epsilon:.4g} at δ = {review.delta:g} for each {review.unit}"
        yield f"  The site's budget is ε = {spending.budget.epsilon:g} at δ = {spending.budget.delta:g}"
        yield f"  At that δ it has spent ε = {spending.spent:.4g}, and with this task ε = {spending.with_task:.4g}"
        yield "  That counts on the job's graphs doing what it states, which this review does not verify"
    else:
        yield "  The site adds no noise and keeps no budget. The server is trusted with its results"
    yield from ("", f"What leaves the site, {'with its own noise' if spending else 'WITHOUT noise'}")
    for upload in review.uploads:
        parts = {"an update": upload.update, "metrics": upload.statistics}
        sent = " and ".join(f"{kind} of size {size:,}" for kind, size in parts.items() if size)
        yield f"  In {upload.phase}: {sent}. Most replies: {upload.times:,}"
    yield "  Also whether the site can take part, and NVFlare's error log if the site streams it"
    for found in review.data:
        yield from ("", f"{found.path}, for {' and '.join(found.phases)}. This part stays on this machine")
        yield from (f"  {line}" for line in _data_lines(found))
    yield from (f"warning: {each}" for each in review.warnings)


def _data_lines(found: "DataReview") -> Iterator[str]:
    stated = f"; the task states {found.stated_size:,}" if found.stated_size else ""
    yield f"Rows: {found.rows:,} read, {found.rows_left_out:,} left out{'' if found.people else stated}"
    if found.labels:
        yield f"Rows by label: {', '.join(f'{name}: {count:,}' for name, count in found.labels.items())}"
    if people := found.people:
        yield f"People: {people.count:,}{stated}"
        yield f"People by their rows: {', '.join(f'{n:,} with {rows:,}' for rows, n in people.by_rows.items())}"
        yield f"People with more rows than the {people.most_rows:,} that a step uses: {people.above_most_rows:,}"
        yield f"Rows with no person, which are not used: {people.rows_without:,}"
    yield f"Cells that cannot be used or are out of range: {len(found.cells):,}"
    yield from (f"  {cell}" for cell in found.cells[:_CELLS_SHOWN])
    if len(found.cells) > _CELLS_SHOWN:
        yield f"  and {len(found.cells) - _CELLS_SHOWN:,} more; the file of --cells gets them all"
    yield from (f"warning: {each}" for each in found.warnings)
