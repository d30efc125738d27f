"""The workload on Flower's SecAgg+, with every worker as a neighbour of every other.

Flower runs SecAgg+ only through its SuperLink, which polls. Here the messages go straight over
sockets, so Flower pays for the protocol alone, and is faster than it would be when deployed.
"""

import time
from contextlib import suppress
from multiprocessing.connection import Client, Listener
from types import SimpleNamespace

from flwr.app import Context, RecordDict
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import LegacyContext, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.supercore.task_identity import TaskIdentity
from with_flower import AddOne
from with_raw_tcp import host_and_port
from workload import Workload, main, peak_bytes


class SocketGrid:
    run = SimpleNamespace(run_id=1)

    def __init__(self, address: str, workers: int) -> None:
        self._links = {}
        with Listener(host_and_port(address), backlog=workers) as listener:
            while len(self._links) < workers:
                link = listener.accept()
                with suppress(EOFError):  # measure.py's check for the open port
                    self._links[link.recv()] = link

    def get_node_ids(self) -> list[int]:
        return list(self._links)

    def send_and_receive(self, messages, timeout=None):
        links = []
        for message in messages:
            links.append(self._links[message.metadata.dst_node_id])
            links[-1].send(message)
        return [link.recv() for link in links]


def serve(address: str, load: Workload) -> None:
    ends, final = [], []

    class Timed(FedAvg):
        def evaluate(self, server_round: int, parameters: object) -> None:
            ends.append(time.time())
            final[:] = [parameters]

    strategy = Timed(
        fraction_evaluate=0,
        min_fit_clients=load.workers,
        min_available_clients=load.workers,
        initial_parameters=ndarrays_to_parameters(load.weights()),
    )
    context = LegacyContext(
        Context(1, 0, {}, RecordDict(), {}), ServerConfig(load.rounds), strategy
    )
    # It masks weights and not changes, so its range must hold the largest.
    masking = SecAggPlusWorkflow(1.0, 0.7, max_weight=1.0, clipping_range=128.0)
    DefaultWorkflow(masking)(SocketGrid(address, load.workers), context)
    load.report(ends[1:], parameters_to_ndarrays(final[0]), peak_bytes())


def work(address: str, load: Workload, index: int) -> None:
    app = ClientApp(lambda context: AddOne().to_client(), mods=[secaggplus_mod])
    context = Context(1, index + 10, {}, RecordDict(), {})
    with Client(host_and_port(address)) as link, suppress(EOFError):
        link.send(context.node_id)
        while True:
            link.send(app(link.recv(), context))


if __name__ == "__main__":
    TaskIdentity.run_id = TaskIdentity.task_id = TaskIdentity.node_id = 1
    main(serve, work)
