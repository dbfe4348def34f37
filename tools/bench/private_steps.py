"""A site's private step against the quicker of Opacus's two. Each runs on one thread, and is timed in CPU seconds."""

import os
import pathlib
from collections.abc import Iterator

import numpy as np
from google.protobuf import text_format

import task_builder
from task_builder.runtime.round.kernels import prefer_onednn
from tools.bench.timing import Figure, Row, at_most, cpu_call, peer, warmed_up

BATCH, RECORDS, STEPS = 64, 1024, 40
_HOOKS_STEPS = 10  # Each can take a sixth of a second.
_NAMES = {"mlp": "784-256-10 MLP", "cnn": "small CNN", "10000_rows": "an embedding of 10,000 × 64"}
_SPEC = f"""
population_name: "bench"  targets: ["nvflare"]
policies {{
  model_release_policy {{ num_max_training_rounds: 10 }}
  dataset_policy {{ batch_size: {BATCH}  max_training_batches_per_client: {STEPS} }}
}}
federated_learning {{ learning_process {{ runtime_config {{ report_goal: 2 }} }} }}
differential_privacy {{ unit: RECORD  records_per_site: {RECORDS}  clip_norm: 1 }}
"""
_VISITS = 4
_BY_PERSON = f"""
data {{ person_column: "person" }}
differential_privacy {{ unit: PERSON  persons_per_site: {RECORDS // _VISITS}  sites_per_person: 1 }}
"""


def private_steps(folder: pathlib.Path, repeats: int) -> Iterator[Row]:
    os.environ["TF_NUM_INTRAOP_THREADS"] = os.environ["TF_NUM_INTEROP_THREADS"] = "1"
    prefer_onednn()  # As a site does.
    for model in _NAMES:
        yield from _rows(model, folder, repeats)


def _rows(model: str, folder: pathlib.Path, repeats: int) -> Iterator[Row]:
    spec = text_format.Parse(_SPEC, task_builder.TaskConfig())
    bundle = task_builder.build(spec, model=folder / f"{model}.keras", output_dir=folder / f"private_{model}")
    privacy = spec.differential_privacy
    privacy.records_per_site, spec.policies.dataset_policy.batch_size = (
        0,
        spec.policies.dataset_policy.batch_size // _VISITS,
    )
    text_format.Merge(_BY_PERSON, spec)
    people = task_builder.build(spec, model=folder / f"{model}.keras", output_dir=folder / f"people_{model}")
    from task_builder.bundle.contents import initial_weights, read_round
    from task_builder.runtime.data import encode_examples
    from task_builder.runtime.round.runner import Runner

    with (
        Runner(read_round(bundle, "training")) as runner,
        Runner(read_round(people, "training")) as by_person,
        peer("opacus_steps", model, "hooks", _HOOKS_STEPS) as hooks,
        peer("opacus_steps", model, "ghost", STEPS) as ghost,
    ):
        schema, random = runner.round.schema, np.random.default_rng(0)
        (feature,), (label,) = schema.inputs, schema.labels
        shape = (RECORDS, *feature.shape)
        x = random.integers(0, 10_000, shape) if "int" in feature.dtype else random.random(shape, np.float32)
        arrays = {feature.name: x, label.name: random.integers(0, 10, (RECORDS, *label.shape))}
        broadcast, examples = runner.broadcast(initial_weights(bundle)), encode_examples(schema, arrays)

        def ours() -> Figure:
            """With the sampling, the parsing and the cryptographic noise."""
            return cpu_call(lambda: runner.client(broadcast, examples), STEPS)()

        names = np.array([str(row // _VISITS) for row in range(RECORDS)], object)
        visits = encode_examples(by_person.round.schema, arrays | {"person": names})
        grouped = cpu_call(lambda: by_person.client(broadcast, visits), STEPS)
        step, person, *opacus = warmed_up([ours, grouped, hooks, ghost], repeats)
    baseline, way = min(
        zip(opacus, ("hooks", "ghost clipping"), strict=True), key=lambda pair: pair[0].seconds
    )
    yield at_most(f"A private step, {_NAMES[model]}, against Opacus with {way}", step, baseline, 1)
    yield at_most(f"The same rows by person, {_VISITS} for each, against by record", person, step, 1.5)
