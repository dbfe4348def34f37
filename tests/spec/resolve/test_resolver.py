import dataclasses
import pathlib
import subprocess
import sys

import pytest

from task_builder.privacy.mechanisms import Mechanism
from task_builder.privacy.plan import Sampling
from task_builder.privacy.server_steps import Decay, Schedule
from task_builder.proto.spec_pb2 import DifferentialPrivacy
from task_builder.spec.catalog import OPTIMIZERS
from task_builder.spec.resolve.limits import MAX_ENTRIES
from task_builder.spec.resolve.options import ResolveOptions
from task_builder.spec.resolve.resolver import resolve
from task_builder.spec.task import Algorithm, Cohort, Mode, Optimizer
from task_builder.spec.text.reading import parse_spec, read_spec, spec_from_message
from task_builder.spec.text.spec import format_spec
from task_builder.support.diagnostics import InputError
from tests.outside import SHARED
from tests.spec.text.diagnosing import CLEAN, FOLDER, diagnostics_of, edited, resolved

REPOSITORY = pathlib.Path(__file__).parents[3]
ODP_CONFIGS = SHARED / "odp-sample" / "configs"
needs_odp = pytest.mark.skipif(
    not ODP_CONFIGS.is_dir(), reason="ODP's sample specs are not beside the checkout"
)
ODPS_OWN = DifferentialPrivacy(sampling="POISSON", population_size=3_000_000, exact_metrics=True)
EVAL_ONLY = [
    ("TRAINING_AND_EVAL", "EVAL_ONLY"),
    ("report_goal: 50", "report_goal: 50 source_training_task_id: 7"),
]
TRAINING_ONLY = ("TRAINING_AND_EVAL", "TRAINING_ONLY")
EVERY_ROUND = ("separation: 10", "separation: 1")


def process(fields):
    return "type: FED_AVG", fields


def privacy(fields):
    return "sampling: NONE", fields


def summary(diagnostics):
    """Less the warning of unreadable metrics, which any change to the noise can bring."""
    kept = (each for each in diagnostics if "useless" not in each.message)
    return [f"{each.severity} {each.field.rpartition('.')[2]}" for each in kept]


def test_the_defaults():
    task = resolved("""
        population_name: "p"
        policies { model_release_policy { num_max_training_rounds: 10 } }
        federated_learning { learning_process { runtime_config { report_goal: 100 } } }
        differential_privacy { clip_norm: 1  noise_multiplier: 2 }
    """).task
    training, plan = task.training, task.training.privacy
    assert (task.mode, task.batch_size, task.max_batches, task.evaluation) == (
        Mode.TRAINING_ONLY,
        3,
        None,
        None,
    )
    assert (training.algorithm, training.client_epochs, training.schedule) == (
        Algorithm.FED_AVG,
        1,
        Schedule(),
    )
    assert training.client_optimizer == Optimizer("SGD", 0.1, {"momentum": 0})
    assert training.server_optimizer == Optimizer("SGD", 1.0, {"momentum": 0})
    assert training.cohort == Cohort(100, 130, "")
    assert (plan.mechanism, plan.sampling) == (Mechanism.FIXED_GAUSSIAN, Sampling.NONE)
    assert (plan.request.target_epsilon, plan.request.delta) == (10, 1 / 3_000_000)
    assert (plan.request.metrics.share, plan.request.population_size) == (0.1, None)


def test_a_recipe_reaches_the_task():
    recipe = """
        type: FED_PROX  proximal_strength: 0.01  client_momentum: 0.5  client_epochs: 2
        server_optimizer: ADAMW  server_learning_rate: 3  server_optimizer_parameters { beta_1: 0 }
        server_learning_rate_schedule { warmup_rounds: 10  decay: EXPONENTIAL }
    """
    resolution = resolved(edited(process(recipe)))
    training = resolution.task.training
    assert resolution.warnings == ()
    assert (training.algorithm, training.proximal_strength, training.client_epochs) == (
        Algorithm.FED_PROX,
        0.01,
        2,
    )
    assert training.client_optimizer == Optimizer("SGD", 0.05, {"momentum": 0.5})
    assert training.server_optimizer == Optimizer("ADAMW", 3, {**OPTIMIZERS["ADAMW"].defaults, "beta_1": 0})
    assert training.schedule == Schedule(10, Decay.EXPONENTIAL, 90, 0.1)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_gets_its_defaults(name):
    training = resolved(edited(process(f"client_optimizer: {name} server_optimizer: {name}"))).task.training
    assert training.client_optimizer.parameters == OPTIMIZERS[name].defaults
    assert training.server_optimizer.parameters == OPTIMIZERS[name].defaults


@pytest.mark.parametrize(
    ("goal", "rate", "most"), [(100, 0.15, 115), (2, 0.3, 2), (100, 1e-9, 100), (7, 1, 14)]
)
def test_the_cohort_is_sized_in_decimal_arithmetic(goal, rate, most):
    text = edited(("report_goal: 1000", f"report_goal: {goal} over_selection_rate: {rate}"))
    assert resolved(text).task.training.cohort.max_aggregation_size == most


@pytest.mark.parametrize(
    ("traffic", "weight"),
    [(0.2, 25), (0.6, 150), (0.95, 1900), (0.01, 1), (0, 0), (0.999, 10_000), (1, 10_000)],
)
def test_the_traffic_weight_is_exact(traffic, weight):
    resolution = resolved(edited(("0.2", str(traffic))))
    assert resolution.task.evaluation.traffic_weight == weight


def test_an_hourly_selector():
    text = edited(("report_goal: 50", 'report_goal: 50 checkpoint_selector: "every_6_hours"'))
    evaluation = resolved(text).task.evaluation
    assert (evaluation.every_rounds, evaluation.every_hours) == (None, 6)


def test_metrics_count_once_and_an_unknown_one_is_only_rejected():
    resolution = resolved(edited(process('metrics { name: "AUC_ROC" } metrics { name: "precison" }')))
    assert [metric.name for metric in resolution.task.metrics] == ["auc-roc", "binary_accuracy"]
    assert "precision" in resolution.task.unknown_metrics["precison"]
    assert summary(resolution.warnings) == ["warning name"]


@pytest.mark.parametrize(
    ("changes", "options", "expected"),
    [
        ([process('metrics { name: "recall" parameter: "colour=red" }')], {}, ["error parameter"]),
        ([process("metrics {}")], {}, ["error name"]),
        ([process('metrics { name: "mean" }' * MAX_ENTRIES["metrics"])], {}, ["error metrics"]),
        ([process("type: FED_PROXX proximal_strength: 1")], {}, ["error type"]),
        (
            [process("server_optimizer: ADAMM server_optimizer_parameters { beta_1: 0.5 }")],
            {},
            ["error server_optimizer"],
        ),
        ([privacy("type: ADAPTIV"), ("clip_norm", "init_clip_norm")], {}, ["error type"]),
        ([privacy("sampling: NONE population_size: 1000"), EVERY_ROUND], {}, []),
        ([privacy("sampling: NONE population_size: 999")], {}, ["error report_goal"]),
        ([privacy("sampling: POISSON population_size: 1000"), EVERY_ROUND], {}, ["warning report_goal"]),
        ([privacy("sampling: POISSON noise_multiplier: 2")], {}, ["error population_size"]),
        (
            [("dp_target_epsilon: 8", "dp_delta: 1e-5")],
            {},
            ["warning dp_delta"],
        ),
        ([("1000", "2900000")], {}, ["warning population_size"]),
        (
            [privacy("sampling: NONE noise_multiplier: 0.1")],
            {"skip_dp_check": True},
            ["warning noise_multiplier"],
        ),
        ([("clip_norm: 0.5", "")], {"skip_dp_aggregator": True}, ["warning differential_privacy"]),
        (
            [privacy("release_only_noised_values: true")],
            {"skip_dp_aggregator": True},
            ["warning differential_privacy", "error release_only_noised_values"],
        ),
        (
            [("metrics_share: 0.5", "release_only_noised_values: true"), TRAINING_ONLY],
            {},
            ["warning metrics", "warning evaluation"],
        ),
        ([], {"build_artifact_only": True}, ["error artifact_building", "error artifact_building"]),
        (
            [process('artifact_building { plan_url: "a" client_plan_url: "a" }'), TRAINING_ONLY],
            {"build_artifact_only": True},
            ["error checkpoint_url", "error client_plan_url", "warning evaluation"],
        ),
        ([*EVAL_ONLY, ("clip_norm: 0.5", "clip_norm: -1")], {}, ["error clip_norm"]),
        (
            [*EVAL_ONLY, privacy("type: BLT"), ("separation: 10", "separation: 0")],
            {},
            ["warning differential_privacy"],
        ),
        ([], {"population_name": "a/b"}, ["error "]),
    ],
)
def test_fields_are_checked_against_each_other(changes, options, expected):
    assert summary(diagnostics_of(edited(*changes), **options)) == expected


@pytest.mark.parametrize(
    "name", [".", "..", "-a", "a/b", "a\\\\b", "a?b", "a%2f", "a:b", "é", "a" * 129, "a\\n"]
)
def test_an_unsafe_population_name_is_refused(name):
    assert summary(diagnostics_of(edited(("keyboard.en-US_v2", name)))) == ["error population_name"]


def test_flags_replace_the_name_and_the_model():
    text = edited(('population_name: "keyboard.en-US_v2"', ""))
    task = resolved(text, population_name="other", saved_model="m").task
    assert (task.population_name, task.evaluation.source_population) == ("other", "other")
    assert task.model.path == pathlib.Path.cwd() / "m"


@pytest.mark.parametrize(
    ("folder", "path", "joined"),
    [
        (pathlib.Path("/specs"), "m.keras", pathlib.Path("/specs/m.keras")),
        (pathlib.Path("/specs"), "/m.keras", pathlib.Path("/m.keras")),
        (pathlib.Path("/specs"), "gs://b/m", "gs://b/m"),
        ("gs://b/specs", "../m", "gs://b/m"),
    ],
)
def test_the_model_is_found_from_the_specs_folder(folder, path, joined):
    spec = parse_spec(edited(("model.keras", path)).encode(), "s", folder)
    assert resolve(spec, ResolveOptions()).task.model.path == joined


def test_eval_only_keeps_the_training_only_if_it_is_described_in_full():
    full = resolved(edited(*EVAL_ONLY, privacy("sampling: NONE noise_multiplier: 0.01")))
    assert full.task.training.privacy and full.task.built_training is None
    assert summary(full.warnings) == []
    assert resolved(edited(*EVAL_ONLY, ("clip_norm: 0.5", ""))).task.training is None


def test_parse_range_and_budget_errors_come_in_one_run():
    text = edited(
        ("mode:", "use_dfa: true\nmode:"), ("0.05", "-1"), privacy("sampling: NONE noise_multiplier: 0.1")
    )
    with pytest.raises(InputError) as failure:
        resolve(parse_spec(text.encode(), "s", FOLDER), ResolveOptions())
    expected = ["error use_dfa", "error client_learning_rate", "error noise_multiplier"]
    assert summary(failure.value.diagnostics) == expected


@pytest.mark.parametrize(
    ("changes", "options"),
    [
        ([], {"population_name": "other", "saved_model": "m"}),
        ([privacy("")], {}),
        ([privacy("type: AUTO")], {}),
        ([privacy("type: BLT sampling: POISSON")], {}),
        ([privacy("type: ADAPTIVE_TREE")], {}),
        ([process('type: FED_SGD metrics { name: "typo" } metrics { name: "auc_roc" }'), TRAINING_ONLY], {}),
        ([process("server_optimizer: YOGI server_learning_rate_schedule { decay: COSINE }")], {}),
        ([privacy("sampling: NONE noise_multiplier: 1e-9")], {"skip_dp_check": True}),
        ([], {"skip_dp_aggregator": True}),
        (EVAL_ONLY, {}),
        ([*EVAL_ONLY, ("clip_norm: 0.5", "")], {}),
    ],
)
def test_the_resolved_spec_resolves_to_the_same_task(changes, options):
    first = resolved(edited(*changes), **options)
    flags = ResolveOptions(**{name: value for name, value in options.items() if name.startswith("skip")})
    again = resolve(parse_spec(format_spec(first.config, first.notes).encode(), "s", "/elsewhere"), flags)
    assert (again.task, again.config) == (first.task, first.config)
    lasting = [warning for warning in first.warnings if "is ignored" not in warning.message]
    assert summary(again.warnings) == summary(lasting)


def test_the_resolved_spec_states_the_noise_and_what_it_rests_on():
    resolution = resolved(edited(privacy(""), ("metrics_share: 0.5", "")))
    text = format_spec(resolution.config, resolution.notes)
    for line in (
        f"noise_multiplier: {resolution.task.privacy.noise_multiplier}",
        "sampling: NONE",
        "metrics_share: 0.1",
    ):
        assert f"  {line}\n" in text
    assert "population_size" not in text


def test_resolving_changes_neither_the_message_nor_the_spec():
    config = parse_spec(CLEAN.encode(), "s", FOLDER).config
    before = config.SerializeToString()
    spec = spec_from_message(config)
    resolve(spec, ResolveOptions(population_name="other"))
    assert config.SerializeToString() == spec.config.SerializeToString() == before
    with pytest.raises(dataclasses.FrozenInstanceError):
        spec.name = "other"


def test_syntax_errors_import_nothing_heavy():
    script = """
import sys
from task_builder.support.diagnostics import InputError
from task_builder.spec.resolve.resolver import ResolveOptions, resolve
from task_builder.spec.text.reading import read_spec
try:
    resolve(read_spec(sys.argv[1]), ResolveOptions())
except InputError:
    print(sorted({"numpy", "scipy", "tensorflow"} & set(sys.modules)))
"""
    spec = FOLDER / "bad" / "missing_last_brace.textproto"
    assert subprocess.check_output([sys.executable, "-c", script, spec], text=True) == "[]\n"


@needs_odp
@pytest.mark.parametrize("suffix", ["", "_build_artifact_only"])
def test_odps_keras_specs_resolve_unchanged(suffix):
    spec = read_spec(ODP_CONFIGS / f"keras_task_config{suffix}.pbtxt")
    resolution = resolve(spec, ResolveOptions(build_artifact_only=bool(suffix)))
    assert resolution.warnings == () and resolution.task.privacy.sampling is Sampling.NONE

    spec.config.differential_privacy.MergeFrom(ODPS_OWN)
    assert round(resolve(spec, ResolveOptions()).task.privacy.noise_multiplier, 6) == 0.222005


@needs_odp
def test_odps_mnist_spec_is_over_budget():
    spec = read_spec(ODP_CONFIGS / "mnist_cnn_task_config.pbtxt")
    spec.config.differential_privacy.MergeFrom(ODPS_OWN)
    with pytest.raises(
        InputError, match=r":43:5: error: differential_privacy.noise_multiplier gives ε = 66\."
    ):
        resolve(spec, ResolveOptions())


@pytest.mark.parametrize("setting", ["clip_norm: 1e-25", "type: ADAPTIVE_GAUSSIAN init_clip_norm: 1e-25"])
def test_a_clip_norm_that_float32_cannot_measure_is_refused(setting):
    with pytest.raises(InputError, match=r"clip_norm is 1e-25(?s:.*)from 1e-12 to"):
        resolved(edited(("clip_norm: 0.5", setting)))
