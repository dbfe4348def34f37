"""The wire format is ODP's, and the manual and the limits cover the whole schema."""

import pathlib
import struct

from google.protobuf import text_format

from task_builder.proto import spec_pb2
from task_builder.spec.resolve.limits import RANGES
from task_builder.spec.text.scalars import enum_names
from task_builder.spec.text.schema import all_fields

MANUAL = pathlib.Path(__file__).parents[3] / "docs" / "spec.md"


def encode(*values):
    """A message whose fields are numbered 1, 2, 3 and so on, encoded without protobuf."""
    data = b""
    for number, value in enumerate(values, start=1):
        if isinstance(value, int):
            data += bytes([number << 3, value])
        elif isinstance(value, float):
            data += bytes([number << 3 | 1]) + struct.pack("<d", value)
        else:
            body = value.encode() if isinstance(value, str) else value
            length = [len(body)] if len(body) < 128 else [len(body) % 128 + 128, len(body) // 128]
            data += bytes([number << 3 | 2, *length]) + body
    return data


def test_every_odp_field_has_its_number_and_type():
    policies = encode(encode(11, 12), encode(13), encode(1.5, 2.5, 14), encode(15, 16))
    process = encode(2, 1, 3.5, 2, 4.5, encode(17, 5.5, "c"), encode("d", "e"), encode("f", "g", "h"))
    evaluation = encode("i", "j", 6.5, 18, 7.5, "k", encode("l", "m", "n"), 19)
    data = encode(3, "a", "b", policies, encode(process, evaluation), encode(4, 8.5, 9.5, 10.5), 1)
    text = """
        mode: EVAL_ONLY  population_name: "a"  label_name: "b"  use_daf: true
        policies {
          min_separation_policy { current_index: 11  minimum_separation: 12 }
          data_availability_policy { min_example_count: 13 }
          model_release_policy { dp_target_epsilon: 1.5  dp_delta: 2.5  num_max_training_rounds: 14 }
          dataset_policy { batch_size: 15  max_training_batches_per_client: 16 }
        }
        federated_learning {
          learning_process {
            type: FED_SGD  client_optimizer: SGD  client_learning_rate: 3.5
            server_optimizer: ADAM  server_learning_rate: 4.5
            runtime_config { report_goal: 17  over_selection_rate: 5.5  example_selector_uri: "c" }
            metrics { name: "d"  parameter: "e" }
            artifact_building { plan_url: "f"  client_plan_url: "g"  checkpoint_url: "h" }
          }
          evaluation {
            source_training_population: "i"  checkpoint_selector: "j"  evaluation_traffic: 6.5
            report_goal: 18  over_selection_rate: 7.5  example_selector_uri: "k"
            artifact_building { plan_url: "l"  client_plan_url: "m"  checkpoint_url: "n" }
            source_training_task_id: 19
          }
        }
        differential_privacy {
          type: ADAPTIVE_TREE  noise_multiplier: 8.5  clip_norm: 9.5  init_clip_norm: 10.5
        }
    """
    config = text_format.Parse(text, spec_pb2.TaskConfig())
    assert config.SerializeToString() == data
    assert spec_pb2.TaskConfig.FromString(data) == config
    # The text above sets every ODP field, so any other is ours.
    odp_paths = [path for path, field in all_fields().items() if field.number < 100]
    assert len(odp_paths) == text.count(":") + text.count("{")


def test_odp_enum_values_have_their_numbers():
    odp = {
        spec_pb2.TaskMode: "TRAINING_ONLY TRAINING_AND_EVAL EVAL_ONLY",
        spec_pb2.LearningAlgo: "FED_AVG FED_SGD",
        spec_pb2.Optimizer: "SGD ADAM",
        spec_pb2.DpAggregator: "FIXED_GAUSSIAN TREE_AGGREGATION ADAPTIVE_GAUSSIAN ADAPTIVE_TREE",
    }
    for wrapper, names in odp.items():
        below_100 = {number: name for name, number in wrapper.Enum.items() if number < 100}
        assert below_100 == dict(enumerate(["UNKNOWN", *names.split()]))


def numeric_fields():
    fields = all_fields().values()
    return [
        field for field in fields if field.type in (field.TYPE_DOUBLE, field.TYPE_INT32, field.TYPE_INT64)
    ]


def test_every_number_has_a_range():
    assert {field.name for field in numeric_fields()} == set(RANGES)


def test_the_manual_names_every_field_and_enum_value():
    manual = MANUAL.read_text(encoding="utf-8")
    for field in all_fields().values():
        for name in [field.name, *(enum_names(field.enum_type) if field.enum_type else [])]:
            assert f"`{name}`" in manual


def test_the_manual_gives_every_range():
    rows = MANUAL.read_text(encoding="utf-8").splitlines()
    for name, allowed in RANGES.items():
        span = str(allowed).removeprefix("from ")
        assert any(row.startswith(f"| `{name}`") and f"| {span} |" in row for row in rows), name
