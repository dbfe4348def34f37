"""The simulator invites as the servers do, and can play dropouts."""

import numpy as np
import pytest

import task_builder
from task_builder import InputError, SimulationOptions
from task_builder.runtime.round.checkpoints import decode_checkpoint
from tests import builds
from tests.local import runs

pytestmark = pytest.mark.slow
GOAL, INVITED, CLIENTS = 10, 15, 40
_, USUAL, _ = builds.make_clients()


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    cohort = f"report_goal: {GOAL} over_selection_rate: 0.5"
    more = f"""federated_learning {{ evaluation {{ {cohort} }} }} policies {{
        min_separation_policy {{ minimum_separation: 2 }} data_availability_policy {{ min_example_count: 4 }}
        model_release_policy {{ num_max_training_rounds: 30 }} }}"""
    spec = builds.make_spec(process=f"runtime_config {{ {cohort} }}", more=more)
    return builds.build(tmp_path_factory.mktemp("task") / "bundle", spec, targets=["tff"])


def simulate(bundle, folder, clients=(USUAL,) * CLIENTS, **options):
    folder.mkdir(exist_ok=True)
    data = runs.write_clients(folder / "data.npz", clients)
    return task_builder.simulate(bundle, data, SimulationOptions(seed=1, run_dir=folder / "run", **options))


def attendance(run):
    state = decode_checkpoint(run.checkpoint.read_bytes())
    (joined,) = (value for name, value in state.items() if name.endswith("joined"))
    return joined.tolist()


def test_a_client_with_too_few_examples_is_invited_and_not_replaced(bundle, tmp_path):
    usual = simulate(bundle, tmp_path / "usual", rounds=1)
    odd_one = sorted(range(CLIENTS), key=str)[attendance(usual).index(1)]
    clients = [tuple(part[:3] for part in USUAL) if n == odd_one else USUAL for n in range(CLIENTS)]
    odd = simulate(bundle, tmp_path / "odd", clients, rounds=1)
    assert attendance(odd) == attendance(usual) and runs.values(odd, "train/clients") == [GOAL - 1]
    moved = np.linalg.norm(runs.weights(usual.checkpoint) - runs.weights(odd.checkpoint))
    assert 0.1 * builds.CLIP < moved * GOAL / builds.SERVER_RATE <= builds.CLIP
    assert any("fewer than min_example_count (4)" in each for each in odd.caveats)


def test_with_dropouts_it_over_selects_and_those_who_drop_out_rest_too(bundle, tmp_path):
    none = simulate(bundle, tmp_path / "none", dropouts=0, rounds=2)
    assert runs.values(none, "train/clients") == runs.values(none, "eval/clients") == [INVITED] * 2
    some = simulate(bundle, tmp_path / "some", dropouts=0.4)
    assert sum(attendance(some)) == 30 * INVITED
    for phase in ("train", "eval"):
        assert np.mean(runs.values(some, f"{phase}/clients")) == pytest.approx(0.6 * INVITED, abs=1.2)
    with pytest.raises(InputError, match="--dropouts"):
        simulate(bundle, tmp_path / "some")


@pytest.mark.parametrize("share", [-0.1, 30, float("nan"), "0.3"])
def test_a_bad_share_is_refused(share):
    with pytest.raises(InputError, match="give a share from 0 to"):
        SimulationOptions(dropouts=share)
