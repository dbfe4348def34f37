"""Resolves what the spec says about the model, and about the metrics to take of it."""

import os
import pathlib
import posixpath
import re
from typing import Any

from task_builder.spec.catalog import LABEL_DTYPES, LOSS_NAMES
from task_builder.spec.metrics import MetricChoice, MetricParameterError, UnknownMetricError, choose_metric
from task_builder.spec.resolve.options import ResolveOptions
from task_builder.spec.resolve.section import Section
from task_builder.spec.task import LabelSettings, ModelSettings, OutputSettings
from task_builder.support.diagnostics import choice_help, quoted, warning

_BUCKET = "gs://"


def resolve_model(root: Section, options: ResolveOptions) -> ModelSettings:
    model = root["model"]
    path = None
    if options.saved_model:
        path = _joined(pathlib.Path.cwd(), os.fspath(options.saved_model))
    elif model.has("path"):
        written = model.message.path
        if re.match(r"\w+://", written) and not written.startswith(_BUCKET):
            model.error(
                "path", f"is {quoted(written)}, but only gs:// URLs are read", "download the model first"
            )
        path = _joined(root.findings.spec.folder, written)
    if path:
        # The resolved spec is kept in another folder. A file name that is not UTF-8 cannot go in a message.
        model.message.path = str(path).encode(errors="replace").decode()
    return ModelSettings(
        path,
        _loss(model),
        _stated(model, "from_logits"),
        root.message.label_name,
        _label(model),
        _outputs(model),
        root.message.data.weight_column,
        model.message.initialize_adapters,
        model.message.adapted_to_public_data,
        model.message.outcome_share or None,
    )


def _stated(section: Section, name: str) -> Any:
    return getattr(section.message, name) if section.has(name) else None


def _label(block: Section) -> LabelSettings:
    given = block.message
    if given.label_dtype not in ("", *LABEL_DTYPES):
        found = f"is {quoted(given.label_dtype)}, which is not a label's type"
        block.error("label_dtype", found, choice_help(given.label_dtype, LABEL_DTYPES))
    if given.class_weights and not any(given.class_weights):
        block.error("class_weights", "are all 0, so nothing would be learnt", "give some class a weight")
    return LabelSettings(
        _stated(block, "ignore_class"),
        tuple(given.class_weights),
        given.label_dtype,
        tuple(given.label_shape),
    )


def _outputs(model: Section) -> tuple[OutputSettings, ...]:
    found: dict[str, OutputSettings] = {}
    for block in model.items("outputs"):
        name = block.require("name", "give the output's name in the model: its layer's, or its key in a dict")
        if name in found:
            block.error("name", f"is {quoted(name)} again", "keep one block for each output")
        found[name] = OutputSettings(
            name=name,
            path=block.path,
            loss=_loss(block),
            from_logits=_stated(block, "from_logits"),
            loss_weight=_stated(block, "loss_weight"),
            label=_label(block),
        )
    return tuple(found.values())


def _joined(folder: pathlib.Path | str, path: str) -> pathlib.Path | str:
    if path.startswith(_BUCKET):
        return path
    if isinstance(folder, str) and folder.startswith(_BUCKET) and not path.startswith(("/", "~")):
        return _BUCKET + posixpath.normpath(posixpath.join(folder.removeprefix(_BUCKET), path))
    return pathlib.Path(folder, os.path.expanduser(path)).absolute()


def _loss(model: Section) -> str | None:
    if not model.has("loss"):
        return None
    written = model.message.loss
    loss = written.strip().lower().replace("-", "_")
    if loss in LOSS_NAMES:
        model.message.loss = loss
    elif (stem := loss.removesuffix("_from_logits")) in LOSS_NAMES:
        model.error(
            "loss", f"is {quoted(written)}, which is not a loss", f'write loss: "{stem}" from_logits: true'
        )
    else:
        model.error("loss", f"is {quoted(written)}, which is not a loss", choice_help(loss, LOSS_NAMES))
    return loss


def resolve_metrics(process: Section) -> tuple[tuple[MetricChoice, ...], dict[str, str]]:
    """The known metrics, each once, and the reason for rejecting each of the others."""
    chosen: dict[str, MetricChoice] = {}
    unknown: dict[str, str] = {}
    repeats = []
    for index, metric in enumerate(process.items("metrics")):
        name = metric.require("name", 'name the metric, as in name: "accuracy"').strip()
        if not metric.is_sound("name", "parameter"):
            continue
        try:
            choice = choose_metric(name, metric.message.parameter, metric.path_of("name"))
            choice = choice.of_output(metric.message.output)
        except MetricParameterError as failure:
            found = f"is {quoted(metric.message.parameter)}: {failure}"
            metric.error("parameter", found, "correct it, or remove it to use the metric's defaults")
        except UnknownMetricError as failure:
            if name in unknown:
                repeats.append(index)
                continue
            unknown[name] = str(failure)
            field = metric.path_of("name")
            message = f"{field} is {quoted(name)}, which is rejected; the build goes on without it"
            process.findings.diagnostics.append(warning(message, str(failure), field=field))
        else:
            metric.message.name = choice.name
            if chosen.setdefault(choice.key, choice) is not choice:
                repeats.append(index)
    for index in reversed(repeats):
        del process.message.metrics[index]
    return tuple(chosen.values()), unknown
