"""A ledger lets a rebuilt job go on only if its identity and noise are the same. Every setting must take a side."""

import functools

import pytest
from google.protobuf import text_format

import task_builder
from task_builder.api.check import run_front_end
from task_builder.proto.spec_pb2 import Column
from task_builder.targets.nvflare.rules import identity, job_rules

PROCESS, DP, RELEASE = (
    "federated_learning.learning_process",
    "differential_privacy",
    "policies.model_release_policy",
)
BASE = """mode: TRAINING_AND_EVAL population_name: "test" model { loss: "sparse_categorical_crossentropy" }
    policies { model_release_policy { num_max_training_rounds: 8 } min_separation_policy { minimum_separation: 4 } }
    federated_learning {
      learning_process { client_learning_rate: 0.1 server_learning_rate: 1 runtime_config { report_goal: 30 } }
      evaluation { report_goal: 30 evaluation_traffic: 0.2 source_training_task_id: 1 } }
    differential_privacy { type: FIXED_GAUSSIAN clip_norm: 1 noise_multiplier: 50 metrics_share: 0.1 }"""
RECORD = {
    f"{DP}.unit": "RECORD",
    f"{DP}.records_per_site": 100,
    "policies.dataset_policy.batch_size": 4,
    "policies.dataset_policy.max_training_batches_per_client": 2,
}
PERSON = RECORD | {
    f"{DP}.unit": "PERSON",
    f"{DP}.records_per_site": 0,
    f"{DP}.persons_per_site": 100,
    f"{DP}.sites_per_person": 1,
    "data.person_column": '"patient"',
}
LISTED = RECORD | {
    f"{DP}.records_per_site": 0,
    f"{PROCESS}.runtime_config.report_goal": 1,
    "federated_learning.evaluation.report_goal": 1,
    f"{DP}.sites.name": '"north"',
    f"{DP}.sites.size": 100,
}
SAMPLED = {f"{DP}.sampling": "POISSON", f"{DP}.population_size": 1000}
ADAPTIVE = {f"{DP}.type": "ADAPTIVE_GAUSSIAN", f"{DP}.init_clip_norm": 1, f"{DP}.clipped_count_stddev": 90}
BLT, BANDED = {f"{DP}.type": "BLT"}, {f"{DP}.type": "BANDED", f"{DP}.sampling": "NONE"}
BUFFER = BLT | {f"{DP}.blt_decays": 0.5, f"{DP}.blt_scales": 0.2}
SCHEDULE = f"{PROCESS}.server_learning_rate_schedule"
OPTIMIZER_OF = {"initial_preconditioner_value": "YOGI", "decay": "RMSPROP"}

# Each setting that makes another task: a new value, and what else the spec needs for it to apply.
DECISIVE = {
    "mode": ("EVAL_ONLY", {}),
    "population_name": ('"other"', {}),
    "policies.min_separation_policy.minimum_separation": (2, {}),
    f"{RELEASE}.dp_target_epsilon": (3, {}),
    f"{RELEASE}.dp_delta": (1e-9, {}),
    f"{RELEASE}.num_max_training_rounds": (9, {}),
    "policies.dataset_policy.batch_size": (7, {}),
    "policies.dataset_policy.max_training_batches_per_client": (7, {}),
    f"{PROCESS}.type": ("FED_SGD", {}),
    f"{PROCESS}.runtime_config.report_goal": (31, {}),
    f"{PROCESS}.runtime_config.over_selection_rate": (0.9, SAMPLED),
    f"{PROCESS}.proximal_strength": (
        0.2,
        {f"{PROCESS}.type": "FED_PROX", f"{PROCESS}.proximal_strength": 0.1},
    ),
    f"{PROCESS}.client_epochs": (2, {}),
    f"{SCHEDULE}.warmup_rounds": (2, {}),
    f"{SCHEDULE}.decay": ("COSINE", {}),
    f"{SCHEDULE}.decay_rounds": (3, {f"{SCHEDULE}.decay": "COSINE"}),
    f"{SCHEDULE}.final_fraction": (0.3, {f"{SCHEDULE}.decay": "COSINE"}),
    "federated_learning.evaluation.checkpoint_selector": ('"every_4_round"', {}),
    "federated_learning.evaluation.max_participations": (1, {}),
    f"{DP}.type": ("TREE_AGGREGATION", {}),
    f"{DP}.noise_multiplier": (60, {}),
    f"{DP}.clip_norm": (2, {}),
    f"{DP}.init_clip_norm": (2, ADAPTIVE),
    f"{DP}.clipped_count_stddev": (99, ADAPTIVE),
    f"{DP}.sampling": ("POISSON", {f"{DP}.population_size": 1000}),
    f"{DP}.population_size": (2000, SAMPLED),
    f"{DP}.max_participations": (1, {}),
    f"{DP}.blt_decays": (0.1, BUFFER),
    f"{DP}.blt_scales": (0.1, BUFFER),
    f"{DP}.bands": (3, BANDED | {f"{DP}.bands": 2}),
    f"{DP}.band_coefficients": ("[0.8, 0.1]", BANDED | {f"{DP}.band_coefficients": "[0.8, 0.5]"}),
    f"{DP}.noise_tuned_for": ("FINAL_MODEL", BLT | {f"{PROCESS}.server_momentum": 0.9}),
    f"{DP}.metrics_share": (0.2, {}),
    f"{DP}.unit": ("RECORD", RECORD | {f"{DP}.unit": "PARTICIPANT"}),
    f"{DP}.records_per_site": (200, RECORD),
    f"{DP}.persons_per_site": (200, PERSON),
    f"{DP}.sites_per_person": (2, PERSON),
    f"{DP}.max_examples_per_person": (2, PERSON),
    "data.person_column": ('"other"', PERSON),
    f"{DP}.sites.name": ('"south"', LISTED),
    f"{DP}.sites.size": (200, LISTED),
    "model.ignore_class": (0, {}),
    "model.class_weights": ("[1, 2]", {}),
    "model.outputs.ignore_class": (0, {"model.outputs.name": '"a"'}),
    "model.outputs.class_weights": ("[1, 2]", {"model.outputs.name": '"a"'}),
    "data.weight_column": ('"w"', {}),
}
# tests/columns/test_resolving.py has these.
OF_COLUMNS = [
    f"{DP}.max_examples_per_participant",
    *(f"data.columns.{name}" for name in Column.DESCRIPTOR.fields_by_name),
]
SECURE = f"{DP}.secure_aggregation.keyholder_key"
for side in (f"{PROCESS}.client", f"{PROCESS}.server"):
    DECISIVE |= {
        f"{side}_optimizer": ("ADAM", {}),
        f"{side}_learning_rate": (0.3, {}),
        f"{side}_momentum": (0.3, {}),
    }
    for name in ("beta_1", "beta_2", "epsilon", "weight_decay", *OPTIMIZER_OF):
        DECISIVE[f"{side}_optimizer_parameters.{name}"] = (
            0.3,
            {f"{side}_optimizer": OPTIMIZER_OF.get(name, "ADAMW")},
        )

URLS = "artifact_building.plan_url artifact_building.client_plan_url artifact_building.checkpoint_url"
# By the reason, each with a block and its fields.
HARMLESS = {
    "It acts through the model's weights or loss, which the identity has": [
        ("model", "path loss initialize_adapters outputs.name outputs.loss outputs.loss_weight")
    ],
    "It changes what an update is computed from, which the clip bounds whatever it is": [
        ("", "label_name policies.data_availability_policy.min_example_count"),
        ("model", "from_logits class_names label_dtype label_shape outputs.from_logits outputs.class_names"),
        ("model.outputs", "label_dtype label_shape label_column"),
        (
            "data",
            "label_column client_column input_columns ignore_columns fill_missing.column fill_missing.value",
        ),
    ],
    "The metrics' noise follows their bound, and a checkpoint records whether any build sent exact ones": [
        (PROCESS, "metrics.name metrics.parameter metrics.output"),
        ("federated_learning.evaluation", "report_goal over_selection_rate"),
        (DP, "metrics_cap exact_metrics release_only_noised_values"),
    ],
    "It acts through the noise multiplier, or only on the report": [
        ("", f"{RELEASE}.dp_total_epsilon model.adapted_to_public_data model.outcome_share targets"),
        (DP, "earlier_tasks public_data_tasks"),
    ],
    "It acts through the columns, which the identity has": [("data", "statistics statistics_task")],
    "Only ODP reads it": [
        ("", "use_daf policies.min_separation_policy.current_index"),
        (PROCESS, f"runtime_config.example_selector_uri {URLS}"),
        ("federated_learning.evaluation", f"example_selector_uri evaluation_traffic {URLS}"),
        ("federated_learning.evaluation", "source_training_population source_training_task_id"),
    ],
}


def settings_of(message, prefix=""):
    for field in message.fields:
        name = prefix + field.name
        yield from settings_of(field.message_type, f"{name}.") if field.message_type else [name]


def key_of(settings, target="nvflare"):
    config = text_format.Parse(BASE, task_builder.TaskConfig())
    for path, value in settings.items():
        *blocks, name = path.split(".")
        if blocks[-1:] == ["outputs"]:
            config.model.ClearField("loss")
            block = config.model.outputs[0] if config.model.outputs else config.model.outputs.add()
        elif blocks[-1:] == ["sites"]:
            sites = config.differential_privacy.sites
            block = sites[0] if sites else sites.add()
        else:
            block = functools.reduce(getattr, blocks, config)
        block.ClearField(name)
        text_format.Merge(f"{name}: {value}", block)
    options = task_builder.Options(targets=[target], skip_dp_check=True)
    task = run_front_end(config, options, None, None).resolution.task
    return task.population_name, identity(task, {}, None), job_rules(task).noise


def test_each_setting_is_decisive_or_declared_harmless():
    blocks = (each for group in HARMLESS.values() for each in group)
    harmless = [f"{block}.{name}".lstrip(".") for block, names in blocks for name in names.split()]
    assert sorted([*DECISIVE, SECURE, *OF_COLUMNS, *harmless]) == sorted(
        settings_of(task_builder.TaskConfig.DESCRIPTOR)
    )


def test_a_keyholder_makes_another_task(tmp_path):
    keys = [f'"{task_builder.Keyholder.init(tmp_path / name).public_keys}"' for name in "ab"]
    assert len({str(key_of(each, "edge")) for each in ({}, {SECURE: keys[0]}, {SECURE: keys[1]})}) == 3


@pytest.mark.parametrize("setting", DECISIVE)
def test_a_decisive_setting_makes_another_task(setting):
    value, beside = DECISIVE[setting]
    assert key_of(beside | {setting: value}) != key_of(beside)
