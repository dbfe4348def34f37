"""The front end: from a spec to a resolved task and its privacy statement, without TensorFlow."""

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Iterator, Sequence

from task_builder.diagnostics import Diagnostic, InputError, Severity, error
from task_builder.diagnostics.wording import choice_help, quoted
from task_builder.frontend.resolve.options import ResolveOptions
from task_builder.frontend.resolve.resolver import Resolution, resolve
from task_builder.frontend.spec.reading import read_spec, spec_from_message
from task_builder.frontend.spec.spec import Spec
from task_builder.proto.report_pb2 import TaskReport
from task_builder.proto.spec_pb2 import TaskConfig
from task_builder.targets import DEFAULT_TARGETS, TARGETS, Unstated, records


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """Each has the meaning of the command's flag of the same name. Left alone, `targets` gives way to the spec's."""

    targets: Sequence[str] = DEFAULT_TARGETS
    population_name: str | None = None
    skip_dp_check: bool = False
    skip_dp_aggregator: bool = False
    skip_flex_ops_check: bool = False
    build_artifact_only: bool = False
    strict: bool = False


SpecSource = str | os.PathLike[str] | TaskConfig


class Warnings:
    """A build's warnings so far, each pointed at its place in the spec."""

    def __init__(self, spec: Spec, *, strict: bool) -> None:
        self._spec, self._strict = spec, strict
        self.found: list[Diagnostic] = []

    def add(self, diagnostics: Iterable[Diagnostic]) -> None:
        located = [self._spec.locate(diagnostic) for diagnostic in diagnostics]
        if self._strict and located:
            raise InputError(*(dataclasses.replace(d, severity=Severity.ERROR) for d in located))
        self.found += located

    @contextlib.contextmanager
    def told_with_errors(self) -> Iterator[None]:
        try:
            yield
        except InputError as failure:
            raise InputError(*self.found, *map(self._spec.locate, failure.diagnostics)) from failure


@dataclasses.dataclass(frozen=True)
class Checked:
    spec: Spec
    resolution: Resolution
    targets: tuple[str, ...]
    warnings: Warnings


def run_front_end(
    source: SpecSource, options: Options, saved_model: str | os.PathLike[str] | None
) -> Checked:
    targets = _targets(options.targets)
    spec = _read(source)
    targets = _with_the_specs(spec, targets, is_stated=not isinstance(options.targets, Unstated))
    overrides = ResolveOptions(
        population_name=options.population_name,
        saved_model=saved_model,
        skip_dp_check=options.skip_dp_check,
        skip_dp_aggregator=options.skip_dp_aggregator,
        build_artifact_only=options.build_artifact_only,
    )
    resolution = resolve(spec, overrides)
    if resolution.config.targets:
        resolution.config.targets[:] = targets
    warnings = Warnings(spec, strict=options.strict)
    warnings.add([*resolution.warnings, *_conditional(resolution, targets)])
    with warnings.told_with_errors():
        warnings.add(
            dict.fromkeys(found for name in targets for found in TARGETS[name].limits(resolution.task))
        )
    return Checked(spec, resolution, targets, warnings)


def _conditional(resolution: Resolution, targets: Sequence[str]) -> list[Diagnostic]:
    """A warning for each condition of the guarantee, unless its field has one already."""
    training = resolution.task.built_training
    if not (training and training.privacy):
        return []
    from task_builder.report.served import as_served

    warned = {found.field for found in resolution.warnings}
    return [
        found
        for found in as_served(training.privacy, records(targets)).warnings()
        if found.field not in warned
    ]


def _read(source: SpecSource) -> Spec:
    if isinstance(source, TaskConfig):
        return spec_from_message(source)
    if isinstance(source, str) and source.startswith("gs://"):
        from task_builder.storage.fetching import fetch_spec

        return fetch_spec(source)
    return read_spec(source)


def _with_the_specs(spec: Spec, targets: tuple[str, ...], *, is_stated: bool) -> tuple[str, ...]:
    """The spec's targets are checked even where the flag overrides them."""
    if not spec.config.targets:
        return targets
    try:
        own = _targets(",".join(spec.config.targets))
    except InputError as failure:
        raise InputError(
            *(spec.locate(dataclasses.replace(d, field="targets")) for d in failure.diagnostics)
        ) from None
    return targets if is_stated else own


def _targets(given: Sequence[str]) -> tuple[str, ...]:
    written = given.split(",") if isinstance(given, str) else given
    names = {name.strip().lower() for name in written} - {""}
    unknown = sorted(names - TARGETS.keys())
    problems = [
        error(f"there is no target {quoted(name)}", choice_help(name, list(TARGETS))) for name in unknown
    ]
    if problems or not names:
        raise InputError(*problems or [error("no target was given", f"choose from {', '.join(TARGETS)}")])
    names |= {needed for name in names for needed in TARGETS[name].needs}
    return tuple(name for name in TARGETS if name in names)


def check(spec: SpecSource, options: Options | None = None) -> TaskReport:
    """Validates a spec and does its privacy accounting, with no model and no TensorFlow.

    Raises InputError with every problem found. Warnings are in the report's `diagnostics`.
    """
    checked = run_front_end(spec, options or Options(), None)
    # These import NumPy, which a spec with a syntax error should not have to wait for.
    from task_builder.report import assembling
    from task_builder.report.privacy import privacy_report

    task = checked.resolution.task
    unnoised = assembling.expected_unnoised_values(task.built_training) if task.built_training else []
    privacy = privacy_report(task, targets=records(checked.targets), unnoised=unnoised)
    report = assembling.base_report(task, checked.targets, privacy)
    report.metric_results.CopyFrom(
        assembling.metric_results((m.key for m in task.metrics), task.unknown_metrics)
    )
    report.diagnostics.extend(map(assembling.diagnostic_entry, checked.warnings.found))
    return report
