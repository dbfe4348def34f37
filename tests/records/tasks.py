"""Small tasks with record-level privacy."""

from google.protobuf import text_format

import task_builder
from tests import builds

CLIP, RATE = 0.4, 0.3
_SPEC = f"""
population_name: "records"
targets: ["nvflare"]
model {{ loss: "sparse_categorical_crossentropy" from_logits: true  adapted_to_public_data: true }}
policies {{
  model_release_policy {{ num_max_training_rounds: 3  dp_target_epsilon: 2  dp_delta: 1e-5 }}
  dataset_policy {{ batch_size: 8  max_training_batches_per_client: 2 }}
}}
federated_learning {{ learning_process {{ client_learning_rate: {RATE}  runtime_config {{ report_goal: 3 }} }} }}
differential_privacy {{ unit: RECORD  records_per_site: 8  clip_norm: {CLIP} }}
"""
NOISE_OFF = "differential_privacy { noise_multiplier: 1e-9 }"
ONE_STEP = "policies { dataset_policy { max_training_batches_per_client: 1 } }"
METRICS = """
mode: TRAINING_AND_EVAL
federated_learning {
  learning_process { metrics { name: "sparse_categorical_accuracy" } }
  evaluation { report_goal: 3  evaluation_traffic: 0.2 }
}
differential_privacy { metrics_share: 0.2 }
"""


def spec(*more):
    """Unless told otherwise, every step takes every record."""
    return text_format.Merge(" ".join(more), text_format.Parse(_SPEC, task_builder.TaskConfig()))


def build(folder, *more, model=None):
    return builds.build(folder / "bundle", spec(*more), model)


def by_person(*more, sites=None):
    """Every step takes each of eight people, with all their rows. `sites` are sizes by name."""
    listed = " ".join(f'sites {{ name: "{name}" size: {size} }}' for name, size in (sites or {}).items())
    sizes = f"records_per_site: 0 {listed or 'persons_per_site: 8'}"
    privacy = (
        f"differential_privacy {{ unit: PERSON sites_per_person: 1 max_examples_per_person: 1000 {sizes} }}"
    )
    return " ".join([privacy, 'data { person_column: "patient" }', *more])
