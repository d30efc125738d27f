"""The ways to monitor a process: its log, its Prometheus endpoint and its `--outcome-file`."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from sedna_like.errors import InputError
from sedna_like.settings.address import Address

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

TEXT_FORMAT = "%(asctime)s %(levelname)s %(message)s"


def show_progress() -> None:
    """Send the package's log to stderr at INFO level, unless the program has configured logging.

    Otherwise a job that waits for its peers would look as if it had hung.
    """
    logger = logging.getLogger("sedna_like")
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter(TEXT_FORMAT))
        logger.addHandler(handler)
        # TensorFlow gives the root logger a handler later, which would print each line again.
        logger.propagate = False


def log_as_json() -> None:
    """Write each log record, warning and uncaught exception of the process as one line of JSON."""
    from pythonjsonlogger.json import JsonFormatter

    names = {"levelname": "level", "name": "logger", "exc_info": "traceback"}
    handler = logging.StreamHandler()
    handler.setFormatter(
        JsonFormatter(["levelname", "name", "message"], rename_fields=names, timestamp="time")
    )
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    sys.excepthook = lambda *raised: logging.critical("%r", raised[1], exc_info=raised)


class ExitRecord(msgspec.Struct, kw_only=True):
    """The record of how a command ended, which `--outcome-file` writes as JSON.

    On Kubernetes it is the pod's termination message.
    """

    format_version: int = 1
    error: str | None = None
    round: int | None = None
    """The number of the job's last round. Only an aggregator that has finished sets it."""

    def write(self, path: Path) -> None:
        try:
            path.write_bytes(msgspec.json.encode(self))
        except OSError as error:
            # The exit status must go on saying how the job went.
            logging.getLogger(__name__).warning("Cannot write %s: %s.", path, error.strerror)


@contextmanager
def serving_metrics(
    registry: "CollectorRegistry",
    listen: str | None,
    certificate_expires_at: Callable[[], float | None] | None,
) -> Iterator[None]:
    """Serve Prometheus metrics at `listen` during the block. Do nothing if `listen` is None.

    The process's memory and CPU use, and the expiry of its certificate, are added to `registry`.
    """
    if listen is None:
        yield
        return
    from prometheus_client import Gauge, ProcessCollector, start_http_server

    address = Address.parse(listen, "metrics_listen")
    ProcessCollector(registry=registry)
    if certificate_expires_at and certificate_expires_at() is not None:
        name = "sedna_like_certificate_expiry_timestamp_seconds"
        gauge = Gauge(name, "When TLS stops working.", registry=registry)
        gauge.set_function(lambda: certificate_expires_at() or 0)
    try:
        server, thread = start_http_server(address.port, address.host, registry)
    except OSError as error:
        raise InputError(
            f"Cannot serve metrics on {address}: {error.strerror}. Give another --metrics-listen."
        ) from error
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()
        thread.join()
