"""build_task upload"""

import argparse

from task_builder.cli.console import Console
from task_builder.cli.flags import Parser, add_format_flag, from_flags


def add_flags(parser: Parser) -> None:
    parser.add_argument("bundle", metavar="BUNDLE")
    add_nvflare_flags(parser, required=False)
    parser.flag(
        "task_management_server",
        "where to create ODP tasks; its token, if any, goes in TASK_BUILDER_UPLOAD_TOKEN",
        metavar="URL",
    )
    parser.switch("build_artifact_only", "create no task, and upload to the spec's artifact_building URLs")
    parser.flag(
        "storage_path",
        "fills {storage_path} in those URLs; with a server, the local folder that it may name files in",
        metavar="PLACE",
    )
    parser.switch("dry_run", "show what would happen, and contact nothing")
    parser.switch("allow_no_guarantee", "upload a task that releases something which no ε covers")
    parser.switch(
        "allow_over_budget", "upload a task whose ε on that server is over its budget, or its population's"
    )
    parser.switch("allow_repeat", "upload a bundle again; with --build_artifact_only, replace what is there")
    parser.switch("retry_create", "ask again for a task whose answer was lost, if a search does not find it")
    add_format_flag(parser)


def add_kit_flag(parser: Parser, *, required: bool) -> None:
    parser.flag(
        "nvflare", "an admin's startup kit for the NVFlare server", required=required, metavar="ADMIN_KIT"
    )


def add_nvflare_flags(parser: Parser, *, required: bool) -> None:
    add_kit_flag(parser, required=required)
    parser.flag("target", "edge or nvflare: which job, if the bundle has both")


def run(flags: argparse.Namespace, console: Console) -> None:
    from task_builder.api.upload import UploadOptions, upload

    console.after_interruption = "run the same command again to go on, or add --dry_run to see what exists"
    if flags.task_management_server:
        console.tell(
            "note: Android has deprecated ODP. For a new task, build with --targets=edge (docs/edge.md)."
        )
    done = upload(
        flags.bundle, from_flags(UploadOptions, flags), progress=console.progress, notify=console.tell
    )
    console.show_result(done, flags.format)
