"""Specs that are valid, and do not mean what their writer thinks."""

import json
import re

import numpy as np
import pytest
from google.protobuf import json_format, text_format

import task_builder
from task_builder.runtime.round.participation import Attendance, Limits
from tests.spec.text.diagnosing import CLEAN, diagnostics_of, edited


def with_population(privacy, separation=10):
    changes = ("sampling: NONE", f"sampling: NONE {privacy}"), ("separation: 10", f"separation: {separation}")
    return edited(*changes)


def rounds_played(population, limits, invited, goal=1000, rounds=100):
    attendance = Attendance.empty(population)
    for done in range(rounds):
        free = attendance.in_turn(limits.free(attendance, done + 1))
        if len(free) < goal:
            return done
        attendance = attendance.after(done + 1, np.array(free[:invited]))
    return rounds


@pytest.mark.parametrize(
    ("target", "separation", "cap", "needed"),
    [
        ("nvflare", 10, 0, 10_000),
        ("nvflare", 500, 0, 100_000),
        ("nvflare", 10, 3, 33_334),
        ("edge", 10, 0, 12_700),
        ("edge", 500, 0, 129_700),
        ("edge", 10, 3, 43_234),
        ("tff,odp,nvflare", 10, 0, 12_700),
    ],
)
def test_a_population_that_cannot_fill_the_rounds_is_refused_with_the_numbers(
    target, separation, cap, needed
):
    def check(size):
        capped = f"max_participations: {cap}" if cap else ""
        text = with_population(f"population_size: {size} {capped}", separation)
        task_builder.check(
            text_format.Parse(text, task_builder.TaskConfig()), task_builder.Options(targets=target)
        )

    with pytest.raises(
        task_builder.InputError, match=f"error: .*population_size.*cannot fill.*need {needed:,}"
    ):
        check(needed - 1)
    check(needed)
    limits, invited = Limits(separation, cap or None), 1000 if target == "nvflare" else 1300
    assert rounds_played(needed - 1, limits, invited) < rounds_played(needed, limits, invited) == 100


def test_evaluations_that_their_cap_leaves_short_are_refused():
    text = with_population("population_size: 13000").replace(
        "report_goal: 50", "report_goal: 500 max_participations: 2"
    )
    (found,) = diagnostics_of(text)
    assert found.severity == "error" and "cannot fill 100 evaluations" in found.message


def test_an_assumed_population_is_called_so():
    (found,) = diagnostics_of(edited(("report_goal: 1000", "report_goal: 400000")))
    assert found.severity == "warning"
    assert re.search("assumed to be 3,000,000.*520,000 are invited.*need 5,080,000", found.message)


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
    found, *_ = diagnostics_of(json.dumps(document, indent=1), "spec.json")
    assert (found.severity, found.field) == ("warning", path)
    assert found.message.startswith(f"{path} is null") and found.message.endswith(outcome)
    assert f'"{name}": null' in found.location.source_line
