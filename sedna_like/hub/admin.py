"""Submit, list, show and stop a hub's jobs, as `sedna-like jobs` does.

Each function takes the hub's address as `hub`, and an admin's folder of certificates as `tls_dir`.
None waits for a hub that is away: it raises `UnavailableError`.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import grpc
import msgspec

from sedna_like.errors import InputError, UnavailableError, printable
from sedna_like.hub.study import read_study
from sedna_like.hub.view import HubView, JobView
from sedna_like.settings.address import DEFAULT_ADDRESS
from sedna_like.settings.checks import check_name
from sedna_like.transport import PROTOCOL_VERSION
from sedna_like.transport.endpoints import Dialer
from sedna_like.transport.v1 import hub_pb2 as pb

CONNECT_SECONDS = 15.0
ANSWER_SECONDS = 120.0
_MAX_VIEW_BYTES = 2**28
_PART_BYTES = 2**18
_SLOWEST_BYTES_PER_SECOND = 10_000


def submit_job(
    study: str | Path | Mapping[str, Any],
    *,
    hub: str = DEFAULT_ADDRESS,
    tls_dir: str | Path | None = None,
    insecure: bool = False,
) -> JobView:
    """Send a job to a hub, whose sites can then read and approve it, and return how it stands.

    `study` is the job's TOML file, or a dict with the same keys. Submitting the same job again
    changes nothing, except that a failed job resumes.
    """
    dialer = Dialer(hub, tls_dir, insecure)
    job, model = read_study(study)
    content = job.encode()

    def parts() -> Iterator[pb.Submission]:
        yield pb.Submission(protocol_version=PROTOCOL_VERSION, job=content)
        for start in range(0, len(model), _PART_BYTES):
            yield pb.Submission(model_part=model[start : start + _PART_BYTES])

    return _ask(dialer, "SubmitJob", parts(), len(model) / _SLOWEST_BYTES_PER_SECOND).jobs[0]


def list_jobs(
    *, hub: str = DEFAULT_ADDRESS, tls_dir: str | Path | None = None, insecure: bool = False
) -> HubView:
    """Return a hub's `jobs`, newest first, and its `sites` with the data that they offer."""
    return _ask(Dialer(hub, tls_dir, insecure), "GetView", _request(""))


def show_job(
    job: str,
    *,
    hub: str = DEFAULT_ADDRESS,
    tls_dir: str | Path | None = None,
    insecure: bool = False,
) -> JobView:
    """Return how a job stands: its `state` and `round`, whom it waits for, and the `next_step`."""
    check_name(job, "job")
    return _ask(Dialer(hub, tls_dir, insecure), "GetView", _request(job)).jobs[0]


def stop_job(
    job: str,
    *,
    hub: str = DEFAULT_ADDRESS,
    tls_dir: str | Path | None = None,
    insecure: bool = False,
) -> JobView:
    """End a job for good and release its workers. Its stored rounds stay. Return how it stands."""
    check_name(job, "job")
    return _ask(Dialer(hub, tls_dir, insecure), "StopJob", _request(job)).jobs[0]


def _request(job: str) -> pb.JobRequest:
    return pb.JobRequest(protocol_version=PROTOCOL_VERSION, job=job)


def _ask(dialer: Dialer, method: str, request: Any, upload_seconds: float = 0) -> HubView:
    codes = grpc.StatusCode
    with dialer.open_blocking(_MAX_VIEW_BYTES, CONNECT_SECONDS) as channel:
        kind: Any = channel.stream_unary if isinstance(request, Iterator) else channel.unary_unary
        call = kind(f"/sedna_like.v1.Hub/{method}", lambda message: message.SerializeToString())
        try:
            answer = call(request, timeout=ANSWER_SECONDS + upload_seconds)
        except grpc.RpcError as error:
            failed: Any = error
            if failed.code() in (codes.NOT_FOUND, codes.FAILED_PRECONDITION, codes.ABORTED):
                kind = UnavailableError if failed.code() == codes.ABORTED else InputError
                raise kind(printable(failed.details(), 2000)) from None
            raise dialer.explain(failed) from error
    return msgspec.json.decode(pb.HubView.FromString(answer).view, type=HubView)
