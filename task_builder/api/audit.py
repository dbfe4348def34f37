"""A whole audit. Whatever can be refused without TensorFlow is refused before it loads."""

import dataclasses
from collections.abc import Callable

from task_builder.bundle import layout
from task_builder.bundle.reading import Bundle, load_bundle, read_config
from task_builder.report.render.page import PageOutput, render_page
from task_builder.report.sections.canaries import Audit
from task_builder.report.statement.restating import current_report
from task_builder.report.statement.verdict import has_guarantee
from task_builder.support import toolchain
from task_builder.support.diagnostics import InputError, Location, error, printable
from task_builder.support.user_files import PathLike


def audit(
    bundle: Bundle | PathLike,
    output: PathLike | None = None,
    *,
    seed: int | None = None,
    notify: Callable[[str], None] | None = None,
) -> Audit:
    """Measures ε on a bundle's own graphs, with canaries and no data. Passing proves nothing: see docs/audit.md.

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
        raise InputError.of(f"--seed is {seed!r}", "give a whole number, 0 or more")
    opened = load_bundle(bundle)
    _require_claim(opened)
    page = None if output is None else PageOutput.claim(output, "audit", "--output")

    from task_builder.local.canaries.examination import examine

    found = examine(opened, seed, notify or (lambda _: None))
    if page:
        found = dataclasses.replace(found, page=page.path)
        page.write(
            render_page(current_report(opened), read_config(opened), opened.manifest.files, audit=found)
        )
    return found


def _require_claim(bundle: Bundle) -> None:
    if not bundle.has(layout.ROUNDS, layout.TRAINING):
        reason, help = (
            "it only evaluates, and canaries test the noise on updates",
            "audit the task that trains the model",
        )
    elif not has_guarantee(bundle.report):
        reason, help = "it adds no noise and claims no ε", "build it with differential privacy"
    else:
        return
    where = Location(printable(str(bundle.path)))
    raise InputError(error(f"this bundle cannot be tested: {reason}", help, location=where))
