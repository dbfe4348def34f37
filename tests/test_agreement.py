"""Every algorithm and aggregator gives the same rounds in NumPy, in TFF, in both ODP forms and as lowered graphs."""

import itertools

import numpy as np
import pytest

from task_builder.bundle.contents import initial_weights, read_round
from task_builder.runtime.data import write_records
from task_builder.runtime.round.runner import Runner
from tests import builds, numpy_rounds, outside, tff_executor
from tests.numpy_rounds import flat
from tests.odp_server import OdpTask, weights_in

pytestmark = pytest.mark.slow
ROUNDS = 3
CASES = list(itertools.product(("FED_AVG", "FED_SGD"), builds.MECHANISMS))
CLIENTS = builds.make_clients()
CLIPS = {"FED_AVG": 0.5, "FED_SGD": 0.6}  # Between the clients' norms.

each_case = pytest.mark.parametrize("case", CASES, ids="-".join)
each_form = pytest.mark.parametrize("use_daf", [False, True], ids=["v1", "v2"])


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    def build(algorithm, mechanism, use_daf):
        clip = f"{'init_' * mechanism.startswith('ADAPTIVE')}clip_norm: {CLIPS[algorithm]}"
        spec = builds.make_spec(
            mechanism, process=f"type: {algorithm}", privacy=clip, more=f"use_daf: {use_daf}"
        )
        return builds.build(tmp_path_factory.mktemp("bundle"), spec)

    return {(case, use_daf): build(*case, use_daf) for case in CASES for use_daf in (False, True)}


@pytest.fixture(scope="module")
def from_tff(bundles, tmp_path_factory):
    tasks = {case: (bundles[case, False].path, CLIENTS) for case in CASES}
    return tff_executor.run_processes(tasks, builds.BATCH, ROUNDS, tmp_path_factory.mktemp("tff"))


def by_hand(case):
    # The adaptive tree takes up a new clip only when it restarts.
    recipe = numpy_rounds.Recipe(case[0], clip=CLIPS[case[0]], adaptive=case[1] == "ADAPTIVE_GAUSSIAN")
    return numpy_rounds.train(recipe, CLIENTS)


def assert_metrics(found, expected, prefix=""):
    assert {name: found[prefix + name] for name in expected} == pytest.approx(expected, abs=1e-5)


def examples_for(bundle):
    schema = read_round(bundle, "training").schema
    return [builds.to_examples(schema, client) for client in CLIENTS]


def run_odp(bundle, scratch, **settings):
    """The flat weights and metrics of each round, and the evaluation of the last."""
    training, evaluation = (
        OdpTask(bundle.path / "odp" / phase, scratch) for phase in ("training", "evaluation")
    )
    state, history = training.checkpoint, []
    for _ in range(ROUNDS):
        state, metrics = training.run_round(state, examples_for(bundle), **settings)
        history.append((flat(weights_in(state)), metrics))
    return history, evaluation.run_round(state, examples_for(bundle), **settings)[1]


@each_case
def test_some_updates_are_clipped_and_some_are_not(case):
    ratios = by_hand(case)[0][2]
    assert ratios.min() < 1 < ratios.max()


@each_case
def test_tff_process_matches_numpy(from_tff, case):
    for (weights, metrics), expected in zip(from_tff[case]["rounds"], by_hand(case), strict=True):
        np.testing.assert_allclose(flat(weights), expected[0], atol=1e-5, rtol=0)
        assert_metrics(metrics, expected[1])
    assert_metrics(from_tff[case]["evaluation"], numpy_rounds.evaluate(by_hand(case)[-1][0], CLIENTS))


@each_case
def test_tff_evaluation_leaves_the_state_unchanged(from_tff, case):
    for before, after in zip(*from_tff[case]["states_round_evaluation"], strict=True):
        np.testing.assert_array_equal(before, after)


@each_case
def test_tff_initialize_draws_new_seeds_each_time(from_tff, case):
    states = from_tff[case]["initial_states"]
    seeds = [
        tuple(leaf) for state in states for leaf in state if leaf.dtype == np.int64 and leaf.shape == (2,)
    ]
    sums = (case[1] in builds.MECHANISMS) * (1 + str(case[1]).startswith("ADAPTIVE"))
    assert len(seeds) == len(set(seeds)) == 2 * sums


@each_case
@each_form
def test_odp_plans_match_numpy(bundles, case, use_daf, tmp_path):
    history, evaluation = run_odp(bundles[case, use_daf], tmp_path)
    for (weights, metrics), expected in zip(history, by_hand(case), strict=True):
        np.testing.assert_allclose(weights, expected[0], atol=1e-5, rtol=0)
        assert_metrics(metrics, expected[1], "server/client_work/train/")
    assert_metrics(evaluation, numpy_rounds.evaluate(by_hand(case)[-1][0], CLIENTS), "server/eval/")


@each_case
def test_odp_plan_with_one_layer_of_aggregators_matches_tff(bundles, from_tff, case, tmp_path):
    history, evaluation = run_odp(bundles[case, False], tmp_path, flat=True)
    for (weights, metrics), expected in zip(history, from_tff[case]["rounds"], strict=True):
        np.testing.assert_allclose(weights, flat(expected[0]), atol=1e-5, rtol=0)
        assert_metrics(metrics, expected[1], "server/client_work/train/")
    assert_metrics(evaluation, from_tff[case]["evaluation"], "server/eval/")


@each_case
def test_lowered_graphs_match_numpy(bundles, case):
    bundle = bundles[case, False]
    with Runner(read_round(bundle, "training")) as runner:
        state = runner.initialize(initial_weights(bundle))
        for weights, expected_metrics, _ in by_hand(case):
            uploads = [runner.client(runner.broadcast(state), examples) for examples in examples_for(bundle)]
            state, metrics = runner.finish(state, runner.add_up(uploads))
            found = flat([state[name] for name in initial_weights(bundle)])
            np.testing.assert_allclose(found, weights, atol=1e-5, rtol=0)
            assert_metrics(metrics, expected_metrics, "client_work/train/")


@outside.needs_shared
@each_case
def test_outside_check_runs_the_plans(bundles, case, tmp_path):
    """Each mechanism and each algorithm meets both forms. test_odp_plans_match_numpy has every combination."""
    use_daf = (case[0] == "FED_SGD") != bool(builds.MECHANISMS.index(case[1]) % 2)
    odp_round, bundle = outside.load_odp_round(), bundles[case, use_daf]
    records = [tmp_path / f"{index}.tfrecord" for index in range(len(CLIENTS))]
    for path, examples in zip(records, examples_for(bundle), strict=True):
        write_records(path, examples)

    def files(phase):
        names = ("plan.pb", "client_only_plan.pb", "checkpoint.ckp")
        return [(bundle.path / "odp" / phase / name).read_bytes() for name in names]

    for one_layer in (False,) if use_daf else (False, True):
        *plans, state = files("training")
        for _ in range(ROUNDS):
            state, _ = odp_round.run_round(*plans, state, records, one_layer)
        np.testing.assert_allclose(flat(weights_in(state)), by_hand(case)[-1][0], atol=1e-5, rtol=0)
    _, metrics = odp_round.run_round(*files("evaluation")[:2], state, records)
    assert_metrics(metrics, numpy_rounds.evaluate(by_hand(case)[-1][0], CLIENTS), "server/eval/")
