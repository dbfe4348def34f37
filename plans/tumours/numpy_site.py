"""A site that trains the same logistic regression with NumPy alone."""

import numpy as np
from federated_job import evaluate, train
from nvflare.client import FLModel

BATCH_SIZE = 16
LEARNING_RATE = 0.5


def read_data(model: FLModel) -> tuple[np.ndarray, np.ndarray]:
    """By name, since another site may keep its columns in another order."""
    table = np.genfromtxt(model.meta["data"], delimiter=",", names=True, encoding="utf-8-sig", ndmin=1)
    inputs = [table[f"x{index}"] for index in range(len(model.params["trainable/0"]))]
    return np.column_stack(inputs), table["y"][:, None]


def predict(model: FLModel, x: np.ndarray) -> np.ndarray:
    logits = x @ model.params["trainable/0"] + model.params["trainable/1"]
    return 0.5 + 0.5 * np.tanh(logits / 2)


@train
def fit(model: FLModel) -> FLModel:
    x, y = read_data(model)
    batches = [slice(start, start + BATCH_SIZE) for start in range(0, len(x), BATCH_SIZE)]
    for batch in batches:
        error = predict(model, x[batch]) - y[batch]
        model.params["trainable/0"] -= LEARNING_RATE * x[batch].T @ error / len(error)
        model.params["trainable/1"] -= LEARNING_RATE * error.mean(axis=0)
    model.meta["NUM_STEPS_CURRENT_ROUND"] = len(batches)
    return model


@evaluate
def score(model: FLModel) -> dict[str, float]:
    """Called only if the spec has exact_metrics: true, in place of release_only_noised_values."""
    x, y = read_data(model)
    return {"accuracy": float(np.mean((predict(model, x) > 0.5) == y))}
