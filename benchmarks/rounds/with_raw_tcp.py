"""The limit: bare sockets and buffers that are never reallocated. No checks, no checkpoint."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from workload import Workload, main, peak_bytes


def host_and_port(address: str) -> tuple[str, int]:
    host, port = address.rsplit(":", 1)
    return host, int(port)


def receive(link: socket.socket, array: np.ndarray) -> None:
    rest = array.data.cast("B")
    while rest:
        count = link.recv_into(rest, len(rest), socket.MSG_WAITALL)
        assert count, "The peer has gone."
        rest = rest[count:]


def serve(address: str, load: Workload) -> None:
    model, ends, links = np.concatenate(load.weights()), [], []
    with socket.create_server(host_and_port(address)) as server:
        while len(links) < load.workers:
            link = server.accept()[0]
            # run.py's check for the open port connects too, and says nothing.
            links += [link] if link.recv(1) else []
    updates = [np.empty_like(model) for _ in links]

    def exchange(link: socket.socket, update: np.ndarray) -> None:
        link.sendall(model.data)
        receive(link, update)

    with ThreadPoolExecutor(load.workers) as pool:
        for _ in range(load.rounds):
            list(pool.map(exchange, links, updates))
            for update in updates[1:]:
                updates[0] += update
            np.divide(updates[0], load.workers, out=model)
            ends.append(time.time())
    load.report(ends, np.split(model, load.tensors), peak_bytes())


def work(address: str, load: Workload, index: int) -> None:
    model = np.concatenate(load.weights())
    with socket.create_connection(host_and_port(address)) as link:
        link.sendall(b"!")
        for _ in range(load.rounds):
            receive(link, model)
            model += 1
            link.sendall(model.data)


if __name__ == "__main__":
    main(serve, work)
