"""Plays a round in Flower's simulator for each line of standard input, and prints its wall seconds.

Arguments: the network's name, an .npz file with x, y and client, the batch size, and how many rounds will be asked for.
"""

import functools
import os
import sys
import time

os.environ |= {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
}

import networks
import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping, FedAvg
from flwr.simulation import run_simulation


def train(name: str, path: str, batch_size: int, message: Message, context: Context) -> Message:
    x, y = networks.clients(path)[int(context.node_config["partition-id"])]
    model = networks.Classifier(name)
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in zip(x.split(batch_size), y.split(batch_size), strict=True):
        optimizer.zero_grad()
        model.loss(*batch).backward()
        optimizer.step()
    content = {"arrays": ArrayRecord(model.state_dict()), "metrics": MetricRecord({"num-examples": len(x)})}
    return Message(RecordDict(content), reply_to=message)


def main(name: str, path: str, batch_size: int, rounds: int) -> None:
    count, server, client, started = len(networks.clients(path)), ServerApp(), ClientApp(), 0.0
    client.train()(functools.partial(train, name, path, batch_size))

    def between_rounds(done: int, _: ArrayRecord) -> None:
        nonlocal started
        if done:
            print(time.perf_counter() - started, flush=True)
        if done < rounds:
            sys.stdin.readline()
        started = time.perf_counter()

    @server.main()
    def serve(grid: Grid, _: Context) -> None:
        mean = FedAvg(fraction_evaluate=0, min_train_nodes=count, min_available_nodes=count)
        initial = ArrayRecord(networks.Classifier(name).state_dict())
        private = DifferentialPrivacyServerSideFixedClipping(mean, 0.1, 0.1, count)
        private.start(grid, initial, rounds, evaluate_fn=between_rounds)

    # A worker on each core, where the default gives one two cores.
    ray = {"_node_ip_address": "127.0.0.1", "log_to_driver": False}
    run_simulation(
        server, client, count, backend_config={"client_resources": {"num_cpus": 1}, "init_args": ray}
    )


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
