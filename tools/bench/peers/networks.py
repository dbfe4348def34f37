"""The benchmark's Keras models, in PyTorch. Run as a script, it exports one: networks.py NAME FILE.pt2"""

import functools
import sys

import numpy as np
import torch
from torch import nn

SYMBOLS, WORDS, LENGTH = 98, 10_000, 20


class _Keyboard(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(SYMBOLS, 32)
        self.recurrent = nn.GRU(32, 128, batch_first=True)
        self.head = nn.Linear(128, SYMBOLS)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.head(self.recurrent(self.embedding(ids))[0])


class _Mean(nn.Module):
    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        return rows.mean(1)


def network(name: str) -> nn.Module:
    if name == "keyboard":
        return _Keyboard()
    if name == "mlp":
        return nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))
    if name == "10000_rows":
        return nn.Sequential(nn.Embedding(WORDS, 64), _Mean(), nn.Linear(64, 10))
    first, second = ([nn.Conv2d(a, b, 3), nn.ReLU(), nn.MaxPool2d(2)] for a, b in ((1, 8), (8, 16)))
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(400, 10))


class Classifier(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.network, self.padding = network(name), 0 if name == "keyboard" else -1

    def loss(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        logits = self.network(x).flatten(end_dim=-2)
        return nn.functional.cross_entropy(logits, y.flatten(), ignore_index=self.padding)


@functools.cache
def clients(path: str) -> list[list[torch.Tensor]]:
    """Each one's x and y, from an .npz file that also has the array `client`."""
    data = np.load(path)
    x, y, owners = torch.from_numpy(data["x"]), torch.from_numpy(data["y"]).long(), data["client"]
    if x.ndim == 4:
        x = x.permute(0, 3, 1, 2).contiguous()
    return [[x[owners == each], y[owners == each]] for each in np.unique(owners)]


def made_up(name: str, count: int) -> torch.Tensor:
    if name == "10000_rows":
        return torch.randint(WORDS, (count, LENGTH))
    return torch.rand(count, 784) if name == "mlp" else torch.rand(count, 1, 28, 28)


if __name__ == "__main__":
    _, chosen, path = sys.argv
    any_batch = ({0: torch.export.Dim("batch")},)
    torch.export.save(
        torch.export.export(network(chosen), (made_up(chosen, 2),), dynamic_shapes=any_batch), path
    )
