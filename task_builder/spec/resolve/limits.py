"""What each field may hold, whatever the rest of the spec says."""

import dataclasses
import unicodedata
from collections.abc import Iterator, Mapping
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from task_builder.privacy.plan import LEAST_CLIP_NORM
from task_builder.spec.text.scalars import enum_names
from task_builder.spec.text.schema import blocks, is_repeated, join
from task_builder.support.diagnostics import Diagnostic, error, quoted

MAX_ROUNDS = 1_000_000
MAX_BANDS = 1000
MAX_ENTRIES = {
    "sites": 1000,
    "metrics": 256,
    "targets": 16,
    "earlier_tasks": 64,
    "public_data_tasks": 64,
    "outputs": 64,
    "columns": 1000,
    "categories": 10_000,
    "vocabulary": 100_000,
    "band_coefficients": MAX_BANDS,
}
MAX_ENTRIES |= dict.fromkeys(("blt_decays", "blt_scales", "label_shape"), 8)
MAX_ENTRIES |= dict.fromkeys(
    ("class_names", "class_weights", "input_columns", "ignore_columns", "fill_missing"), 100_000
)
MAX_TEXT_LENGTH = 4096
_INT32_MAX = 2**31 - 1


@dataclasses.dataclass(frozen=True)
class Range:
    low: float
    high: float
    note: str = ""

    def __contains__(self, value: float) -> bool:
        return self.low <= value <= self.high  # NaN fails both comparisons.

    def __str__(self) -> str:
        return f"from {shown(self.low)} to {shown(self.high)}"


# The graphs compute in float32, which spans about 1e-38 to 3e38. The margin is for what they multiply by.
POSITIVE = Range(1e-30, 1e30)
_NOT_NEGATIVE = Range(0, POSITIVE.high)
_BELOW_ONE = Range(0, 0.9999999)  # Any closer, and float32 rounds it to 1.
_CLIP_NORM = Range(LEAST_CLIP_NORM, POSITIVE.high)
_ROUNDS = Range(1, MAX_ROUNDS)

# By field name: fields that share a name share a range. Where zero means unset, it is never checked.
RANGES: Mapping[str, Range] = {
    "ignore_class": Range(-(2**24), 2**24),  # A float32 label holds these exactly.
    "class_weights": _NOT_NEGATIVE,
    "outcome_share": Range(1e-6, 0.999999, "0.03 means 3% of the examples"),
    "loss_weight": _NOT_NEGATIVE,
    "label_shape": Range(1, 1_000_000),
    **dict.fromkeys(("min", "max", "mean"), Range(-POSITIVE.high, POSITIVE.high)),
    "deviation": POSITIVE,
    "bins": Range(1, 1000),
    "max_categories": Range(1, 10_000),
    "frequent_words": Range(1, 50_000),
    "sequence_length": Range(1, 4096),
    "longest_word": Range(1, 64),
    "max_prefixes": Range(1, 50_000),
    "max_examples_per_participant": Range(1, 2**24),
    "current_index": Range(0, _INT32_MAX),
    "minimum_separation": Range(0, _INT32_MAX),
    "min_example_count": Range(0, _INT32_MAX),
    "dp_target_epsilon": POSITIVE,
    "dp_total_epsilon": POSITIVE,
    "dp_delta": Range(POSITIVE.low, _BELOW_ONE.high, "it should be at most 1 / population_size"),
    "num_max_training_rounds": _ROUNDS,
    "batch_size": Range(1, _INT32_MAX),
    "max_training_batches_per_client": Range(-1, _INT32_MAX, "-1 means all batches"),
    "client_learning_rate": POSITIVE,
    "server_learning_rate": POSITIVE,
    "proximal_strength": POSITIVE,
    "server_momentum": _BELOW_ONE,
    "client_momentum": _BELOW_ONE,
    "client_epochs": Range(1, 100),
    "beta_1": _BELOW_ONE,
    "beta_2": _BELOW_ONE,
    "epsilon": POSITIVE,
    "weight_decay": _NOT_NEGATIVE,
    "initial_preconditioner_value": _NOT_NEGATIVE,
    "decay": _BELOW_ONE,
    "warmup_rounds": Range(0, MAX_ROUNDS),
    "decay_rounds": _ROUNDS,
    "final_fraction": Range(POSITIVE.low, 1),
    "report_goal": Range(1, 100_000_000),
    "over_selection_rate": Range(0, 10, "0.3 means 30% more devices"),
    "evaluation_traffic": Range(0, 1, "0.2 means 20% of the devices"),
    "source_training_task_id": Range(1, 2**63 - 1),
    "noise_multiplier": POSITIVE,
    "clip_norm": _CLIP_NORM,
    "init_clip_norm": _CLIP_NORM,
    "population_size": Range(2, 10**12),
    "records_per_site": Range(1, _INT32_MAX),
    "persons_per_site": Range(1, _INT32_MAX),
    "size": Range(1, _INT32_MAX),
    "max_examples_per_person": Range(1, 1000),
    "sites_per_person": Range(1, 1000),
    "max_participations": _ROUNDS,
    "clipped_count_stddev": POSITIVE,
    "metrics_share": Range(1e-4, 0.9, "0.05 means 5% of the budget"),
    "metrics_cap": Range(1e-6, 1e12),
    "bands": Range(1, MAX_BANDS),
    "band_coefficients": Range(0, 1),
    "blt_decays": Range(0, 1),
    "blt_scales": Range(0, 1),
}


def shown(value: float | str) -> str:
    """A value as one would write it in a spec."""
    return quoted(value) if isinstance(value, str) else repr(value).removesuffix(".0").replace("e+", "e")


def remove_bad_values(config: Message) -> Iterator[Diagnostic]:
    """Reports each value that is out of range and clears it, so that later steps compute with sound ones."""
    for path, block in blocks(config):
        for field, value in block.ListFields():
            if value == 0 and not field.has_presence:  # Protobuf counts -0.0 as set.
                block.ClearField(field.name)
            elif fault := _fault(field, value):
                name = join(path, field.name)
                yield error(f"{name} {fault[0]}", fault[1], field=name)
                block.ClearField(field.name)


def _fault(field: FieldDescriptor, value: Any) -> tuple[str, str] | None:
    """What is wrong with the value, and the way out."""
    if not is_repeated(field):
        return _fault_of_one(field, value)
    if len(value) > (most := MAX_ENTRIES[field.name]):
        return f"has {len(value)} entries, over the limit of {most}", "remove some"
    return next(filter(None, (_fault_of_one(field, each) for each in value)), None)


def _fault_of_one(field: FieldDescriptor, value: Any) -> tuple[str, str] | None:
    if field.message_type or field.type == field.TYPE_BOOL:
        return None
    if field.enum_type:
        if value in field.enum_type.values_by_number:
            return None
        return (
            f"is {value}, which is not one of its values",
            f"use one of {', '.join(enum_names(field.enum_type))}",
        )
    if isinstance(value, str):
        if len(value) > MAX_TEXT_LENGTH:
            return f"has {len(value)} characters, over the limit of {MAX_TEXT_LENGTH}", "shorten it"
        if any(unicodedata.category(char) == "Cc" for char in value):
            help = "remove it; a backslash starts an escape, so write a path with /"
            return f"is {quoted(value)}, which holds a control character", help
        return None
    allowed = RANGES[field.name]
    if value in allowed:
        return None
    help = "; ".join(filter(None, [f"use a number {allowed}", allowed.note]))
    return f"is {shown(value)}, which is out of range", help
