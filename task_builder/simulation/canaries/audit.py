"""A whole audit. Whatever can be refused without TensorFlow is refused before it loads."""

import dataclasses
import os
import pathlib
from collections.abc import Callable

from task_builder import toolchain
from task_builder.bundle import layout
from task_builder.bundle.reading import Bundle, load_bundle
from task_builder.diagnostics import InputError, Location, error
from task_builder.diagnostics.disk import explaining_full_disk, sign_of_full_disk
from task_builder.diagnostics.wording import printable
from task_builder.frontend.spec.reading import read_spec
from task_builder.report.canary_findings import Audit
from task_builder.report.page import render_page
from task_builder.report.restating import current_report
from task_builder.report.verdict import has_guarantee
from task_builder.runtime.files import staged
from task_builder.simulation.options import PathLike


def audit(
    bundle: Bundle | PathLike,
    output: PathLike | None = None,
    *,
    seed: int | None = None,
    notify: Callable[[str], None] | None = None,
) -> Audit:
    """Measures ε on a bundle's own graphs, with canaries and no data. Passing proves nothing: see docs/canaries.md.

    Args:
      bundle: A bundle, or its folder. Its files are verified either way.
      output: An .html file outside the bundle, for a copy of the report page with the result. None writes nothing.
      seed: Makes the audit repeatable.
      notify: Told each stage as it begins.

    Returns:
      What was found, whether or not it `passed`.

    Raises:
      InputError: The bundle is damaged or claims no ε, or the page cannot go to `output`.
      TaskBuilderError: The graphs are not of a form that a build writes.
    """
    toolchain.require_supported_platform()
    if seed is not None and not (isinstance(seed, int) and seed >= 0):
        raise InputError(error(f"--seed is {seed!r}", "give a whole number, 0 or more"))
    opened = load_bundle(bundle)
    _require_claim(opened)
    page = None if output is None else pathlib.Path(output)
    if page:
        _check_place(page, opened)

    from task_builder.simulation.canaries.examination import examine

    found = dataclasses.replace(examine(opened, seed, notify or (lambda _: None)), page=page)
    if page:
        _write_page(page, opened, found)
    return found


def _require_claim(bundle: Bundle) -> None:
    if not bundle.has(layout.ROUNDS, layout.TRAINING):
        reason, help = (
            "it only evaluates, and no ε covers its metrics",
            "audit the task that trains the model",
        )
    elif not has_guarantee(bundle.report):
        reason, help = "it adds no noise and claims no ε", "build it with differential privacy"
    else:
        return
    raise _refusal(bundle.path, f"this bundle cannot be tested: {reason}", help)


def _check_place(page: pathlib.Path, bundle: Bundle) -> None:
    if pathlib.Path(os.path.realpath(page)).is_relative_to(bundle.path.resolve()):
        raise _refusal(page, "the page would be inside the bundle", "choose an --output outside it")
    if os.path.isdir(page) or page.suffix.lower() not in (".html", ".htm"):
        raise _refusal(page, "the page must be an .html file", "give --output a name such as audit.html")
    if not (os.path.isdir(page.parent) and os.access(page.parent, os.W_OK)):
        raise _refusal(
            page, "the page's folder is missing, or cannot be written to", "choose another --output"
        )


def _write_page(page: pathlib.Path, bundle: Bundle, found: Audit) -> None:
    config = read_spec(bundle.path / layout.SPEC).config
    text = render_page(current_report(bundle), config, bundle.manifest.files, audit=found)
    with explaining_full_disk(page):
        try:
            with staged(page) as new:
                new.write_text(text, encoding="utf-8")
        except OSError as failure:
            if sign_of_full_disk(failure):
                raise
            message = f"cannot write the page: {failure.strerror}"
            raise _refusal(page, message, "choose another --output") from failure


def _refusal(path: pathlib.Path, message: str, help: str) -> InputError:
    return InputError(error(message, help, location=Location(printable(str(path)))))
