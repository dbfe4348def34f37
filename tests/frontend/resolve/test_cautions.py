"""Specs that are valid, and do not mean what their writer thinks."""

import json
import re

import numpy as np
import pytest
from google.protobuf import json_format, text_format

import task_builder
from task_builder.runtime.participation import Attendance, Limits
from tests.frontend.spec.diagnosing import CLEAN, diagnostics_of, edited


def with_population(privacy, separation=10):
    changes = ("sampling: NONE", f"sampling: NONE {privacy}"), ("separation: 10", f"separation: {separation}")
    return edited(*changes)


def rounds_played(population, limits, goal=1000, rounds=100):
    attendance = Attendance.empty(population)
    for done in range(rounds):
        free = attendance.in_turn(limits.free(attendance, done + 1))
        if len(free) < goal:
            return done
        attendance = attendance.after(done + 1, np.array(free[:goal]))
    return rounds


@pytest.mark.parametrize(
    ("population", "separation", "cap", "needed"),
    [
        (9_999, 10, 0, 10_000),
        (40_500, 500, 0, 100_000),
        (33_333, 10, 3, 33_334),
        (12_500, 10, 3, 33_334),
        (4_000, 10, 3, 33_334),
    ],
)
def test_a_population_that_cannot_fill_the_rounds_is_given_the_numbers(population, separation, cap, needed):
    def warnings(size):
        capped = f"max_participations: {cap}" if cap else ""
        return diagnostics_of(with_population(f"population_size: {size} {capped}", separation))

    limits = Limits(separation, cap or None)
    (found,) = warnings(population)
    assert f"at most {rounds_played(population, limits)} of the 100 rounds" in found.message
    assert f"needs {needed:,}" in found.message and "population_size" in found.location.source_line
    assert not warnings(needed) and rounds_played(needed, limits) == 100


@pytest.mark.parametrize("targets", ["tff", "odp", "nvflare", "tff,odp,nvflare"])
def test_every_target_says_so_once(targets):
    spec = text_format.Parse(with_population("population_size: 9999"), task_builder.TaskConfig())
    (found,) = task_builder.check(spec, task_builder.Options(targets=targets)).diagnostics
    assert "needs 10,000" in found.message
    with pytest.raises(task_builder.InputError, match="needs 10,000"):
        task_builder.check(spec, task_builder.Options(targets=targets, strict=True))


def test_an_assumed_population_is_called_so():
    (found,) = diagnostics_of(edited(("report_goal: 1000", "report_goal: 400000")))
    assert re.search("assumed to be 3,000,000.* 7 of the 100 rounds.*needs 4,000,000", found.message)


@pytest.mark.parametrize(
    ("path", "outcome"),
    [
        ("policies.model_release_policy.dp_target_epsilon", "so it becomes 10"),
        ("policies.model_release_policy.dp_delta", "so it becomes 3.3333333333333335e-07"),
        ("policies.min_separation_policy", "means unset"),
        ("differential_privacy.type", "so it becomes FIXED_GAUSSIAN"),
        ("differential_privacy.noise_multiplier", "means unset"),
        ("differential_privacy.population_size", "means unset"),
    ],
)
def test_a_null_in_a_privacy_field_is_pointed_at(path, outcome):
    config = text_format.Parse(CLEAN, task_builder.TaskConfig())
    document = block = json_format.MessageToDict(config, preserving_proto_field_name=True)
    *blocks, name = path.split(".")
    for each in blocks:
        block = block[each]
    block[name] = None
    (found,) = diagnostics_of(json.dumps(document, indent=1), "spec.json")
    assert (found.severity, found.field) == ("warning", path)
    assert found.message.startswith(f"{path} is null") and found.message.endswith(outcome)
    assert f'"{name}": null' in found.location.source_line
