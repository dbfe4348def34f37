"""Plays a round of pfl-research for each line of standard input, and prints its CPU seconds.

Arguments: the network's name, an .npz file with x, y and client, and the batch size.
"""

import sys
import time
from typing import Any

import networks
import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data import FederatedDataset
from pfl.data.dataset import Dataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel
from pfl.privacy import CentrallyAppliedPrivacyMechanism, GaussianMechanism

_MOST_ROUNDS = 1000


class Classifier(networks.Classifier):
    @torch.no_grad()
    def metrics(self, x: torch.Tensor, y: torch.Tensor) -> dict[str, Weighted]:
        return {"loss": Weighted(self.loss(x, y).item(), 1)}


class Clock(TrainingProcessCallback):
    """The first round also evaluates, so it is the one to warm up with."""

    started = 0.0

    def after_central_iteration(self, *_: Any, **__: Any) -> tuple[bool, Metrics]:
        print(time.process_time() - self.started, flush=True)
        is_last = not sys.stdin.readline()
        self.started = time.process_time()
        return is_last, Metrics()


def main(name: str, path: str, batch_size: int) -> None:
    clients = networks.clients(path)
    sampler = get_user_sampler("minimize_reuse", list(range(len(clients))))
    federated = FederatedDataset(lambda index: Dataset(clients[index]), sampler)
    noise = CentrallyAppliedPrivacyMechanism(GaussianMechanism(0.1, 0.1))
    classifier = Classifier(name)
    sys.stdin.readline()
    FederatedAveraging().run(
        NNAlgorithmParams(_MOST_ROUNDS, _MOST_ROUNDS, len(clients), val_cohort_size=0),
        SimulatedBackend(federated, federated, [noise]),
        PyTorchModel(classifier, torch.optim.SGD, torch.optim.SGD(classifier.parameters(), 1.0)),
        NNTrainHyperParams(local_num_epochs=1, local_learning_rate=0.1, local_batch_size=batch_size),
        NNEvalHyperParams(local_batch_size=batch_size),
        [Clock()],
        send_metrics_to_platform=False,
    )


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
