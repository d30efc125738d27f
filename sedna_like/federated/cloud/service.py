"""The gRPC server of an aggregator or a relay, which authenticates and connects workers."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import grpc
from cryptography import x509
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from sedna_like.errors import InputError, printable
from sedna_like.federated.cloud.combiner import Combiner
from sedna_like.federated.cloud.connection import Publisher, Stream, WorkerConnection
from sedna_like.federated.cloud.progress import TICK_SECONDS, AggregatorMetrics, ProgressReporter
from sedna_like.federated.cloud.receiver import Sender, UpdateReceiver
from sedna_like.federated.cloud.recorder import Recorder
from sedna_like.federated.logic.analysis import check_terms
from sedna_like.federated.logic.roster import Applicant, Sharing
from sedna_like.federated.logic.rounds import ClosedRound, JobStatus
from sedna_like.federated.logic.state import JobState
from sedna_like.federated.messages import description_from, from_json
from sedna_like.federated.queries import AnalysisTerms
from sedna_like.settings.address import Address
from sedna_like.settings.checks import check_name
from sedna_like.settings.peers import MAX_WORKERS, Feature, check_compatible
from sedna_like.transport import PROTOCOL_VERSION
from sedna_like.transport.certificates import described, fingerprint_of, jobs_of, name_of
from sedna_like.transport.chunks import BrokenTransferError, Chunk, in_words, parse, serialize
from sedna_like.transport.credentials import REVOCATION_CHECK_SECONDS
from sedna_like.transport.endpoints import Listener, allow_connections
from sedna_like.transport.loop import first_of
from sedna_like.transport.v1 import federation_pb2 as pb

logger = logging.getLogger(__name__)

HELLO_SECONDS = 60.0
FAREWELL_SECONDS = 1.0
MAX_INSTANCE_LENGTH = 64

_REVOKED = "its certificate has been revoked"


class RoundServer:
    """The base class of an aggregator and a relay: holds the job's state and worker connections.

    A subclass calls `_advance` and `_wait` in a loop, and stores or forwards each closed round.
    """

    def __init__(self, state: JobState, combiner: Combiner) -> None:
        self.state = state
        self.metrics = AggregatorMetrics()
        self.receiver = UpdateReceiver(state, combiner, self.metrics)
        self.recorder = Recorder()
        self._combiner = combiner
        self._publisher = Publisher(state, combiner)
        self._progress = ProgressReporter(state, self.metrics, self._notify, time.monotonic())
        self._connections: dict[str, WorkerConnection] = {}
        self._changed = asyncio.Event()
        state.on_change, state.on_record = self._changed.set, self.recorder.note

    @property
    def job_id(self) -> str:
        """The job's random id, which is empty until the job's initial model has been stored."""
        return self._publisher.job_id

    def status(self) -> JobStatus:
        """Return the job's current status, including the activity that each worker reports."""
        activities = {name: in_words(each.progress) for name, each in self._connections.items()}
        busy = {name: text for name, text in activities.items() if text}
        return replace(self.state.status(time.monotonic()), activities=busy)

    async def connect(
        self, stream: Stream, sender: Sender, applicant: Applicant
    ) -> WorkerConnection:
        """Register and return a worker's new connection, closing any earlier one under its name.

        The caller must pass the returned connection to `disconnect` when its stream ends.
        """
        name = sender.name
        while earlier := self._connections.get(name):
            # After a power cut, the old connection looks open until its keep-alive runs out.
            if earlier.instance != applicant.instance and await earlier.is_alive():
                raise InputError(
                    "another worker with this name is connected. Give each site its own --name."
                )
            self.disconnect(earlier, None)
        parts = self.state, self._publisher, self.receiver, self.metrics
        connection = WorkerConnection(stream, sender, applicant.instance, *parts)
        self._connections[name] = connection
        self.metrics.connected.set(len(self._connections))
        logger.info("Worker '%s' has connected.", name)
        self.state.connect(name, applicant)
        # Even if nothing is due for hours, the worker should know that it has got through.
        connection.send(self._publisher.greeting())
        return connection

    def disconnect(self, connection: WorkerConnection, farewell: str | None) -> None:
        """Close a worker's connection.

        `farewell` is the worker's reason for leaving the job. If it is None, the worker stays in
        the job and may reconnect.
        """
        connection.drop()
        name = connection.name
        if self._connections.get(name) is not connection:
            return
        del self._connections[name]
        self.metrics.connected.set(len(self._connections))
        self.state.disconnect(name, time.monotonic(), farewell)
        logger.info("Worker '%s' has disconnected%s.", name, f": {farewell}" if farewell else "")

    async def dismiss_workers(self, reason: str) -> None:
        """Tell every worker that the job has failed, and wait briefly for them to leave."""
        refusal = pb.Refusal(reason=reason, job_failed=True)
        for connection in self._connections.values():
            connection.send(pb.AggregatorMessage(refusal=refusal))
        with suppress(TimeoutError):
            async with asyncio.timeout(FAREWELL_SECONDS):
                while self._connections:
                    self._changed.clear()
                    await self._changed.wait()

    def _drop_connections(self) -> None:
        """Close every connection. The workers then reconnect, and are sent their tasks anew."""
        for connection in list(self._connections.values()):
            self.disconnect(connection, None)

    def _notify(self, text: str) -> None:
        for connection in self._connections.values():
            connection.send(pb.AggregatorMessage(notice=pb.Notice(text=text)))

    def _advance(self, now: float) -> ClosedRound | None:
        """Open and close the job's rounds as they become due, and send workers their new tasks.

        Return the round that has just closed, or None.
        """
        self._changed.clear()
        closed = self.state.advance(now)
        self.metrics.enter(self.state.phase)
        for name in filter(self._connections.__contains__, self.state.take_newly_tasked()):
            self._connections[name].wake()
        return closed

    async def _wait(self, now: float, until: float = 0) -> None:
        """Wait for an event from a worker, or for the next deadline."""
        self._progress.waiting(now)
        times = (self.state.next_deadline(now), until, now + TICK_SECONDS)
        with suppress(TimeoutError):
            async with asyncio.timeout(min(due - now for due in times if due and due > now)):
                await self._changed.wait()


Handlers = Mapping[str, "grpc.RpcMethodHandler[Any, Any]"]


async def add_services(server: grpc.aio.Server, services: Mapping[str, Handlers]) -> None:
    """Add services to a gRPC server, each as its handlers by name, and report them as healthy."""
    health_service = health.aio.HealthServicer()
    for name, handlers in services.items():
        service = f"{pb.DESCRIPTOR.package}.{name}"
        generic = grpc.method_handlers_generic_handler(service, dict(handlers))
        server.add_generic_rpc_handlers([generic])
        await health_service.set(service, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(health_service, server)


def federation_handlers(
    serve: Callable[[pb.Hello, Stream], Awaitable[None]],
    status: Callable[[pb.StatusRequest, Stream], Awaitable[pb.Status]],
    job: str | None = None,
) -> Handlers:
    """Return the handlers of the service Federation, for one `job` or for a hub's many.

    `serve` gets each worker's first message and its stream, and raises `InputError` to refuse it.
    """

    async def greet(stream: Stream) -> None:
        # Left to the first write, the headers would be sent twice if that write were cancelled,
        # which fails, and leaves the stream open with nobody at this end.
        await stream.send_initial_metadata(())
        try:
            async with asyncio.timeout(HELLO_SECONDS):
                message = await stream.read()
        except TimeoutError:
            return
        if message is grpc.aio.EOF:
            return
        if isinstance(message, Chunk):
            raise BrokenTransferError("A chunk has come before the greeting.")
        hello = message.hello
        try:
            await serve(hello, stream)
        except InputError as error:
            name, asked = printable(hello.name, 80), job or printable(hello.job, 80)
            reason = f"Worker '{name}' cannot join job '{asked}': {error}"
            logger.warning("%s", reason)
            await stream.write(pb.AggregatorMessage(refusal=pb.Refusal(reason=reason)))

    async def join(requests: object, stream: Stream) -> None:
        try:
            await greet(stream)
        except BrokenTransferError:
            # Send no refusal: the network may be at fault. The worker reconnects and resumes.
            logger.warning("Dropping a connection that has sent a malformed message.")

    # Not through the generated stub, whose serialiser would refuse pre-serialised chunks.
    return {
        "Join": grpc.stream_stream_rpc_method_handler(
            join, partial(parse, pb.WorkerMessage), serialize
        ),
        "GetStatus": grpc.unary_unary_rpc_method_handler(
            status, pb.StatusRequest.FromString, serialize
        ),
    }


def _terms_in(hello: pb.Hello) -> AnalysisTerms | None:
    return from_json(hello.analysis, AnalysisTerms) if hello.analysis else None


class FederationService:
    """The gRPC service that checks each worker's certificate and first message, then connects it.

    A relay is accepted only if relays are compatible with the job's `features`. Workers'
    certificates must be for the job, or for `scope` if that is given.
    """

    def __init__(
        self, server: RoundServer, listener: Listener, features: set[Feature], scope: str = ""
    ) -> None:
        self._scope = scope or server.state.settings.job
        self._server = server
        self._state = server.state
        self._settings = server.state.settings
        self._listener = listener
        self._features = features
        self.handlers = federation_handlers(self.serve, self._status, self._settings.job)

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[Address]:
        settings = self._settings
        # More than `workers` may join, and an upload that is staged on disk takes a second file.
        if (allowed := allow_connections(2 * MAX_WORKERS)) < settings.workers:
            logger.warning(
                "The system's limit of open files allows about %d workers, and the job has %d. "
                "Raise the limit that `ulimit -Hn` shows, such as with LimitNOFILE in systemd.",
                allowed,
                settings.workers,
            )
        server, address = self._listener.open(
            settings.sample_size or settings.workers, joining=settings.workers
        )
        await add_services(server, {"Federation": self.handlers})
        await server.start()
        try:
            logger.info("Job '%s' is listening on %s.", settings.job, address)
            yield address
        finally:
            await server.stop(None)

    async def _status(self, request: pb.StatusRequest, call: Stream) -> pb.Status:
        try:
            self._check_certificate(self._listener.certificate_of(call))
        except InputError as error:
            reason = f"The aggregator refuses this caller: {error}"
            await call.abort(grpc.StatusCode.PERMISSION_DENIED, reason)
        return pb.Status(**asdict(self._server.status()))

    async def serve(self, hello: pb.Hello, stream: Stream) -> None:
        """Converse with a worker until its stream ends. Raise `InputError` to refuse it."""
        certificate = self._listener.certificate_of(stream)
        self._check_certificate(certificate)
        self._check_hello(hello, certificate)
        applicant = Applicant(
            hello.instance,
            self._may_evaluate(hello),
            description_from(hello.data_description),
            hello.is_relay,
            Sharing(tuple(hello.disclosed), tuple(hello.withheld), hello.min_peers),
            is_at_work=bool(hello.job_id),
            trains=not hello.only_evaluates,
            terms=_terms_in(hello),
        )
        if not applicant.evaluates and self._settings._only_validates:
            raise InputError(
                "the job has 0 rounds, and this worker does not evaluate. Give it --valid-data."
            )
        identity = fingerprint_of(certificate) if certificate else None
        sender = Sender(hello.name, identity, hello.is_relay)
        connection = await self._server.connect(stream, sender, applicant)
        try:
            await first_of(connection.converse(), self._until_revoked(connection, certificate))
        finally:
            self._server.disconnect(connection, connection.farewell)

    async def _until_revoked(
        self, connection: WorkerConnection, certificate: x509.Certificate | None
    ) -> None:
        """Return once the worker's certificate is revoked, which ends its connection."""
        if certificate is None:
            await asyncio.Future()
        while not (certificate and self._listener.is_revoked(certificate)):
            await asyncio.sleep(REVOCATION_CHECK_SECONDS)
        connection.farewell = _REVOKED

    def _check_certificate(self, certificate: x509.Certificate | None) -> None:
        if certificate is None:
            return
        if self._listener.is_revoked(certificate):
            raise InputError(f"{_REVOKED}. Ask the job's owner for a new one.")
        if self._scope not in (jobs := jobs_of(certificate)):
            raise InputError(
                f"its certificate is for {described(', '.join(jobs))}. "
                "Give --tls-dir a folder that was made for this job."
            )

    def _check_hello(self, hello: pb.Hello, certificate: x509.Certificate | None) -> None:
        if hello.protocol_version != PROTOCOL_VERSION:
            older = "this worker" if hello.protocol_version < PROTOCOL_VERSION else "the aggregator"
            raise InputError(
                f"it speaks protocol version {hello.protocol_version}, but the aggregator speaks "
                f"{PROTOCOL_VERSION}. Upgrade sedna_like on {older}, so that both run one release."
            )
        check_name(hello.name, "worker")
        if hello.job != self._settings.job:
            raise InputError(
                f"it asks for job '{printable(hello.job, 80)}'. Check its --job and --aggregator."
            )
        check_terms(_terms_in(hello), self._settings.analysis, is_relay=hello.is_relay)
        # A relay that has just started does not know the id, and leaves this check to its sites.
        knows_id = self._server.job_id or Feature.RELAY not in self._features
        if knows_id and hello.job_id not in ("", self._server.job_id):
            raise InputError(
                "it has worked for another job of this name. To take part in this one, start the "
                "worker again. To resume the other, give the aggregator that job's --store."
            )
        if certificate and name_of(certificate) != hello.name:
            raise InputError(
                f"its certificate is that of '{printable(name_of(certificate), 80)}'. "
                "Give that as --name, or give --tls-dir this worker's own folder."
            )
        if len(hello.instance) > MAX_INSTANCE_LENGTH:
            raise InputError(f"its instance is longer than {MAX_INSTANCE_LENGTH} characters.")
        if hello.is_relay:
            if Feature.RELAY in self._features:
                raise InputError("it is a relay, as this is. Connect it to the job's aggregator.")
            check_compatible(self._features | {Feature.RELAY})
        if hello.requires_masking and not self._settings.secure_aggregation:
            raise InputError(
                "it requires secure aggregation, which the job does not use. Give the aggregator "
                "--secure-aggregation."
            )
        if not self._state.has_room_for(hello.name, MAX_WORKERS):
            raise InputError(f"the job has reached its limit of {MAX_WORKERS:,} workers.")

    def _may_evaluate(self, hello: pb.Hello) -> bool:
        """Return whether a worker should be asked to evaluate global models.

        Under site-level differential privacy, the worker must have agreed to disclose its metrics,
        because no noise is added to metrics.
        """
        if not (hello.evaluates and self._settings.site_epsilon) or "metrics" in hello.disclosed:
            return hello.evaluates
        reason = (
            "site_epsilon adds no noise to metrics. If the site's validation rows may be seen, "
            "give its worker --disclose metrics"
        )
        if self._settings.best_metric:
            raise InputError(f"best_metric needs its evaluations, but {reason}.")
        if hello.only_evaluates:
            raise InputError(f"it only evaluates, but {reason}.")
        logger.warning("'%s' is not asked to evaluate, since %s.", hello.name, reason)
        return False
