"""The hub's server: it tells admins, sites and workers apart, and routes their calls."""

import asyncio
import hashlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Executor
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any, NoReturn, get_args

import grpc
import msgspec
from cryptography import x509
from prometheus_client import CollectorRegistry

from sedna_like.errors import DamagedError, InputError, SednaLikeError, UnavailableError, printable
from sedna_like.federated.cloud.service import (
    HELLO_SECONDS,
    FederationService,
    add_services,
    federation_handlers,
)
from sedna_like.hub.board import Board, SiteDecision, UnknownJobError
from sedna_like.hub.hosted import HostedJob, current_job
from sedna_like.hub.job import Job, ModelFile
from sedna_like.hub.metrics import HubMetrics
from sedna_like.hub.store import SiteOffer
from sedna_like.hub.view import DataSet, Decision
from sedna_like.loading import import_extra
from sedna_like.monitoring import serving_metrics, show_progress
from sedna_like.settings.address import Address
from sedna_like.settings.checks import check_name, with_absolute_paths
from sedna_like.settings.peers import MAX_WORKERS, HubSettings
from sedna_like.transport import PROTOCOL_VERSION
from sedna_like.transport.certificates import (
    admins_of,
    described,
    federation_of,
    jobs_of,
    name_of,
)
from sedna_like.transport.chunks import serialize
from sedna_like.transport.credentials import REVOCATION_CHECK_SECONDS
from sedna_like.transport.endpoints import Listener, allow_connections
from sedna_like.transport.loop import first_of, run_blocking
from sedna_like.transport.v1 import federation_pb2
from sedna_like.transport.v1 import hub_pb2 as pb

logger = logging.getLogger(__name__)

Call = grpc.aio.ServicerContext[Any, Any]

_LISTED_STATES = {
    "waiting": pb.ListedJob.WAITING,
    "running": pb.ListedJob.DUE,
    "finished": pb.ListedJob.FINISHED,
    "stopped": pb.ListedJob.STOPPED,
    "failed": pb.ListedJob.FAILED,
}
_DECISIONS: dict[int, Decision] = {
    pb.SiteJob.State.Value(name.upper()): name for name in get_args(Decision) if name != "not seen"
}
_REASONS = {
    "waiting": "Too few of its sites have approved it",
    "stopped": "The hub's admin has stopped it",
    "failed": "It has failed at the hub, whose admin can see why",
}
"""What sites are told about a job. A failure's own text may quote another site."""


@dataclass(frozen=True, kw_only=True)
class Hub(HubSettings):
    """Runs many jobs behind one port, for sites that stay connected and approve each job.

    The keywords are also the flags of `sedna-like hub`. Constructing it opens no connection. Run
    again with the same store, it resumes every job.
    """

    def run(self) -> None:
        """Block and serve, until Ctrl-C or SIGTERM raises `KeyboardInterrupt`."""
        show_progress()

        async def serve(caller: Executor) -> None:
            async with serving(self, caller):
                await asyncio.Future()

        run_blocking(serve)


@asynccontextmanager
async def serving(settings: HubSettings, caller: Executor) -> AsyncIterator[tuple[Address, Board]]:
    """Resume a hub from its store, serve it during the block, and yield its address and state."""
    settings = HubSettings(**with_absolute_paths(settings, HubSettings))
    listener, scope = Listener(settings.listen, settings.tls_dir, settings.insecure), ""
    if listener.certificate and not (scope := federation_of(listener.certificate) or ""):
        raise InputError(
            f"The certificate in {settings.tls_dir} is for "
            f"{described(', '.join(jobs_of(listener.certificate)))}, and a hub needs a "
            "federation's. Make one with `sedna-like certs --federation NAME`."
        )
    for name in list(logging.root.manager.loggerDict):
        if name.startswith("sedna_like.") and not name.startswith("sedna_like.hub"):
            logging.getLogger(name).addFilter(_name_the_job)
    board = Board(settings, scope.rpartition(" ")[2], caller)
    service, console = _HubService(board, listener, scope), None
    if settings.http is not None:
        import_extra("sedna_like.hub.console.pages", "http")
        from sedna_like.hub.console.pages import Console

        console = Console(board, settings.http, service.check_admin)
    registry = CollectorRegistry()
    registry.register(HubMetrics(board))
    allow_connections(2 * MAX_WORKERS)
    # The port comes first, so that a second hub that is started by mistake touches no job.
    server, address = listener.open()
    async with AsyncExitStack() as stack:
        stack.push_async_callback(board.close)
        stack.push_async_callback(server.stop, None)
        expiry = listener.certificate_expires_at
        stack.enter_context(serving_metrics(registry, settings.metrics_listen, expiry))
        await board.load()
        await service.add_to(server)
        await server.start()
        if console:
            await stack.enter_async_context(console.serving())
        logger.info("The hub is listening on %s, with %d jobs.", address, len(board.jobs))
        yield address, board


def _name_the_job(record: logging.LogRecord) -> bool:
    if job := current_job.get():
        record.msg, record.job = f"[{job}] {record.msg}", job
    return True


class _DeniedError(InputError):
    """The caller's certificate does not allow this call."""


class _HubService:
    """The services Hub and Federation. Every call is checked against the caller's certificate.

    Without TLS there are no certificates, and every caller may do everything.
    """

    def __init__(self, board: Board, listener: Listener, scope: str) -> None:
        self._board = board
        self._listener = listener
        self._scope = scope

    async def add_to(self, server: grpc.aio.Server) -> None:
        def unary(method: Callable[..., Awaitable[Any]]) -> Any:
            decode = pb.JobRequest.FromString
            return grpc.unary_unary_rpc_method_handler(_refusing(method), decode, serialize)

        handlers = {
            "Attend": grpc.stream_stream_rpc_method_handler(
                _refusing(self._attend), pb.SiteReport.FromString, serialize
            ),
            "SubmitJob": grpc.stream_unary_rpc_method_handler(
                _refusing(self._submit), pb.Submission.FromString, serialize
            ),
            "GetJob": unary(self._get_job),
            "StopJob": unary(self._stop),
            "GetView": unary(self._get_view),
        }
        workers = federation_handlers(self._serve_worker, _refusing(self._status))
        await add_services(server, {"Hub": handlers, "Federation": workers})

    def check_admin(self, certificate: x509.Certificate) -> None:
        """Raise `InputError` unless the certificate is that of one of this hub's admins."""
        self._name_in(certificate, is_admin=True)

    def _caller(self, call: Call, *, is_admin: bool) -> str | None:
        """Return the name in the caller's certificate, which must be of that kind, if any."""
        certificate = self._listener.certificate_of(call)
        return self._name_in(certificate, is_admin=is_admin) if certificate else None

    def _name_in(self, certificate: x509.Certificate, *, is_admin: bool) -> str:
        name, scopes = printable(name_of(certificate), 80), jobs_of(certificate)
        if self._listener.is_revoked(certificate):
            raise _DeniedError(f"The certificate of '{name}' has been revoked. Ask for a new one.")
        if scopes != [admins_of(self._scope) if is_admin else self._scope]:
            role, flag = ("an admin's", "admin") if is_admin else ("a site's", "worker")
            raise _DeniedError(
                f"The certificate of '{name}' is not {role} in {described(self._scope)}. Give a "
                f"folder that `sedna-like certs --{flag} NAME` has made."
            )
        return name

    def _check_site(self, call: Call, name: str) -> None:
        check_name(name, "site")
        if (certified := self._caller(call, is_admin=False)) not in (None, name):
            raise _DeniedError(f"The certificate is that of '{certified}', and not of '{name}'.")

    # Admins.

    async def _submit(self, requests: object, call: Call) -> pb.HubView:
        admin = self._caller(call, is_admin=True)
        first = await _next_message(call)
        _check_version(first.protocol_version)
        job = Job.decode(first.job)
        await self._board.submit(job, admin or "", lambda: _read_model(job, call))
        return self._view(job.name)

    async def _stop(self, request: pb.JobRequest, call: Call) -> pb.HubView:
        admin = self._caller(call, is_admin=True)
        _check_version(request.protocol_version)
        # Shielded, so that an admin who hangs up does not leave the job half stopped.
        await asyncio.shield(self._board.stop(request.job, admin or ""))
        return self._view(request.job)

    async def _get_view(self, request: pb.JobRequest, call: Call) -> pb.HubView:
        self._caller(call, is_admin=True)
        _check_version(request.protocol_version)
        return self._view(request.job or None)

    def _view(self, job: str | None) -> pb.HubView:
        return pb.HubView(view=msgspec.json.encode(self._board.view(job)))

    async def _status(self, request: object, call: Call) -> NoReturn:
        raise _DeniedError("This is a hub, which runs many jobs. Use `sedna-like jobs show JOB`.")

    # Sites.

    async def _get_job(self, request: pb.JobRequest, call: Call) -> pb.JobContent:
        certificate = self._listener.certificate_of(call)
        is_site = certificate is not None and federation_of(certificate) is not None
        name = self._caller(call, is_admin=not is_site)
        _check_version(request.protocol_version)
        job = await self._board.job(request.job, name if is_site else None).content()
        return pb.JobContent(job=job.encode())

    async def _attend(self, requests: object, call: Call) -> None:
        await call.send_initial_metadata(())
        first, board, link = await _next_message(call), self._board, asyncio.Event()
        name, certificate = first.name, self._listener.certificate_of(call)
        _check_version(first.protocol_version)
        self._check_site(call, name)

        async def listen() -> None:
            report = first
            while True:
                await board.take_report(name, link, *_contents_of(report, certificate))
                report = await call.read()
                if report is grpc.aio.EOF:
                    return
                check_link()

        def check_link() -> None:
            self._check_site(call, name)
            if board.sites[name].link is not link:
                raise InputError(
                    f"Another process has connected as site '{name}'. Run one `sedna-like site "
                    "run` for each certificate."
                )

        async def tell() -> None:
            told = None
            await link.wait()
            while True:
                check_link()
                if link.is_set():
                    link.clear()
                    if (jobs := pb.JobList(jobs=map(_listed, board.jobs_for(name)))) != told:
                        await call.write(told := jobs)
                with suppress(TimeoutError):
                    async with asyncio.timeout(REVOCATION_CHECK_SECONDS):
                        await link.wait()

        try:
            await first_of(listen(), tell())
        finally:
            is_revoked = certificate is not None and self._listener.is_revoked(certificate)
            board.leave(name, link, is_revoked=is_revoked)

    async def _serve_worker(self, hello: federation_pb2.Hello, call: Call) -> None:
        _check_version(hello.protocol_version)
        self._check_site(call, hello.name)
        job = self._board.job(hello.job, hello.name)
        current_job.set(job.name)
        try:
            run = await self._board.aggregator_for(job, hello.name)
        except UnavailableError as error:
            logger.warning("Job '%s' cannot be served now. %s", job.name, error)
            return
        except DamagedError as error:
            logger.warning("%s", error)
            run = None
        # Unless it is refused, a worker whose stream ends connects again.
        if run and run.coordinator and not run.closed.is_set():
            service = FederationService(run.coordinator, self._listener, run.features, self._scope)
            await first_of(service.serve(hello, call), run.closed.wait())
        elif job.state != "running" and not (run and run.coordinator):
            cause = _REASONS.get(job.state, _REASONS["failed"])
            reason = f"Job '{job.name}' is not running. {cause}."
            refusal = federation_pb2.Refusal(reason=reason, job_failed=True)
            await call.write(federation_pb2.AggregatorMessage(refusal=refusal))


def _refusing(method: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
    """Wrap a handler, so that the caller gets its errors as a status with their text."""
    codes = grpc.StatusCode

    async def handle(request: Any, call: Call) -> Any:
        try:
            return await method(request, call)
        except SednaLikeError as error:
            kinds = {
                _DeniedError: codes.PERMISSION_DENIED,
                UnknownJobError: codes.NOT_FOUND,
                UnavailableError: codes.ABORTED,
            }
            logger.warning("Refusing a call: %s", error)
            code = kinds.get(type(error), codes.FAILED_PRECONDITION)
            await call.abort(code, printable(str(error), 800))

    return handle


async def _next_message(call: Call) -> Any:
    with suppress(TimeoutError):
        async with asyncio.timeout(HELLO_SECONDS):
            if (message := await call.read()) is not grpc.aio.EOF:
                return message
    raise UnavailableError("The rest of the request has not arrived. Try again.")


async def _read_model(job: Job, call: Call) -> bytes:
    if not isinstance(model := job.initial_model, ModelFile):
        return b""
    content = bytearray()
    while len(content) < model.size:
        content += (await _next_message(call)).model_part
    if hashlib.sha256(content).hexdigest() != model.sha256:
        raise InputError("The initial model is not the one that the job names. Submit it again.")
    return bytes(content)


def _check_version(version: int) -> None:
    if version != PROTOCOL_VERSION:
        older = "this machine" if version < PROTOCOL_VERSION else "the hub"
        raise InputError(
            f"This machine speaks protocol version {version}, but the hub speaks "
            f"{PROTOCOL_VERSION}. Upgrade sedna_like on {older}, so that both run one release."
        )


def _contents_of(
    report: pb.SiteReport, certificate: x509.Certificate | None
) -> tuple[SiteOffer, dict[str, SiteDecision]]:
    for data in report.data:
        check_name(data.name, "data set")
    offer = SiteOffer(
        version=printable(report.version, 40),
        data=tuple(
            DataSet(
                name=data.name,
                columns=tuple(printable(column, 1000) for column in data.columns),
                has_budget=data.has_budget,
                only_evaluates=data.only_evaluates,
            )
            for data in report.data
        ),
        certificate_expires_at=certificate.not_valid_after_utc if certificate else None,
    )
    return offer, {
        job.name: SiteDecision(
            job.digest, _DECISIONS.get(job.state, "not seen"), printable(job.reason)
        )
        for job in report.jobs
    }


def _listed(job: HostedJob) -> pb.ListedJob:
    reason = f"{_REASONS[job.state]}." if job.state in _REASONS else ""
    state = _LISTED_STATES[job.state]
    return pb.ListedJob(name=job.name, digest=job.event.job.digest, state=state, reason=reason)
