"""The rows of secure aggregation: what it adds on a device, on the wire and at the keyholder."""

import base64
import functools
import json
import pathlib
from collections.abc import Iterator

import numpy as np

import task_builder
from task_builder.keyholder import ledger, server
from task_builder.runtime.device.terms import TaskTerms
from task_builder.runtime.edge.unmasking import KeyholderClient
from task_builder.runtime.secure.masks import masked, seed_info
from task_builder.support.certificates import public_part, self_signed
from tools.bench.timing import Figure, Row, call, duration, median

WEIGHTS, DEVICES = 250_000, 1300
_SPEC = """
population_name: "secure"
mode: TRAINING_ONLY
model { loss: "mean_squared_error" }
policies { min_separation_policy { minimum_separation: 100 } model_release_policy { num_max_training_rounds: 1000 } }
federated_learning { learning_process { runtime_config { report_goal: 1000 } } }
differential_privacy { type: BLT clip_norm: 1 secure_aggregation { keyholder_key: "keyholder/keyholder.pub" } }
"""


def _approved(folder: pathlib.Path) -> TaskTerms:
    import tensorflow as tf

    keyholder = task_builder.Keyholder.init(folder / "keyholder", total_epsilon=20)
    (spec := folder / "secure.textproto").write_text(_SPEC)
    model = tf.keras.Sequential([tf.keras.Input([WEIGHTS // 100 - 1]), tf.keras.layers.Dense(100)])
    bundle = task_builder.build(
        spec, task_builder.Options(targets=["edge"]), model=model, output_dir=folder / "secure"
    )
    keyholder.approve(bundle.path, agree=lambda report: True)
    return TaskTerms.from_json((bundle.path / "edge" / ledger.TERMS_IN_A_JOB).read_bytes())


def secure(folder: pathlib.Path, repeats: int) -> Iterator[Row]:
    terms = _approved(folder)
    assert terms.secure_aggregation
    phase, key = terms.phases["training"], terms.secure_aggregation.keyholder_key
    upload = phase.bounded(np.random.default_rng(0).normal(size=phase.size), np.zeros(0))

    def result(number: int) -> dict[str, str]:
        parts = masked(phase.in_steps(upload), key, seed_info(terms.digest, "training", number))
        return {
            name: base64.b64encode(each).decode()
            for name, each in zip(("upload", "seed"), parts, strict=True)
        }

    mask = call(lambda: masked(phase.in_steps(upload), key, b""))
    device = median([mask() for _ in range(7 * repeats)])
    name = f"Secure aggregation of {WEIGHTS:,} weights"
    yield Row(
        f"{name}: more time on a Python device",
        duration(device.seconds),
        "",
        "",
        "< 5 ms",
        device.seconds < 0.005,
        device.peak_mib,
    )

    plain, sent = (
        len(json.dumps(each)) for each in ({"upload": base64.b64encode(upload.tobytes()).decode()}, result(1))
    )
    yield Row(
        f"{name}: a result's bytes, against a plain one's",
        f"{sent:,}",
        f"{plain:,}",
        f"{sent / plain - 1:+.3%}",
        "< 1%",
        sent < 1.01 * plain,
        device.peak_mib,
    )

    home, figures = folder / "keyholder", list[Figure]()
    (identity := folder / "root.pem").write_bytes(self_signed("root.invalid", 1))
    (operator := folder / ledger.OPERATOR).write_bytes(public_part(identity.read_bytes()))
    with server.serving(ledger.Keyholder(home), operator, "127.0.0.1", 0, lambda news: None) as port:
        root = KeyholderClient(f"https://127.0.0.1:{port}", home / ledger.PUBLIC, identity)
        for number in range(1, repeats + 2):
            info, nothing = seed_info(terms.digest, "training", number), np.zeros(0, np.int32)
            seeds = [base64.b64encode(masked(nothing, key, info)[1]).decode() for _ in range(DEVICES)]
            fields = {"digest": terms.digest, "phase": "training", "round": number, "seeds": seeds}
            figures.append(call(functools.partial(root.ask, "unmask", fields, 4 * phase.size))())
    round_ = median(figures[1:])  # The first has no earlier noise to read.
    yield Row(
        f"{name}: the keyholder's round of {DEVICES:,} devices",
        duration(round_.seconds),
        "",
        "",
        "< 1 s",
        round_.seconds < 1,
        round_.peak_mib,
    )
