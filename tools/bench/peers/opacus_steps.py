"""Prints the CPU seconds of Opacus's private step, for each line of standard input.

Arguments: the network's name, "hooks" or "ghost", and how many steps to time.
"""

import sys
import time

import torch
from networks import made_up, network
from opacus import PrivacyEngine
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

BATCH = 64


def main(name: str, mode: str, steps: int) -> None:
    x, y, module = made_up(name, BATCH), torch.randint(10, (BATCH,)), network(name)
    model, optimizer, *rest = PrivacyEngine(accountant="rdp").make_private(
        module=module,
        optimizer=torch.optim.SGD(module.parameters(), 0.1),
        criterion=(criterion := nn.CrossEntropyLoss()),
        data_loader=DataLoader(TensorDataset(x, y), BATCH),
        noise_multiplier=1,
        max_grad_norm=1,
        poisson_sampling=False,
        grad_sample_mode=mode,
    )
    loss = rest[0] if mode == "ghost" else criterion
    for _ in sys.stdin:
        started = time.process_time()
        for _ in range(steps):
            optimizer.zero_grad()
            loss(model(x), y).backward()
            optimizer.step()
        print((time.process_time() - started) / steps, flush=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
