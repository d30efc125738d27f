"""How a process is watched: its log and its Prometheus endpoint."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server

from sedna_like.errors import InputError


def show_progress() -> None:
    """Log to stderr, unless the program has set logging up itself: a wait must not be silent."""
    logger = logging.getLogger("sedna_like")
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        logger.addHandler(handler)
        # TensorFlow gives the root logger a handler later, which would print each line again.
        logger.propagate = False


@contextmanager
def serving_metrics(registry: CollectorRegistry, host: str, port: int) -> Iterator[None]:
    """Serve `registry`, with the process's own memory and CPU use, at /metrics."""
    ProcessCollector(registry=registry)
    try:
        server, thread = start_http_server(port, host, registry)
    except OSError as error:
        raise InputError(
            f"Cannot serve metrics on {host}:{port}: {error.strerror}. "
            "Give another --metrics-listen."
        ) from error
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()
        thread.join()
