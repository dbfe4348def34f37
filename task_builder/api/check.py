"""The front end: from a spec to a resolved task and its privacy statement, without TensorFlow."""

import contextlib
import dataclasses
import os
import pathlib
from collections.abc import Iterable, Iterator, Sequence

from task_builder.api.earlier_tasks import FoundStatistics, read_found_statistics, read_history
from task_builder.bundle.manifest import content_hash
from task_builder.privacy.history import UNREAD_ORIGIN, History
from task_builder.proto.report_pb2 import TaskReport
from task_builder.proto.spec_pb2 import TaskConfig
from task_builder.spec.resolve.options import ResolveOptions
from task_builder.spec.resolve.records import stated_unit
from task_builder.spec.resolve.resolver import Resolution, draft_task, resolve
from task_builder.spec.statistics import Statistics
from task_builder.spec.text.reading import read_spec, spec_from_message
from task_builder.spec.text.spec import Spec
from task_builder.support.diagnostics import Diagnostic, InputError, Severity, choice_help, error, quoted
from task_builder.targets import DEFAULT_TARGETS, TARGETS, targets_named
from task_builder.targets.target import serving_of


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """Each has the meaning of the command's flag of the same name."""

    targets: Sequence[str] | None = None  # None means the spec's, or else tff and edge.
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
    history: History
    model_hash: str  # Empty unless the model is a local file or folder.
    statistics: Statistics | None


def run_front_end(
    source: SpecSource | Spec,
    options: Options,
    saved_model: str | os.PathLike[str] | None,
    at_hand: object = None,
) -> Checked:
    """`at_hand` is the model, if it is not to be read from its path: an object, or a copy that was downloaded."""
    stated = None if options.targets is None else _targets(options.targets)
    spec = source if isinstance(source, Spec) else load_spec(source)
    own = _targets_in(spec)  # They are checked even where the flag overrides them.
    # Only ODP has a use for that flag.
    targets = stated or own or _targets(("tff", "odp") if options.build_artifact_only else DEFAULT_TARGETS)
    overrides = ResolveOptions(
        population_name=options.population_name,
        saved_model=saved_model,
        skip_dp_check=options.skip_dp_check,
        skip_dp_aggregator=options.skip_dp_aggregator,
        build_artifact_only=options.build_artifact_only,
        serving=serving_of(targets_named(targets)),
    )
    draft = draft_task(spec, overrides)
    if draft.task.tally and not (saved_model is None and at_hand is None):
        raise InputError(spec.locate(error("a STATISTICS task takes no model", "leave it out", field="mode")))
    model = _local_model(draft.task.model.path if at_hand is None else at_hand)
    history, found = History(), FoundStatistics()
    if not spec.has_syntax_errors:
        units = stated_unit(draft.root).nouns(
            targets_named(targets), spec.config.differential_privacy.sites_per_person
        )
        public = spec.config.differential_privacy.public_data_tasks
        found = read_found_statistics(draft.statistics_path, units)
        history = read_history(draft.earlier_paths, model, units, public, found)
    if draft.task.tally:
        history = dataclasses.replace(history, initial_weights="")
    elif model is None and at_hand is None:
        history = dataclasses.replace(history, initial_weights=UNREAD_ORIGIN)
    resolution = resolve(spec, dataclasses.replace(overrides, history=history, statistics=found.statistics))
    _refuse_unfit_targets(spec, resolution, targets)
    if resolution.config.targets:
        resolution.config.targets[:] = targets
    warnings = Warnings(spec, strict=options.strict)
    warnings.add([*resolution.warnings, *_conditional(resolution, targets, history)])
    with warnings.told_with_errors():
        warnings.add(
            dict.fromkeys(found for name in targets for found in TARGETS[name].limits(resolution.task))
        )
    return Checked(spec, resolution, targets, warnings, history, _hash(model), found.statistics)


def _refuse_unfit_targets(spec: Spec, resolution: Resolution, targets: Sequence[str]) -> None:
    unit = resolution.task.unit
    if unfit := [name for name in targets if unit not in TARGETS[name].protects]:
        fit = ",".join(name for name, target in TARGETS.items() if unit in target.protects)
        message = (
            f"unit: {unit.name} cannot be built for {', '.join(unfit)}: it needs participants that sample their own "
            "records, draw cryptographic noise and keep a ledger"
        )
        help = (
            f'write targets: ["{fit}"] in the spec, or pass --targets={fit}; `simulate` runs that bundle too'
        )
        raise InputError(spec.locate(error(message, help, field="differential_privacy.unit")))


def _local_model(model: object) -> pathlib.Path | None:
    """None also for what cannot be a model, such as a folder of other files: loading it says why."""
    if not isinstance(model, pathlib.Path):
        return None
    return (
        model if any(map(os.path.isfile, (model, model / "saved_model.pb", model / "config.json"))) else None
    )


def _hash(model: pathlib.Path | None) -> str:
    try:
        return content_hash(model) if model else ""
    except OSError:
        return ""


def _conditional(resolution: Resolution, targets: Sequence[str], history: History) -> list[Diagnostic]:
    """A warning for each condition of the guarantee, unless its field has one already."""
    if not (plan := resolution.task.privacy):
        return []
    from task_builder.privacy.conditions import guarantee_on
    from task_builder.privacy.totals import inherited_warnings

    warned = {found.field for found in resolution.warnings}
    own = guarantee_on(plan, targets_named(targets)).warnings()
    return [
        *(found for found in own if found.field not in warned),
        *inherited_warnings(plan, history, targets_named(targets)),
    ]


def load_spec(source: SpecSource) -> Spec:
    if isinstance(source, TaskConfig):
        return spec_from_message(source)
    if isinstance(source, str) and source.startswith("gs://"):
        from task_builder.api.fetching import fetch_spec

        return fetch_spec(source)
    return read_spec(source)


def _targets_in(spec: Spec) -> tuple[str, ...]:
    try:
        return _targets(",".join(spec.config.targets)) if spec.config.targets else ()
    except InputError as failure:
        raise InputError(
            *(spec.locate(dataclasses.replace(d, field="targets")) for d in failure.diagnostics)
        ) from None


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


def check(
    spec: SpecSource, options: Options | None = None, *, model: str | os.PathLike[str] | None = None
) -> TaskReport:
    """Validates a spec and does its privacy accounting, without loading the model or TensorFlow.

    `model` is used in place of the spec's model.path. Only its privacy record is read.

    Raises InputError with every problem found. Warnings are in the report's `diagnostics`.
    """
    return report_of(run_front_end(spec, options or Options(), model))


def report_of(checked: Checked) -> TaskReport:
    # These import NumPy, which a spec with a syntax error should not have to wait for.
    from task_builder.privacy.totals import add_total, task_id_of
    from task_builder.report.statement import assembling
    from task_builder.report.statement.privacy import privacy_report

    task = checked.resolution.task
    unnoised = assembling.expected_unnoised_values(task.built_training) if task.built_training else []
    privacy = privacy_report(task, targets=targets_named(checked.targets), unnoised=unnoised)
    report = assembling.base_report(task, checked.targets, privacy)
    task_id = task_id_of(checked.resolution.config, report, checked.history, checked.model_hash)
    add_total(report, task.privacy, checked.history, targets_named(checked.targets), task_id)
    report.metric_results.CopyFrom(
        assembling.metric_results((m.key for m in task.metrics), task.unknown_metrics)
    )
    report.diagnostics.extend(map(assembling.diagnostic_entry, checked.warnings.found))
    return report
