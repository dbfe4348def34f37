"""Writes a short commented spec that fits a model."""

import contextlib
import dataclasses
import math
import os
import pathlib
import string
import tempfile
import textwrap
from collections.abc import Callable, Iterator, Mapping

from google.protobuf import text_encoding

from task_builder.api.starter.given_model import data_lines, try_reading
from task_builder.api.starter.lines import DataLines, data_block
from task_builder.api.starter.new_model import starter_model
from task_builder.api.starter.sites import TEMPLATE, SiteLines, Study
from task_builder.api.starter.table import DataRequest
from task_builder.models.keras.keras3 import adapters
from task_builder.models.loading import load_model
from task_builder.models.losses.known import LOGIT_OPS, LOSSES, PROBABILITY_OPS
from task_builder.models.model import Model
from task_builder.models.scoring import Output
from task_builder.models.vocabularies import Obstacle
from task_builder.runtime.schema import Feature
from task_builder.spec.task import LabelSettings, ModelSettings, OutputSettings
from task_builder.support.diagnostics import Diagnostic, InputError, printable, warning

_TEMPLATE = string.Template("""\
# Build it with `build_task --config FILE`. `build_task check --config FILE` shows the privacy cost at once.
$examples$purpose
population_name: $population_name
mode: TRAINING_AND_EVAL
$targets
${label_name}
model {
$model
}
$data
policies {
  # A device that joins round x may next join round x + this. The guarantee relies on it.
  min_separation_policy { minimum_separation: $separation }
  data_availability_policy { min_example_count: 1 }
  dataset_policy { batch_size: 16 }
  model_release_policy {
    num_max_training_rounds: $rounds
    dp_target_epsilon: 8  # The noise is calibrated to this. Lower is more private.
  }
}

federated_learning {
  learning_process {
    type: FED_AVG
    # Tune these and clip_norm with `build_task tune`.
    client_learning_rate: $client_rate
    server_learning_rate: $server_rate
    server_momentum: 0.9
    runtime_config { report_goal: $goal }  # Devices in a round. The more, the less the noise matters.
$metrics
  }
  # Each evaluation spends privacy, so a few large ones are easier to read than many small ones.
  evaluation { checkpoint_selector: "every_${every}_round"  report_goal: $evaluators  evaluation_traffic: 0.2 }
}

differential_privacy {
  type: BLT  # Noise correlated over rounds. Its guarantee does not need the server to sample devices.
  noise_tuned_for: FINAL_MODEL  # Fits that correlation to the server's momentum and schedule.
  clip_norm: $clip
  metrics_share: 0.1  # This part of the budget pays for noise on the metrics, so ε covers them.$cap$exact
  population_size: $population
}
""")
_REAL_SIZE = {
    "purpose": "",
    "separation": 100,
    "rounds": 500,
    "goal": 1000,
    "every": 25,
    "evaluators": 5000,
    "server_rate": 0.5,
    "clip": 1.0,
    "exact": "",
    "population": "1000000  # Set this to your number of devices, which must be enough to fill the rounds.",
}
_FOR_NUMBERS = 'targets: ["tff", "edge"]  # edge trains in apps and browsers, and "nvflare" across sites.'
_FOR_SITES = 'targets: ["tff", "nvflare"]  # No device program can read its inputs as this model does.'
_FOR_TEXT = (
    'targets: ["tff", "nvflare"]  # "edge" cannot hash text. "odp" can, but its verdict is CONDITIONAL.'
)
_EXACT_METRICS = """
  # With so few devices, that noise hides much of the metrics. This line, in place of metrics_share, shows them
  # as they are. No ε covers them then, and the verdict is CONDITIONAL.
  # exact_metrics: true"""
_ADAPTED = (
    "Every participant gets {}, and no ε covers that. The build needs the next line: "
    "uncomment it if no private data went into them."
)
_FEATURES_SHOWN = 6
_GUESS = "  # A guess from the model's output: check it."
_WITH_LOGITS = {name for name, kind in LOSSES.items() if kind.takes_probabilities}


def starter_spec(
    model_path: pathlib.Path,
    *,
    spec_folder: pathlib.Path | None,
    population_name: str,
    loss: str | None = None,
    data: DataRequest | None = None,
    clients: int | None = None,
    warn: Callable[[Diagnostic], None] = lambda _: None,
    made: tuple[pathlib.Path, DataLines] | None = None,
    study: Study | None = None,
    outcome_share: float | None = None,
) -> str:
    """With `clients`, the task is sized for a rehearsal. Without `spec_folder`, the model's path is absolute.

    `warn` is told what the author must still state, and what reading `data` by the new spec finds. `made` is a
    starter model that is not yet at `model_path`, and its lines. With `study`, the task is for sites.
    """
    model, settings = _fitting_settings(made[0] if made else model_path, loss)
    table = made[1] if made else data_lines(model, data) if data else DataLines()
    if study and study.person_column and "person_column:" not in table.block:  # There is no table to read.
        person = data_block([f"person_column: {_quoted(study.person_column)}"])
        table = dataclasses.replace(table, block=person)
    sites = study and SiteLines.of(
        study, data and dataclasses.replace(data, label_column=table.label_column), table
    )
    path = model_path.parent.resolve() / model_path.name
    lines = [f"path: {_quoted(os.path.relpath(path, spec_folder.resolve()) if spec_folder else str(path))}"]
    for output in model.outputs:
        own = next((each for each in settings.outputs if each.name == output.name), settings)
        if own.loss:
            block = [f"loss: {_quoted(own.loss)}{'' if loss else _GUESS}"]
        else:
            block = [f"# The loss is the model's own{f': {output.loss_name}' if output.loss_name else ''}."]
        if own.from_logits is not None:
            block.append(f"from_logits: {str(own.from_logits).lower()}")
        if output.loss_name == "ctc":
            block.append("label_shape: [1]  # Set this to the length that your labels are padded to, with 0.")
        block += table.by_output.get(output.name, ())
        if output.name:
            block = ["outputs {", *(f"  {line}" for line in (f"name: {_quoted(output.name)}", *block)), "}"]
        lines += block
    if share := outcome_share or table.outcome_share:
        lines.append(f"outcome_share: {share:g}  # Of the examples, those in class 1. It is published.")
    if any(found.field == adapters.FIELD for found in model.warnings):
        lines.append("initialize_adapters: true  # A file holds no LoRA adapters, and zeros would not train.")
    if model.fitted_parts:
        lines += [*_comment(_ADAPTED.format(", ".join(model.fitted_parts))), "# adapted_to_public_data: true"]
        help = "if no private data went into that, uncomment adapted_to_public_data in the spec"
        warn(
            warning(
                f"the model will not build yet: it holds {printable(', '.join(model.fitted_parts))}", help
            )
        )
    label_name = (
        f"label_name: {_quoted(settings.label_name)}  # Set this to the label's name in your examples.\n"
    )
    whose = "A row's" if sites else "A device's"
    values = {
        "examples": _examples_comment(model),
        "population_name": _quoted(population_name),
        "targets": _targets(model),
        "label_name": label_name if isinstance(model.batch_spec[0], Mapping) and not settings.outputs else "",
        "model": textwrap.indent("\n".join(lines), "  "),
        "data": table.block,
        "client_rate": f"{table.learning_rate or 0.1:g}",
        "cap": f"\n  metrics_cap: {table.metrics_cap:g}  # {whose} loss counts as at most this."
        if table.metrics_cap
        else "",
        "metrics": "" if table.metrics_cap else "\n".join(_metric_lines(model)),
    }
    if sites:
        text = TEMPLATE.substitute(values | sites.values)
    else:
        text = _TEMPLATE.substitute(_REAL_SIZE if clients is None else _for_rehearsal(clients), **values)
    can_read = data and (data.is_public or not made)
    for found in (
        *table.to_state,
        *(sites.to_state() if sites else ()),
        *(try_reading(model, data, text) if data and can_read else ()),
    ):
        warn(found)
    return text


@contextlib.contextmanager
def made_model(data: DataRequest, loss: str | None) -> Iterator[tuple[pathlib.Path, DataLines]]:
    """A starter model in a temporary file, and what the spec is to say of the table."""
    starter = starter_model(data, loss)
    with tempfile.TemporaryDirectory() as folder:
        starter.model.save(path := pathlib.Path(folder, "model.keras"))
        yield path, starter.lines


def _for_rehearsal(clients: int) -> dict[str, object]:
    goal = clients * 9 // 10  # A few clients may be late, or have no examples.
    return {
        "purpose": f"\n# It is sized for a rehearsal with {clients:,} clients. A real task needs less noise.",
        "separation": 1,
        "rounds": 10,
        "goal": goal,
        "every": 10,
        "evaluators": goal,
        # The same longest step and the same noise, but a short update fills more of the clip norm.
        "server_rate": 5.0,
        "clip": 0.1,
        "exact": _EXACT_METRICS,
        "population": clients,
    }


def _targets(model: Model) -> str:
    """Those that can run the model's text and vocabularies."""
    looked_up = {model.schema.inputs[each.input] for each in model.lookups}
    takes_other_text = any(each.dtype == "string" for each in set(model.schema.features) - looked_up)
    if takes_other_text or any(isinstance(each.on_device, Obstacle) for each in model.lookups):
        return _FOR_SITES if model.lookups else _FOR_TEXT
    return _FOR_NUMBERS


def _fitting_settings(path: pathlib.Path, loss: str | None) -> tuple[Model, ModelSettings]:
    """Loads the model, and corrects each setting that loading objects to."""
    settings = ModelSettings(path, loss, None, "label")
    while True:
        try:
            model = load_model(path, settings, unroll=False)
        except InputError as refusal:
            field = refusal.diagnostics[0].field
            if field == "label_name":
                settings = dataclasses.replace(settings, label_name=f"{settings.label_name}_")
            elif field == "model.loss" and settings.loss is None:
                settings = dataclasses.replace(settings, loss="mean_squared_error")  # It fits any output.
            elif field == "model.label_shape" and not (settings.label.shape or settings.outputs):
                settings = dataclasses.replace(settings, label=LabelSettings(shape=(1,)))
            else:
                raise
        else:
            break
    if model.loss_name is None:  # A FunctionalModel, whose loss cannot be replaced.
        return model, dataclasses.replace(settings, loss=None)
    chosen = {
        each.name: settings.loss
        if settings.loss == loss
        else _likely_loss(each.last_op, each.spec.shape[-1] or 1)
        for each in model.outputs
    }
    if "" in chosen:
        settings = dataclasses.replace(settings, loss=chosen[""])
    else:
        outputs = tuple(OutputSettings(name=name, loss=each) for name, each in chosen.items())
        settings = dataclasses.replace(settings, loss=None, outputs=outputs)
    if set(chosen.values()) != {loss}:
        model = load_model(path, settings, unroll=False)
    is_doubted = any(found.field.endswith("from_logits") for found in model.warnings)
    logits = {each.name: _stated_logits(each, is_doubted) for each in model.outputs}
    outputs = tuple(dataclasses.replace(each, from_logits=logits[each.name]) for each in settings.outputs)
    return model, dataclasses.replace(settings, from_logits=logits.get(""), outputs=outputs)


def _stated_logits(output: Output, is_doubted: bool) -> bool | None:
    """None if the spec need not say."""
    if output.last_op in PROBABILITY_OPS:
        return False if is_doubted and output.loss_name in _WITH_LOGITS else None
    takes_probabilities = output.logits is False and output.loss_name in _WITH_LOGITS
    return True if takes_probabilities and output.last_op in LOGIT_OPS else None


def _likely_loss(last_op: str, width: int) -> str:
    if last_op == "Sigmoid":
        return "binary_crossentropy"
    if width > 1 and last_op in (*LOGIT_OPS, "Softmax"):
        return "sparse_categorical_crossentropy"
    return "mean_squared_error"


def _metric_lines(model: Model) -> Iterator[str]:
    for output in model.outputs:
        which = f"  output: {_quoted(output.name)}" if output.name else ""
        yield from (f'    metrics {{ name: "{name}"{which} }}' for name in _metrics(output))


def _metrics(output: Output) -> tuple[str, ...]:
    values, labels, loss = math.prod(output.spec.shape[1:]), math.prod(output.label.shape), output.loss_name
    if output.label.dtype == "string" or loss in ("circle", "ctc"):
        return ()
    if labels < values:
        is_text = output.has_padding and output.positions and output.logits is not None
        return ("sparse_categorical_accuracy", "perplexity") if is_text else ("sparse_categorical_accuracy",)
    if (loss or "").startswith("categorical_"):
        return ("categorical_accuracy",)
    if loss is None and output.logits is not None and values > 1:
        return ("accuracy",)
    if (loss or "binary_").startswith("binary_") and output.logits is not None:
        return ("binary_accuracy", "auc-roc")
    return ("mean_absolute_error", "root_mean_squared_error")


def _examples_comment(model: Model) -> str:
    inputs = model.schema.inputs
    shown = [_described(feature) for feature in inputs[:_FEATURES_SHOWN]]
    if len(inputs) > _FEATURES_SHOWN:
        shown.append(f"{len(inputs) - _FEATURES_SHOWN} more")
    labels = ", ".join(map(_described, model.schema.labels))
    text = (
        f"Each example holds {', '.join(shown)} and the label{'s' * bool(model.schema.more_labels)} {labels}."
    )
    return "\n".join(_comment(text))


def _comment(text: str) -> list[str]:
    return textwrap.wrap(text, 100, initial_indent="# ", subsequent_indent="# ", break_on_hyphens=False)


def _described(feature: Feature) -> str:
    return f"{feature.name!r} ({feature.dtype}{list(feature.shape)})"


def _quoted(text: str) -> str:
    """Keeps readable characters, and writes the others as the bytes that they stand for."""
    escaped = (
        character if character.isprintable() and not character.isascii() else _escaped(character)
        for character in text
    )
    return f'"{"".join(escaped)}"'


def _escaped(character: str) -> str:
    return text_encoding.CEscape(os.fsencode(character), as_utf8=False)
