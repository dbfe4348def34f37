"""Reports and bundles with a real privacy statement, made without TensorFlow."""

import functools

from google.protobuf import text_format

import task_builder
from task_builder import TaskConfig, TaskReport
from task_builder.api.check import run_front_end
from task_builder.bundle.manifest import FORMAT_VERSION, Manifest, hash_files
from task_builder.report.statement.assembling import to_json
from task_builder.spec.text.spec import format_spec

_SPEC = """
population_name: "keyboard"
policies {
  min_separation_policy { minimum_separation: 10 }
  model_release_policy { num_max_training_rounds: 40 dp_target_epsilon: 8 dp_delta: 1e-7 }
}
federated_learning { learning_process { runtime_config { report_goal: 100 } metrics { name: "binary_accuracy" } } }
differential_privacy { clip_norm: 0.1 }
"""
_UNSAMPLED = "differential_privacy { sampling: NONE }"
_CAPPED = "differential_privacy { sampling: NONE max_participations: 3 }"
_EVERY_ROUND = " policies { min_separation_policy { minimum_separation: 1 } }"
_SAMPLED = "differential_privacy { sampling: POISSON population_size: 10000 }"

# What is merged over the spec, and the options.
KINDS = {
    "private": (_UNSAMPLED, {}),
    "weak": (_UNSAMPLED + " policies { model_release_policy { dp_target_epsilon: 50 } }", {}),
    "sampled_on_odp": (_SAMPLED, {"targets": ["odp"]}),
    "sampled_on_tff": (_SAMPLED, {"targets": ["tff"]}),
    "exact": ("differential_privacy { exact_metrics: true }", {}),
    "sampled_on_nvflare": (_SAMPLED, {"targets": ["nvflare"]}),
    "capped_on_odp": (_CAPPED + _EVERY_ROUND, {"targets": ["odp"]}),
    "capped_on_nvflare": (_CAPPED, {"targets": ["nvflare"]}),
    "over_budget": ("differential_privacy { sampling: NONE noise_multiplier: 0.3 }", {"skip_dp_check": True}),
    "unprotected": (_UNSAMPLED, {"skip_dp_aggregator": True}),
}


@functools.cache
def _checked(kind, more):
    text, options = KINDS[kind]
    spec = text_format.Merge(f"{text} {more}", text_format.Parse(_SPEC, TaskConfig()))
    options = task_builder.Options(**options)
    return task_builder.check(spec, options), run_front_end(spec, options, None).resolution.config


def checked(kind="private", more=""):
    """A report as `check` gives it, and the resolved spec. Both are copies."""
    report, config = _checked(kind, more)
    return TaskReport.FromString(report.SerializeToString()), TaskConfig.FromString(
        config.SerializeToString()
    )


def built(kind="private", more="", tensors=2):
    """The same, with what a build adds for a model of `tensors` vectors of 250 weights."""
    report, config = checked(kind, more)
    report.model.MergeFrom(TaskReport.ModelSummary(kind="Keras model", trainable_parameters=250 * tensors))
    report.example_schema.add(name="pixels", stored_as="float_list", dtype="float32", shape=[8, 8])
    report.example_schema.add(name="digit", stored_as="int64_list", dtype="int64", shape=[1], is_label=True)
    report.android.MergeFrom(TaskReport.Android(min_client_version="341812000", tensorflow_ops=["RestoreV2"]))
    traffic = report.training_traffic
    for index in range(tensors):
        traffic.broadcasts.add(name=f"broadcast/weights/{index}", dtype="float32", shape=[250], bytes=1000)
    protected = kind != "unprotected"
    traffic.aggregations.add(
        name="upload/model_update/0",
        dtype="float32",
        shape=[250 * tensors],
        bytes=1000 * tensors,
        method="plain sum",
        clipped=protected,
        noised=protected,
        reaches=["weights"],
    )
    traffic.aggregations.add(
        name="upload/metrics/loss", dtype="float32", bytes=4, method="plain sum", reaches=["metrics"]
    )
    traffic.bytes_down, traffic.bytes_up = 1000 * tensors, 1000 * tensors + 4
    return report, config


def taint(message, text):
    """Appends `text` to every string in a message, as no build would."""
    for field, value in message.ListFields():
        repeated = field.label == field.LABEL_REPEATED
        if field.message_type:
            for item in value if repeated else [value]:
                taint(item, text)
        elif field.type == field.TYPE_STRING and repeated:
            value[:] = [item + text for item in value]
        elif field.type == field.TYPE_STRING:
            setattr(message, field.name, value + text)


def write_bundle(folder, report, config, *, weights="weights", seed="1", model_hash=None, version="0.1.0"):
    files = {
        "report.json": to_json(report),
        "spec.textproto": format_spec(config),
        "model/weights.npz": weights,
        "odp/training/checkpoint.ckp": f"a checkpoint with the seed {seed}",
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    records = hash_files(folder)
    inputs = {"model": model_hash or records["model/weights.npz"].sha256}
    manifest = Manifest(FORMAT_VERSION, {"task_builder": version}, inputs, records)
    (folder / "manifest.json").write_text(manifest.to_json())
    return folder
