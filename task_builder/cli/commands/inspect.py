"""build_task inspect FOLDER [OTHER]"""

import argparse
import dataclasses
import json
import os
import pathlib
from collections.abc import Sequence

import task_builder
from task_builder.bundle import layout
from task_builder.cli.console import Console
from task_builder.cli.flags import Parser, add_format_flag
from task_builder.support.diagnostics import Diagnostic, InputError, Location, error, printable, warning

_MOST_NAMED = 5


def add_flags(parser: Parser) -> None:
    parser.add_argument("bundle", metavar="FOLDER", help="a bundle, or a run of simulate, rehearse or tune")
    parser.add_argument(
        "other", metavar="OTHER", nargs="?", help="a second of the same kind, to compare with"
    )
    parser.flag("output", "for runs: also write a page with their curves", metavar="PAGE")
    add_format_flag(parser)


def run(flags: argparse.Namespace, console: Console) -> None:
    paths = [os.path.expanduser(path) for path in (flags.bundle, flags.other) if path is not None]
    if any(map(_is_run, paths)):
        _show_runs(paths, flags, console)
        return
    bundles = _load(paths)
    if flags.output is not None:
        raise InputError.of("--output is for run folders", "a bundle has its page already: report.html")
    from task_builder.report.statement.restating import current_report, weaknesses

    for bundle in bundles:
        _warn_of_strays(bundle, console)
        for weakness in weaknesses(bundle):
            console.tell(str(weakness))
    bundles = [dataclasses.replace(bundle, report=current_report(bundle)) for bundle in bundles]
    as_json = flags.format == "json"
    console.show(_report(bundles[0], as_json) if len(bundles) == 1 else _comparison(bundles, as_json))


def _is_run(path: str) -> bool:
    """A file that has strayed into a bundle does not make it a run."""
    return os.path.isfile(os.path.join(path, "run.json")) and not os.path.exists(
        os.path.join(path, layout.MANIFEST)
    )


def _show_runs(paths: Sequence[str], flags: argparse.Namespace, console: Console) -> None:
    from task_builder.local.runs import side_by_side
    from task_builder.local.runs.stored_run import read_run
    from task_builder.report.render.terminal import render_sections

    for path in paths:
        if not _is_run(path):
            message = "this is not a run folder" if os.path.exists(path) else "there is no such folder"
            help = "a run is compared with another run, and a bundle with another bundle"
            raise InputError(error(message, help, location=Location(printable(path))))
    runs = [read_run(pathlib.Path(path)) for path in paths]
    if flags.output is not None:
        side_by_side.write_page(runs, flags.output)
    if flags.format == "json":
        shown = ("command", "rounds", "settings", "spec", "caveats", "metrics")
        found = {
            "runs": [{"path": str(run.path), **{name: getattr(run, name) for name in shown}} for run in runs],
            "differences": side_by_side.differences(runs),
            "different_inputs": side_by_side.different_inputs(runs),
        }
        console.show(json.dumps(found))
        return
    page = "--output PAGE.html draws the curves." if flags.output is None else f"Page: {flags.output}"
    console.show(f"{render_sections(side_by_side.terminal_sections(runs))}\n\n{page}")


def _load(paths: Sequence[str]) -> list["task_builder.Bundle"]:
    """Names the faults of every bundle, not just the first's."""
    bundles = []
    faults: list[Diagnostic] = []
    for path in paths:
        try:
            bundles.append(task_builder.load_bundle(path))
        except InputError as failure:
            faults += failure.diagnostics
    if faults:
        raise InputError(*dict.fromkeys(faults))
    return bundles


def _warn_of_strays(bundle: "task_builder.Bundle", console: Console) -> None:
    from task_builder.bundle.manifest import file_names

    known = {layout.MANIFEST, *bundle.manifest.files}
    if strays := [name for name in file_names(bundle.path) if name not in known]:
        more = f" and {len(strays) - _MOST_NAMED:,} more" if len(strays) > _MOST_NAMED else ""
        message = f"not in the manifest, so not verified: {printable(', '.join(strays[:_MOST_NAMED]))}{more}"
        console.tell(str(warning(message, location=Location(printable(str(bundle.path))))))


def _report(bundle: "task_builder.Bundle", as_json: bool) -> str:
    from task_builder.bundle.manifest import bundle_hash
    from task_builder.bundle.reading import read_config
    from task_builder.report.render.blocks import Paragraph, Section, counted
    from task_builder.report.render.terminal import render_report, render_sections
    from task_builder.report.statement.assembling import to_json

    if as_json:
        return to_json(bundle.report)
    manifest = bundle.manifest
    tools = ", ".join(f"{tool} {version}" for tool, version in manifest.tool_versions.items())
    text = f"All {counted(len(manifest.files), 'file')} match the manifest. Built with {tools}."
    text += f" Its hash, which report.html shows too, is {bundle_hash(manifest.files)}"
    report = render_report(bundle.report, read_config(bundle))
    return f"{report}\n\n{render_sections([Section('The bundle is intact', [Paragraph(text)])])}"


def _comparison(bundles: Sequence["task_builder.Bundle"], as_json: bool) -> str:
    from task_builder.report.render.terminal import render_sections
    from task_builder.report.sections.differences import difference_sections, find_differences

    first, second = bundles
    differences = find_differences(first, second)
    if as_json:
        return json.dumps({"differences": [dataclasses.asdict(each) for each in differences]}, indent=2)
    return render_sections(difference_sections(first, second, differences))
