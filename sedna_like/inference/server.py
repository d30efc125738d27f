"""The inference server, which is the cloud's side of joint inference."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from sedna_like.catalog.references import find_version, open_model
from sedna_like.errors import InputError
from sedna_like.inference.batching import Batcher
from sedna_like.inference.grpc_service import (
    CALLS_ON_A_CONNECTION,
    MAX_CLIENTS,
    InferenceService,
    refusal_of,
)
from sedna_like.inference.live import LiveModel, Served, as_served, version_number
from sedna_like.inference.prometheus import ServerMetrics
from sedna_like.loading import import_extra
from sedna_like.models import ModelStore
from sedna_like.models.formats import load_model
from sedna_like.monitoring import serving_metrics, show_progress
from sedna_like.settings.address import Address
from sedna_like.settings.peers import ServerSettings
from sedna_like.transport.endpoints import Listener, allow_connections
from sedna_like.transport.loop import run_blocking

logger = logging.getLogger(__name__)

FAREWELL_SECONDS = 3.0
"""The seconds that an inference server gives open requests to finish when it shuts down."""


@dataclass(frozen=True)
class InferenceServer(ServerSettings):
    """Serves a large model's predictions to edge devices, and lets them download stored models.

    Requests that arrive while the model is busy are batched, so a row's output must not depend on
    other rows. The model is called on one thread. The keywords are the flags of `sedna-like serve`.
    """

    estimator: Any = None
    """The model to serve: an object with `predict`, or a class or function that makes one.

    It may also be a `Model` from the model store, or a `LiveModel`. If the setting `model` names a
    stored version or a model file, this is instead the class into which those weights are loaded.
    """

    def run(self) -> None:
        """Serve until the process is interrupted."""
        with self.running():
            while True:
                time.sleep(60)  # unlike a wait on a lock, Ctrl-C ends this on Windows too

    @contextmanager
    def running(self) -> Iterator[str]:
        """Serve during a `with` block, and yield HOST:PORT, with the actual port if 0 was given."""
        show_progress()
        listener, metrics = Listener(self.listen, self.tls_dir, self.insecure), ServerMetrics()
        http = Listener(self.http, self.tls_dir, self.insecure) if self.http else None
        if http and self.model is None and self.estimator is None:
            raise InputError("--http serves a model's answers. Give --estimator or --model.")
        for name in self.share:
            ModelStore(self.models).resolve(name)
        allow_connections(MAX_CLIENTS)
        with ExitStack() as stack:
            model = self._load(stack)
            metrics.version.set_function(lambda: version_number(model))
            expiry = listener.certificate_expires_at
            stack.enter_context(serving_metrics(metrics.registry, self.metrics_listen, expiry))

            async def start() -> Address:
                server, address = listener.open(
                    calls_each=CALLS_ON_A_CONNECTION, most_clients=MAX_CLIENTS
                )
                batcher = Batcher(model, self, metrics) if model else None
                if batcher:
                    stack.callback(batcher.close)
                if batcher and http:
                    await self._start_http(batcher, http, stack)
                await InferenceService(self, batcher, listener).add_to(server)
                await server.start()
                stack.callback(run_blocking, lambda _: server.stop(FAREWELL_SECONDS))
                return address

            address = run_blocking(lambda _: start())
            logger.info("Serving on %s.", address)
            yield str(address)

    async def _start_http(self, batcher: Batcher, listener: Listener, stack: ExitStack) -> None:
        import_extra("sedna_like.inference.rest", "http")
        from sedna_like.inference.rest import RestService
        from sedna_like.transport.http_server import MAX_CONNECTIONS, HttpServer

        server = HttpServer(
            RestService(batcher).app,
            listener,
            partial(refusal_of, listener, self.job),
            connections=max(MAX_CONNECTIONS, 2 * self.max_queue),
            farewell_seconds=FAREWELL_SECONDS,
        )
        address = await server.start()
        stack.callback(run_blocking, lambda _: server.stop())
        logger.info("Answering at http%s://%s/v2.", "s" if self.tls_dir else "", address)

    def _load(self, stack: ExitStack) -> Served | None:
        if self.model is not None:
            if (found := find_version(self.model, self.models)) is None:
                return load_model(open_model(self.model), self.estimator)
            live = LiveModel(
                str(found[1]), estimator=self.estimator, models=found[0], poll_every=self.poll_every
            )
            return stack.enter_context(live)
        if self.estimator is not None:
            return as_served(self.estimator)
        if not self.share:
            raise InputError("There is nothing to serve. Give --estimator, --model or --share.")
        return None
