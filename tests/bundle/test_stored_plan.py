import dataclasses
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from task_builder.api.check import Options, run_front_end
from task_builder.bundle import layout
from task_builder.bundle.contents import read_round
from task_builder.bundle.reading import read_plan
from task_builder.privacy.plan import PrivacyPlan
from task_builder.privacy.server_steps import ServerSteps
from task_builder.runtime.accounting.cost import Cost, Sampled
from task_builder.runtime.stored import from_plain, to_plain
from tests import builds

NOISE = "noise_multiplier: 9 metrics_share: 0.2"
NUMBERS = st.floats(0, 1e9)


def plan_of(spec):
    return run_front_end(
        spec, Options(targets=["tff"], skip_dp_check=True), None, None
    ).resolution.task.privacy


def through_json(kind, value):
    return from_plain(kind, json.loads(json.dumps(to_plain(value))))


@pytest.mark.parametrize("mechanism", builds.MECHANISMS)
def test_each_mechanism_s_plan_comes_back_whole(mechanism):
    count = "clipped_count_stddev: 9" if mechanism.startswith("ADAPTIVE") else ""
    plan = plan_of(builds.make_spec(mechanism, privacy=f"{NOISE} {count}"))
    assert through_json(PrivacyPlan, plan) == plan


@settings(derandomize=True)
@given(st.builds(Cost, NUMBERS, st.lists(st.builds(Sampled, NUMBERS, NUMBERS, st.integers(1))).map(tuple)))
def test_a_cost_comes_back_whole(cost):
    assert through_json(Cost, cost) == cost and all(
        isinstance(s, Sampled) for s in through_json(Cost, cost).sampled
    )


def test_a_bundle_has_the_plan_and_the_ports_that_it_was_built_with(tmp_path):
    spec = builds.make_spec(
        "BLT", process="server_momentum: 0.9", privacy=f"{NOISE} noise_tuned_for: FINAL_MODEL"
    )
    bundle = builds.build(tmp_path, spec, targets=["tff"])
    plan = read_plan(bundle)
    assert plan == plan_of(spec) and plan.request.fitted_to.momentum == pytest.approx(0.9)
    assert len(json.loads((tmp_path / "rounds/training/round.json").read_bytes())["released"]) == 1
    assert len(read_round(bundle, layout.TRAINING).released) == 1

    # Without the file, the report gives all that ε rests on, and not what the noise was fitted to.
    files = {name: each for name, each in bundle.manifest.files.items() if name != layout.PRIVACY_PLAN}
    older = read_plan(dataclasses.replace(bundle, manifest=dataclasses.replace(bundle.manifest, files=files)))
    assert dataclasses.replace(older, request=plan.request) == plan and older.request.server == ServerSteps()
