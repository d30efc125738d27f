"""The tests of poor links are worth only as much as the relay that makes them poor."""

import socket
import time
from contextlib import contextmanager

import pytest

from tests.support.relay import DOWN, UP, Relay


@contextmanager
def relayed(**faults):
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        Relay(f"127.0.0.1:{server.getsockname()[1]}", **faults) as relay,
        socket.create_connection(("127.0.0.1", int(relay.address.split(":")[1]))) as near,
        server.accept()[0] as far,
    ):
        yield relay, near, far


def test_it_cuts_after_exactly_so_many_bytes():
    with relayed(cut_every=5) as (relay, near, far):
        near.sendall(b"0123456789")
        assert far.makefile("rb").read() == b"01234"
        assert (near.recv(1), relay.cuts, relay.carried) == (b"", 1, {UP: 5, DOWN: 0})


def test_it_corrupts_one_byte_and_delays():
    with relayed(delay=0.05) as (relay, near, far):
        relay.corrupt(DOWN, after=1)
        began = time.monotonic()
        far.sendall(bytes(3))
        assert near.recv(3, socket.MSG_WAITALL) == b"\x00\xff\x00"
        assert time.monotonic() - began >= 0.05


def test_it_drops_an_idle_connection():
    with relayed(idle_timeout=0.05) as (relay, near, _):
        assert (near.recv(1), relay.cuts) == (b"", 1)


def test_a_dead_one_passes_neither_bytes_nor_a_closing():
    with relayed() as (relay, near, far):
        relay.go_dead()
        near.sendall(b"lost")
        near.close()
        far.settimeout(0.1)
        with pytest.raises(TimeoutError):
            far.recv(1)
