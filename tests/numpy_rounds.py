"""Federated rounds of softmax regression by hand, in double precision, from the published formulas."""

import dataclasses

import numpy as np

from tests.builds import BATCH, CLIENT_RATE, CLIP, CLIPPED, GOAL, SERVER_RATE, linear_model


class Optimizer:
    def __init__(self, name="SGD", **settings):
        self.name, self.settings, self.steps = name, settings, 0
        self.first = 0.0
        self.second = settings.get("initial_preconditioner_value", 0.0)

    def step(self, weights, gradient, rate):
        given = self.settings
        self.steps += 1
        if self.name == "SGD":
            self.first = given.get("momentum", 0) * self.first + gradient
            return weights - rate * self.first
        if self.name == "ADAGRAD":
            self.second = self.second + gradient**2
            return weights - rate * gradient / np.sqrt(self.second + given["epsilon"])
        if self.name == "RMSPROP":
            self.second = given["decay"] * self.second + (1 - given["decay"]) * gradient**2
            return weights - rate * gradient / (np.sqrt(self.second) + given["epsilon"])
        beta_1, beta_2 = given["beta_1"], given["beta_2"]
        self.first = beta_1 * self.first + (1 - beta_1) * gradient
        if self.name == "YOGI":
            self.second = self.second - (1 - beta_2) * np.sign(self.second - gradient**2) * gradient**2
        else:
            self.second = beta_2 * self.second + (1 - beta_2) * gradient**2
        correction = np.sqrt(1 - beta_2**self.steps) / (1 - beta_1**self.steps)
        move = correction * self.first / (np.sqrt(self.second) + given["epsilon"])
        return weights - rate * (move + given.get("weight_decay", 0) * weights)


def flat(arrays):
    return np.concatenate([np.ravel(array) for array in arrays]).astype(np.float64)


def forward(weights, x, y):
    """The summed loss, the number of right answers, and the gradient of the mean loss."""
    matrix = weights.reshape(x.shape[1] + 1, -1)  # The kernel's rows, then the bias.
    padded = np.hstack([x, np.ones((len(x), 1))])
    scores = np.exp(padded @ matrix)
    probabilities = scores / scores.sum(axis=1, keepdims=True)
    truth = np.eye(matrix.shape[1])[y.ravel()]
    loss = -np.log((probabilities * truth).sum(axis=1)).sum()
    right = (probabilities.argmax(axis=1) == y.ravel()).sum()
    return loss, right, (padded.T @ (probabilities - truth)).ravel() / len(x)


@dataclasses.dataclass
class Recipe:
    algorithm: str = "FED_AVG"
    clip: float | None = CLIP
    adaptive: bool = False
    client_optimizer: object = Optimizer
    server_optimizer: object = Optimizer
    client_rate: float = CLIENT_RATE
    server_rates: tuple = (SERVER_RATE,) * 3
    epochs: int = 1
    max_batches: int | None = None
    proximal_strength: float = 0.0


def _local_update(recipe, start, client):
    x, y = client
    batches = [(x[i : i + BATCH], y[i : i + BATCH]) for i in range(0, len(x), BATCH)] * recipe.epochs
    weights, optimizer, totals, gradient_sum = start, recipe.client_optimizer(), np.zeros(3), 0
    for batch in batches[: recipe.max_batches]:
        loss, right, gradient = forward(weights, *batch)
        totals += loss, right, len(batch[0])
        gradient_sum += gradient * len(batch[0])
        if recipe.algorithm != "FED_SGD":
            gradient = gradient + recipe.proximal_strength * (weights - start)
            weights = optimizer.step(weights, gradient, recipe.client_rate)
    return gradient_sum / totals[2] if recipe.algorithm == "FED_SGD" else start - weights, totals


def train(recipe, clients):
    """Returns, for each round, the flat weights after it, its metrics, and the updates' norms over the clip."""
    weights, clip, server = flat(linear_model().get_weights()), recipe.clip, recipe.server_optimizer()
    history = []
    for rate in recipe.server_rates:
        updates, totals = zip(*(_local_update(recipe, weights, client) for client in clients), strict=True)
        ratios = np.linalg.norm(updates, axis=1) / (clip or np.inf)
        mean = (updates / np.maximum(ratios * CLIP / CLIPPED, 1)[:, None]).sum(axis=0) / (
            GOAL if clip else len(clients)
        )
        weights = server.step(weights, mean, rate)
        if recipe.adaptive:
            clip *= np.exp(-0.2 * ((ratios <= 1) - 0.5).sum() / GOAL)
        history.append((weights, _metrics(np.sum(totals, axis=0)), ratios))
    return history


def evaluate(weights, clients):
    x, y = (np.concatenate(part) for part in zip(*clients, strict=True))
    return _metrics((*forward(weights, x, y)[:2], len(x)))


def _metrics(totals):
    loss, right, count = totals
    return {"loss": loss / count, "sparse_categorical_accuracy": right / count, "num_examples": count}
