"""The workload on Flower, in its fastest mode: the legacy gRPC stream with in-place FedAvg.

Its newer SuperLink mode polls, and takes seconds a round whatever the model's size.
"""

import time

import numpy as np
from flwr.client import NumPyClient
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.compat.client.app import start_client
from flwr.compat.server.app import start_server
from flwr.server import ServerConfig
from flwr.server.strategy import FedAvg
from workload import Workload, main, peak_bytes


class AddOne(NumPyClient):
    def fit(self, parameters: list[np.ndarray], config: dict) -> tuple[list[np.ndarray], int, dict]:
        for tensor in parameters:
            tensor += 1
        return parameters, 1, {}


def serve(address: str, load: Workload) -> None:
    ends, final = [], []

    class Timed(FedAvg):
        def evaluate(self, server_round: int, parameters: object) -> None:
            ends.append(time.time())
            final[:] = [parameters] if server_round == load.rounds else []

    strategy = Timed(
        fraction_evaluate=0,
        min_fit_clients=load.workers,
        min_available_clients=load.workers,
        initial_parameters=ndarrays_to_parameters(load.weights()),
    )
    start_server(server_address=address, config=ServerConfig(load.rounds), strategy=strategy)
    peak = peak_bytes()
    load.report(ends[1:], parameters_to_ndarrays(final[0]), peak)


def work(address: str, load: Workload, index: int) -> None:
    start_client(server_address=address, client=AddOne().to_client(), insecure=True)


if __name__ == "__main__":
    main(serve, work)
