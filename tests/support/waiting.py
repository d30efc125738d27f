"""Wait on conditions, and find ports."""

import socket
import time

PATIENCE_SECONDS = 120

_ports_given = set()


def wait_until(condition, what="the condition"):
    """Return the first true result of `condition()`."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Gave up waiting for {what}."
        time.sleep(0.02)
    return result


def free_address():
    while True:
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        if port not in _ports_given:
            _ports_given.add(port)
            return f"127.0.0.1:{port}"


def is_listening(address):
    host, port = address.rsplit(":", 1)
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) == 0
