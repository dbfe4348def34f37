"""Prints the CPU seconds of Opacus's private step. It runs in an environment of its own, with torch and opacus."""

import sys
import time

import torch
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from torch import nn

BATCH = 64


def network(name: str) -> tuple[nn.Module, tuple[int, ...]]:
    if name == "mlp":
        return nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10)), (784,)
    convolutions = [
        nn.Conv2d(1, 8, 3),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(8, 16, 3),
        nn.ReLU(),
        nn.MaxPool2d(2),
    ]
    return nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(400, 10)), (1, 28, 28)


def main(name: str, steps: int) -> None:
    plain, shape = network(name)
    model = GradSampleModule(plain)
    optimizer = DPOptimizer(
        torch.optim.SGD(model.parameters(), 0.1),
        noise_multiplier=1,
        max_grad_norm=1,
        expected_batch_size=BATCH,
    )
    x, y = torch.rand(BATCH, *shape), torch.randint(10, (BATCH,))

    def run(count: int) -> None:
        for _ in range(count):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()

    run(3)
    started = time.process_time()
    run(steps)
    print((time.process_time() - started) / steps)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
