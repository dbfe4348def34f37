"""build_task approve"""

import argparse
import dataclasses
import json
import sys
from typing import TYPE_CHECKING

import task_builder
from task_builder.cli.console import Console
from task_builder.cli.flags import Parser, add_format_flag, from_flags
from task_builder.support.diagnostics import InputError, printable

if TYPE_CHECKING:
    from task_builder.targets.nvflare.approval.site_kit import ApprovedJob


def add_flags(parser: Parser) -> None:
    parser.add_argument("bundle", metavar="BUNDLE", nargs="?")
    parser.flag("data", "the site's file (default: TASK_BUILDER_SITE_DATA)", metavar="FILE")
    parser.flag("nvflare", "the site's startup kit (default: this folder)", default=".", metavar="SITE_KIT")
    parser.flag("cells", "write every faulty cell here, readable only by you", metavar="FILE")
    parser.switch("yes", "approve without asking")
    parser.switch("dry_run", "show the review, and approve nothing")
    parser.switch("allow_other_code", "accept a job whose code is not this task_builder's own")
    parser.switch("list", "show the jobs that the site has approved")
    parser.flag("withdraw", "take back the approval whose hash starts so", metavar="HASH")
    add_format_flag(parser)


def run(flags: argparse.Namespace, console: Console) -> None:
    if [flags.bundle is not None, flags.list, flags.withdraw is not None].count(True) != 1:
        raise InputError.of("give one of BUNDLE, --list and --withdraw", "see `build_task approve --help`")
    if flags.dry_run and flags.withdraw is not None:
        raise InputError.of("--dry_run is for a BUNDLE, and not for --withdraw")
    console.after_interruption = "--list shows what is approved"
    as_json = flags.format == "json"
    if flags.list:
        jobs = task_builder.list_approvals(flags.nvflare)
        text = "\n".join(map(_line, jobs)) or "No job is approved, so the site runs none."
        console.show(json.dumps([dataclasses.asdict(job) for job in jobs], indent=2) if as_json else text)
    elif flags.withdraw is not None:
        job = task_builder.withdraw_approval(flags.withdraw, flags.nvflare)
        text = f"Withdrawn: {_line(job)}\nIf the job is running, it goes on until the site is stopped."
        console.show(json.dumps(dataclasses.asdict(job), indent=2) if as_json else text)
    else:
        _approve(flags, console, as_json=as_json)


def _approve(flags: argparse.Namespace, console: Console, *, as_json: bool) -> None:
    def agree(review: task_builder.Approval) -> bool:
        asks = not (flags.yes or flags.dry_run) and sys.stdin.isatty()
        if not as_json:
            console.show(review.summary)
        elif asks:
            console.tell(review.summary)
        if not asks:
            return flags.yes and not flags.dry_run
        return console.ask("\nAllow this job at this site? Type yes or no.")

    console.progress("Reading the job and the data")
    options = from_flags(task_builder.ApproveOptions, flags)
    done = task_builder.approve(flags.bundle, flags.data, options, agree=agree)
    if as_json:
        console.show(json.dumps(dataclasses.asdict(done) | {"summary": done.summary}, indent=2))
    elif done.approved:
        console.show(f"\nApproved {done.job_hash}")
    if done.needs_restart:
        console.tell(
            "note: restart this site's NVFlare client, which loads the check only as it starts. "
            "From then on it refuses every job that is not approved, whoever built it."
        )
    if not (done.approved or flags.dry_run):
        raise InputError.of("the job was not approved", "answer yes on a terminal, or add --yes")


def _line(job: "ApprovedJob") -> str:
    spends = "no noise at the site" if job.epsilon is None else f"ε = {job.epsilon:.4g} for each {job.unit}"
    return printable(f"{job.job_hash[:16]}  {job.approved_at}  {job.name}: {spends}")
