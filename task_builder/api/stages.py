"""The stages of a build that need TensorFlow, in order."""

import importlib.metadata
import json
import pathlib
import platform
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from google.protobuf import text_format

from task_builder.api.check import Checked, Options
from task_builder.bundle import layout
from task_builder.bundle.manifest import FORMAT_VERSION, FileHash, Manifest, content_hash, hash_files
from task_builder.compiler.phases import Compiled, band_bytes, compile_phases
from task_builder.models.data_fit import check_data_fit
from task_builder.models.keras.adapted import require_public
from task_builder.models.loading import load_model
from task_builder.models.metrics.fitting import Metric, fit_metrics
from task_builder.models.privacy_record import write_record
from task_builder.models.saving import save_model
from task_builder.models.tally import tally_model
from task_builder.privacy.totals import add_total, task_id_of
from task_builder.proto.report_pb2 import TaskReport
from task_builder.report.render.page import render_page
from task_builder.report.statement import assembling
from task_builder.report.statement.privacy import privacy_report
from task_builder.runtime.round.graphs import save_round
from task_builder.runtime.stored import to_plain
from task_builder.spec.text.spec import format_spec
from task_builder.support.diagnostics import InputError, warning
from task_builder.targets import TARGETS, targets_named

_TOOLS = ("task_builder", "tensorflow", "tensorflow_federated", "tensorflow_privacy")


def fill_bundle(
    checked: Checked, options: Options, source: Any, folder: pathlib.Path, progress: Callable[[str], None]
) -> tuple[Manifest, TaskReport]:
    task = checked.resolution.task
    progress("Loading the model")
    targets = targets_named(checked.targets)
    unroll = not all(target.runs_loops for target in targets)
    model = tally_model(task.tally) if task.tally else load_model(source, task.model, unroll=unroll)
    if refusals := [found for target in targets for found in target.refusals(model)]:
        raise InputError(*refusals)
    require_public(model.fitted_parts, task.model)
    metrics, misfits = fit_metrics(task.metrics, model)
    rejections = [
        warning(
            f"the metric {choice.key} does not fit the model; the build goes on without it",
            why,
            field=choice.field,
        )
        for choice, why in misfits.items()
    ]
    checked.warnings.add([*model.warnings, *rejections, *check_data_fit(model, task.data)])

    progress("Compiling and auditing the round")
    compiled = Compiled(task, model, compile_phases(task, model, metrics), options.skip_flex_ops_check)
    rejected = {**task.unknown_metrics, **{choice.key: why for choice, why in misfits.items()}}
    report = _report(compiled, checked.targets, metrics, rejected)
    save_model(model, folder / layout.MODEL)
    weights = checked.model_hash or content_hash(folder / layout.MODEL)
    task_id = task_id_of(checked.resolution.config, report, checked.history, weights)
    add_total(report, task.privacy, checked.history, targets, task_id)
    write_record(folder / layout.PRIVACY_RECORD, report.privacy.tasks)
    if task.privacy:
        (folder / layout.PRIVACY_PLAN).write_text(
            json.dumps(to_plain(task.privacy), indent=2), encoding="utf-8"
        )
    for name, phase in compiled.phases.items():
        save_round(phase.round, folder / layout.ROUNDS / name)

    for target in checked.targets:
        progress(f"Building the {target} target")
        emitted = TARGETS[target].emit(compiled, folder / target)
        checked.warnings.add(emitted.warnings)
        report.MergeFrom(emitted.report)
    report.diagnostics.extend(map(assembling.diagnostic_entry, checked.warnings.found))

    progress("Writing the report")
    return _describe(checked, source, report, folder), report


def _report(
    compiled: Compiled, targets: Sequence[str], metrics: Sequence[Metric], rejected: Mapping[str, str]
) -> TaskReport:
    training, evaluation = compiled.phases.get(layout.TRAINING), compiled.phases.get(layout.EVALUATION)
    unnoised = assembling.unnoised_values(training.traffic) if training else []
    fitting = [metric.choice for metric in metrics]
    privacy = privacy_report(
        compiled.task, targets=targets_named(targets), unnoised=unnoised, metrics=fitting
    )
    if compiled.task.built_training and compiled.task.bands:
        privacy.mechanism.band_bytes = band_bytes(compiled.task, compiled.model)
    if parts := compiled.model.fitted_parts:
        privacy.assumptions.append(assembling.fitted_to_data(parts))
    report = assembling.base_report(compiled.task, targets, privacy)
    report.MergeFrom(
        TaskReport(
            metric_results=assembling.metric_results((metric.key for metric in metrics), rejected),
            model=None if compiled.task.tally else assembling.model_entry(compiled.model),
            example_schema=assembling.schema_entries(compiled.task.schema_for(compiled.model.schema)),
            training_traffic=assembling.traffic_entry(training.traffic, targets_named(targets))
            if training
            else None,
            evaluation_traffic=assembling.traffic_entry(evaluation.traffic, targets_named(targets))
            if evaluation
            else None,
        )
    )
    return report


def _describe(checked: Checked, source: Any, report: TaskReport, folder: pathlib.Path) -> Manifest:
    """Writes the resolved spec, the reports and, last, the manifest."""

    def write(name: str, text: str) -> None:
        (folder / name).write_text(text, encoding="utf-8")

    write(layout.SPEC, format_spec(checked.resolution.config, checked.resolution.notes))
    write(layout.REPORT_TEXT, text_format.MessageToString(report, as_utf8=True))
    write(layout.REPORT_JSON, assembling.to_json(report))
    files = hash_files(folder)
    write(layout.REPORT_HTML, render_page(report, checked.resolution.config, files))
    files[layout.REPORT_HTML] = FileHash.of(folder / layout.REPORT_HTML)

    versions = {"python": platform.python_version()} | {
        tool: importlib.metadata.version(tool) for tool in _TOOLS
    }
    model_path = source if isinstance(source, pathlib.Path) else folder / layout.MODEL
    manifest = Manifest(
        FORMAT_VERSION, versions, {"spec": checked.spec.sha256, "model": content_hash(model_path)}, files
    )
    write(layout.MANIFEST, manifest.to_json())
    return manifest
