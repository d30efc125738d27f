"""The cloud's side of joint inference."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from sedna_like.errors import InputError
from sedna_like.inference.live import LiveModel, Served, as_served, version_number
from sedna_like.inference.predictor import Predictor
from sedna_like.inference.prometheus import ServerMetrics
from sedna_like.inference.service import InferenceService
from sedna_like.loading import import_extra
from sedna_like.models import ModelStore
from sedna_like.monitoring import serving_metrics, show_progress
from sedna_like.settings.address import Address
from sedna_like.settings.peers import ServerSettings
from sedna_like.transport.endpoints import MAX_PREDICTION_BYTES, Listener
from sedna_like.transport.loop import run_blocking

logger = logging.getLogger(__name__)

FAREWELL_SECONDS = 3.0


@dataclass(frozen=True)
class InferenceServer(ServerSettings):
    """Answers edges with a large model, and hands them their own from the model store.

    Requests that arrive while the model is busy run together, so the model must answer each row by
    itself. It is called on one thread. The keywords are the flags of `sedna-like serve`.
    """

    estimator: Any = None
    """Anything with `predict`, a class or function that makes it, or a stored or live model. With
    `model`, the class that the stored weights are for."""

    def run(self) -> None:
        """Serve until the process is interrupted."""
        with self.running():
            while True:
                time.sleep(60)  # unlike a wait on a lock, Ctrl-C ends this on Windows too

    @contextmanager
    def running(self) -> Iterator[str]:
        """Serve during a `with` block, and give the address, in which a port of 0 is filled in."""
        show_progress()
        listener, metrics = Listener(self.listen, self.tls_dir, self.insecure), ServerMetrics()
        http = Listener(self.http, self.tls_dir, self.insecure) if self.http else None
        if http and self.model is None and self.estimator is None:
            raise InputError("--http serves a model's answers. Give --estimator or --model.")
        for name in self.share:
            ModelStore(self.models).resolve(name)
        with ExitStack() as stack:
            model = self._load(stack)
            metrics.version.set_function(lambda: version_number(model))
            expiry = listener.certificate_expires_at
            stack.enter_context(serving_metrics(metrics.registry, self.metrics_listen, expiry))

            async def start() -> Address:
                server, address = listener.open(max_message_bytes=MAX_PREDICTION_BYTES)
                predictor = Predictor(model, self, metrics) if model else None
                if predictor:
                    stack.callback(predictor.batcher.close)
                if predictor and http:
                    await self._start_http(predictor, http, stack)
                await InferenceService(self, predictor, listener).add_to(server)
                await server.start()
                stack.callback(run_blocking, lambda _: server.stop(FAREWELL_SECONDS))
                return address

            address = run_blocking(lambda _: start())
            logger.info("Serving on %s.", address)
            yield str(address)

    async def _start_http(self, predictor: Predictor, listener: Listener, stack: ExitStack) -> None:
        import_extra("sedna_like.inference.rest", "http")
        from sedna_like.inference.rest import RestService

        service = RestService(predictor, listener, self.job, FAREWELL_SECONDS)
        address = await service.start()
        stack.callback(run_blocking, lambda _: service.stop())
        logger.info("Answering at http%s://%s/v2.", "s" if self.tls_dir else "", address)

    def _load(self, stack: ExitStack) -> Served | None:
        if self.model is not None:
            live = LiveModel(
                self.model, estimator=self.estimator, models=self.models, poll_every=self.poll_every
            )
            return stack.enter_context(live)
        if self.estimator is not None:
            return as_served(self.estimator)
        if not self.share:
            raise InputError("There is nothing to serve. Give --estimator, --model or --share.")
        return None
