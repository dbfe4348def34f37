"""A small raw table, and tasks that read it."""

import csv

import numpy as np
import tensorflow as tf
from google.protobuf import text_format

import task_builder

AGE = 'columns { name: "age" min: 10 max: 90 }'
SEX = 'columns { name: "sex" categories: ["Female", "Male"] }'
TOWN = 'columns { name: "town" categories: "Oslo" max_categories: 4 longest_word: 7 }'
NOTE = 'columns { name: "note" frequent_words: 8 longest_word: 5 max_prefixes: 16 sequence_length: 4 }'
NOISE_OFF = "noise_multiplier: 1e-7"
NAMES = ("client", "age", "sex", "town", "note", "y")


def table(rows=60, clients=3, seed=0):
    """By column. None is missing."""
    random = np.random.default_rng(seed)

    def drawn(values, shares=None):
        return [values[i] for i in random.choice(len(values), rows, p=shares)]

    ages = np.round(random.normal(45, 22, rows), 1)
    return {
        "client": [f"site-{1 + row % clients}" for row in range(rows)],
        "age": [
            None if gap else age for age, gap in zip(ages.tolist(), random.random(rows) < 0.2, strict=True)
        ],
        "sex": drawn(["female", " MALE", "Female", "x", None]),
        "town": drawn(["oslo", "St Malo", "Bergen", "Trondheim", "NA"]),
        "note": drawn(["The king, the KING!", "a kin: café", "kingdom's end", ""]),
        "y": (ages > 45).astype(int).tolist(),
    }


def write(path, columns, client=None):
    rows = [row for row in zip(*columns.values(), strict=True) if client in (None, row[0])]
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([list(columns), *rows])
    return path


def statistics_spec(
    columns=AGE + SEX + TOWN + NOTE, privacy="max_examples_per_participant: 20", goal=3, more=""
):
    text = f"""mode: STATISTICS population_name: "survey" data {{ {columns} }}
        federated_learning {{ learning_process {{ runtime_config {{ report_goal: {goal} }} }} }}
        differential_privacy {{ {privacy} }}"""
    return text_format.Merge(more, text_format.Parse(text, task_builder.TaskConfig()))


def training_spec(data=AGE + SEX, more=""):
    text = f"""population_name: "raw" data {{ {data} }}
        model {{ loss: "sparse_categorical_crossentropy" from_logits: true }}
        policies {{ model_release_policy {{ num_max_training_rounds: 3 }} dataset_policy {{ batch_size: 8 }} }}
        federated_learning {{ learning_process {{ runtime_config {{ report_goal: 3 }} }} }}
        differential_privacy {{ clip_norm: 1 }}"""
    return text_format.Merge(more, text_format.Parse(text, task_builder.TaskConfig()))


def linear_model(width):
    return tf.keras.Sequential([tf.keras.Input([width]), tf.keras.layers.Dense(2)])


def build(folder, spec, model=None, targets=("edge", "nvflare", "tff"), **options):
    options = task_builder.Options(targets=targets, skip_dp_check=True, **options)
    return task_builder.build(spec, options, model=model, output_dir=folder)
