"""Prints the tables of plans/README.md: the example plans, the mechanisms at equal ε, and secure aggregation."""

import argparse
import itertools
import json
import os
import pathlib
import runpy
import statistics
import tempfile
import time

from google.protobuf import text_format

import task_builder
from task_builder.api.simulate import simulate
from task_builder.local.runs.options import SimulationOptions
from task_builder.runtime.round.kernels import set_tensorflow_defaults
from task_builder.spec.text.reading import read_spec

PLANS = pathlib.Path(__file__).parent.parent / "plans"
# The default noise on the count is too little for so small a goal, and is refused.
_ADAPTING = "clip_norm: 0 init_clip_norm: 0.5 clipped_count_stddev: {count_stddev}"
_TUNED, _SAMPLED = "noise_tuned_for: FINAL_MODEL", "sampling: POISSON population_size: 5000"
MECHANISMS = {
    "`FIXED_GAUSSIAN`": "type: FIXED_GAUSSIAN",
    "`ADAPTIVE_GAUSSIAN`": f"type: ADAPTIVE_GAUSSIAN {_ADAPTING}",
    "`TREE_AGGREGATION`": "type: TREE_AGGREGATION",
    "`ADAPTIVE_TREE`": f"type: ADAPTIVE_TREE {_ADAPTING}",
    "`BLT`": "type: BLT",
    "`BLT`, tuned": f"type: BLT {_TUNED}",
    "`BANDED`": "type: BANDED",
    "`FIXED_GAUSSIAN`, sampled": f"type: FIXED_GAUSSIAN {_SAMPLED}",
    "`BANDED`, sampled": f"type: BANDED {_SAMPLED}",
    "`BANDED`, sampled, tuned": f"type: BANDED {_SAMPLED} {_TUNED}",
}
EPSILONS = (1, 4)
REPORT_GOAL = 100  # At the plan's own 1,000, the noise is too small to tell the mechanisms apart.
SERVER_RATES = (0.03, 0.1, 0.3, 1.0, 3.0)
COHORT = 10
TUNING_SEED, SEEDS = 0, (1, 2, 3, 4, 5)
NO_NOISE = "differential_privacy { noise_multiplier: 1e-9 }"


class Plan:
    """An example plan, with its inputs and its bundles in a scratch folder."""

    def __init__(self, name: str, scratch: pathlib.Path) -> None:
        self._name, self._folder = name, scratch / name
        runpy.run_path(str(PLANS / name / "make_inputs.py"))["make_inputs"](self._folder)

    def build(self, changes: str = "") -> task_builder.Bundle:
        spec = read_spec(PLANS / self._name / "spec.textproto").config
        text_format.Merge(changes, spec)
        rounds = spec.policies.model_release_policy.num_max_training_rounds
        spec.federated_learning.evaluation.checkpoint_selector = f"every_{rounds}_round"
        target = "edge" if spec.differential_privacy.HasField("secure_aggregation") else "tff"
        options = task_builder.Options(targets=[target], skip_dp_check=changes == NO_NOISE)
        model, output_dir = self._folder / "model.keras", tempfile.mkdtemp(dir=self._folder)
        return task_builder.build(spec, options, model=model, output_dir=output_dir)

    def accuracy(self, bundle: task_builder.Bundle, seed: int, evaluated_on: str) -> float:
        """After the last round, in percent. `evaluated_on` is a path under the plan's folder."""
        options = SimulationOptions(
            seed=seed,
            cohort=COHORT,
            eval_data=self._folder / evaluated_on,
            run_dir=tempfile.mkdtemp(dir=self._folder),
        )
        metrics = simulate(bundle, self._folder / "data", options).metrics
        name = "eval/sparse_categorical_accuracy"
        return 100 * metrics.get(f"{name}_exact", metrics[name])[-1][1]

    def held_out(self, bundle: task_builder.Bundle, seeds: tuple[int, ...]) -> str:
        return spread([self.accuracy(bundle, seed, "data/held_out.npz") for seed in seeds])


def compare(plan: Plan, epsilon: float, mechanism: str) -> list[str]:
    """Picks the server's learning rate on the training clients, then measures on held-out data."""
    settings = MECHANISMS[mechanism].format(count_stddev=50 / epsilon)
    separation = 1 if _SAMPLED in settings else 20
    bundles = {
        rate: plan.build(f"""
            policies {{
              min_separation_policy {{ minimum_separation: {separation} }}
              model_release_policy {{ dp_target_epsilon: {epsilon} }}
            }}
            federated_learning {{
              learning_process {{ server_learning_rate: {rate} runtime_config {{ report_goal: {REPORT_GOAL} }} }}
            }}
            differential_privacy {{ sampling: NONE {settings} }}""")
        for rate in SERVER_RATES
    }
    tuning = {rate: plan.accuracy(bundle, TUNING_SEED, "data") for rate, bundle in bundles.items()}
    best = max(tuning, key=tuning.__getitem__)
    privacy = bundles[best].report.privacy
    tried = ", ".join(f"**{a:.0f}**" if rate == best else f"{a:.0f}" for rate, a in tuning.items())
    left = privacy.noise.model_stddev / best
    figures = [f"{privacy.noise_multiplier:.2f}", f"{left:.2f}"]
    return [f"{privacy.epsilon:.3g}", mechanism, *figures, tried, plan.held_out(bundles[best], SEEDS)]


def print_secure_aggregation(plan: Plan, scratch: pathlib.Path) -> None:
    key = json.dumps(str(task_builder.Keyholder.init(scratch / "keyholder").public_keys))
    secure = f"differential_privacy {{ secure_aggregation {{ keyholder_key: {key} }} }}"
    print_header("ε", "Report goal", "Without", "With secure aggregation")
    for epsilon, goal, rate in ((4, 1000, 1), (4, REPORT_GOAL, 1), (1, REPORT_GOAL, 0.3)):
        changes = f"""
            policies {{ model_release_policy {{ dp_target_epsilon: {epsilon} }} }}
            federated_learning {{
              learning_process {{ server_learning_rate: {rate} runtime_config {{ report_goal: {goal} }} }}
            }}"""
        found = (plan.held_out(plan.build(changes + more), SEEDS) for more in ("", secure))
        print_row(str(epsilon), f"{goal:,}", *found)


def spread(found: list[float]) -> str:
    mean = f"{statistics.mean(found):.1f}%"
    return f"{mean} ({min(found):.1f} to {max(found):.1f})" if len(found) > 1 else mean


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print("|---" * len(cells) + "|")


def print_plans_and_mechanisms(scratch: pathlib.Path) -> None:
    plans = {name: Plan(name, scratch) for name in ("digits", "mnist_cnn")}
    print_header("Plan", "Without noise", "As specified")
    for name, plan in plans.items():
        print_row(name, *(plan.held_out(plan.build(changes), SEEDS[:3]) for changes in (NO_NOISE, "")))
    tuning = f"Training accuracy at rates {', '.join(f'{rate:g}' for rate in SERVER_RATES)}"
    print_header("ε", "Mechanism", "Noise multiplier", "Noise in the model", tuning, "Held-out accuracy")
    for epsilon, mechanism in itertools.product(EPSILONS, MECHANISMS):
        print_row(*compare(plans["digits"], epsilon, mechanism))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--secure", action="store_true", help="print only the table of secure aggregation")
    flags = parser.parse_args()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    set_tensorflow_defaults()
    with tempfile.TemporaryDirectory() as scratch:
        if flags.secure:
            print_secure_aggregation(Plan("digits", pathlib.Path(scratch)), pathlib.Path(scratch))
        else:
            print_plans_and_mechanisms(pathlib.Path(scratch))
    print(f"\n{time.process_time():.0f} CPU seconds")


if __name__ == "__main__":
    main()
