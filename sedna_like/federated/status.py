"""Fetch a job's status from a running aggregator."""

from pathlib import Path

import grpc

from sedna_like.federated.logic.rounds import JobStatus
from sedna_like.settings.address import DEFAULT_ADDRESS
from sedna_like.transport.chunks import serialize
from sedna_like.transport.endpoints import Dialer
from sedna_like.transport.loop import run_blocking
from sedna_like.transport.v1 import federation_pb2 as pb

PATIENCE_SECONDS = 15.0

_GET_STATUS = "/sedna_like.v1.Federation/GetStatus"


def read_status(
    aggregator: str = DEFAULT_ADDRESS, *, tls_dir: str | Path | None = None, insecure: bool = False
) -> JobStatus:
    """Ask a running aggregator how its job stands, as `sedna-like status` does.

    The result has the `job`, its `phase`, `round` and `rounds`, who is `connected`, whom it is
    `waiting_for`, their `activities`, and a `summary`. Unlike a worker, this does not wait for an
    aggregator that is away, and raises `UnavailableError`.
    """
    dialer = Dialer(aggregator, tls_dir, insecure)
    status = run_blocking(lambda _: _dial_and_ask(dialer))
    return JobStatus(
        job=status.job,
        phase=status.phase,
        round=status.round,
        rounds=status.rounds,
        connected=list(status.connected),
        waiting_for=dict(sorted(status.waiting_for.items())),
        summary=status.summary,
        activities=dict(sorted(status.activities.items())),
    )


async def _dial_and_ask(dialer: Dialer) -> pb.Status:
    async with dialer.open() as channel:
        call = channel.unary_unary(_GET_STATUS, serialize, pb.Status.FromString)
        try:
            return await call(pb.StatusRequest(), timeout=PATIENCE_SECONDS)
        except grpc.aio.AioRpcError as error:
            raise dialer.explain(error) from error
