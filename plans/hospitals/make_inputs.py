"""Writes data/visits.csv, a synthetic table of hospital visits, and the model.keras of spec.textproto.

No row is of a real person, and the effects below are made up.
"""

import csv
import math
import pathlib
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

# Each hospital's people, and their mean age.
SITES = {
    "Hillside": (200, 70),
    "Lakeview": (350, 58),
    "Northgate": (700, 66),
    "Riverside": (1000, 60),
    "University": (2000, 62),
}
ADMISSIONS = {"elective": 0.0, "emergency": 0.7, "transfer": 0.4}  # What each adds to the log odds.
SMOKING = {"never": 0.0, "former": 0.2, "current": 0.5}
HEADER = (
    "hospital",
    "patient_id",
    "age",
    "sex",
    "smoking",
    "diabetes",
    "admission",
    "days_in_hospital",
    "systolic_bp",
    "creatinine",
    "haemoglobin",
    "readmitted",
)
OUTCOME_SHARE = 0.03
MODEL_WIDTH = (
    28  # Two values for each of 5 numbers, and 10 categories with two more places in each of 4 columns.
)


def visits(random: np.random.Generator, mean_age: float) -> Iterator[list[object]]:
    """Of one person."""

    def with_gaps(value: object, share: float) -> object:
        return "" if random.random() < share else value

    age, frailty = int(np.clip(random.normal(mean_age, 14), 18, 99)), random.normal()
    sex, smoking = random.choice(["female", "male"]), random.choice(list(SMOKING), p=[0.5, 0.3, 0.2])
    has_diabetes = random.random() < 0.25
    own_risk = 0.03 * (age - 62) + 0.3 * frailty + SMOKING[smoking] + 0.5 * has_diabetes
    for _ in range(1 + random.poisson(2)):
        admission = random.choice(list(ADMISSIONS), p=[0.45, 0.45, 0.1])
        stay, kidneys, anaemia = 0.5 * frailty + 0.85 * random.normal(size=3)
        log_odds = -4.62 + own_risk + ADMISSIONS[admission] + 0.25 * stay + 0.4 * kidneys + 0.3 * anaemia
        yield [
            age,
            sex,
            with_gaps(smoking, 0.1),
            "yes" if has_diabetes else "no",
            admission,
            math.ceil(math.exp(1.2 + 0.5 * stay)),
            with_gaps(round(random.normal(130, 18)), 0.05),
            with_gaps(round(math.exp(0.3 * kidneys), 2), 0.15),
            with_gaps(round(13 - 1.6 * anaemia, 1), 0.1),
            int(random.random() < 1 / (1 + math.exp(-log_odds))),
        ]


def write_table(path: pathlib.Path, seed: int = 0) -> None:
    random = np.random.default_rng(seed)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(HEADER)
        for site, (people, mean_age) in SITES.items():
            for person in range(people):
                name = f"{site[0]}{seed}-{person:04d}"
                table.writerows([site, name, *visit] for visit in visits(random, mean_age))


def write_inputs(folder: pathlib.Path) -> None:
    write_table(folder / "data" / "visits.csv")
    bias = tf.keras.initializers.Constant(math.log(OUTCOME_SHARE / (1 - OUTCOME_SHARE)))
    risk = tf.keras.layers.Dense(1, "sigmoid", kernel_initializer="zeros", bias_initializer=bias)
    tf.keras.Sequential([tf.keras.Input([MODEL_WIDTH]), risk]).save(folder / "model.keras")


if __name__ == "__main__":
    write_inputs(pathlib.Path(__file__).parent)
