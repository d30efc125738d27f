"""The ways to monitor a process: its log, a progress bar, Prometheus and `--outcome-file`."""

import io
import logging
import socket
import socketserver
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from sedna_like.errors import InputError, printable
from sedna_like.settings.address import Address

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

TEXT_FORMAT = "%(asctime)s %(levelname)s %(message)s"

_QUIET_SECONDS = 0.5
"""How long work may take before its progress bar appears."""
_terminal = threading.Lock()
_MOST_SCRAPERS = 32
_MOST_HEADER_BYTES = 2**16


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


@contextmanager
def progress_bar(title: str, total: float | None = None) -> Iterator[Callable[..., None]]:
    """Show a bar on stderr while the block runs, if that is a terminal, and then erase it.

    It yields a function that takes any of `completed`, `advance`, `total` and `description` as
    keywords. Without a total, the bar shows only that time passes. Work that starts while another
    bar is shown gets none of its own.
    """
    if not (sys.stderr and sys.stderr.isatty() and _terminal.acquire(blocking=False)):
        yield lambda **_: None
        return
    with ExitStack() as stack:
        stack.callback(_terminal.release)
        from rich import progress
        from rich.console import Console

        bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            *(progress.BarColumn(), progress.TaskProgressColumn(), progress.TimeElapsedColumn()),
            console=Console(stderr=True),
            transient=True,
            # Otherwise rich would take a result out of its pipe, and print it on stderr.
            redirect_stdout=bool(sys.stdout and sys.stdout.isatty()),
        )
        task = bar.add_task(printable(title, 60), total=total, visible=False)
        stderr = sys.stderr
        stack.enter_context(bar)
        # rich has replaced sys.stderr by a stream that prints above the bar.
        for handler in logging.root.handlers + logging.getLogger("sedna_like").handlers:
            if isinstance(handler, logging.StreamHandler) and handler.stream is stderr:
                handler.setStream(sys.stderr)
                stack.callback(handler.setStream, stderr)
        appearance = threading.Timer(_QUIET_SECONDS, bar.update, [task], {"visible": True})
        stack.callback(appearance.cancel)
        appearance.start()
        yield partial(bar.update, task)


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
    from prometheus_client import Gauge, ProcessCollector

    address = Address.parse(listen, "metrics_listen")
    ProcessCollector(registry=registry)
    if certificate_expires_at and certificate_expires_at() is not None:
        name = "sedna_like_certificate_expiry_timestamp_seconds"
        gauge = Gauge(name, "When TLS stops working.", registry=registry)
        gauge.set_function(lambda: certificate_expires_at() or 0)
    try:
        server = _MetricsServer(address, registry)
    except OSError as error:
        raise InputError(
            f"Cannot serve metrics on {address}: {error.strerror}. Give another --metrics-listen."
        ) from error
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with server:
        try:
            yield
        finally:
            server.shutdown()


class _MetricsServer(socketserver.ThreadingTCPServer):
    """An HTTP server for a Prometheus registry, in bounded memory whatever its callers do.

    prometheus_client's own keeps a thread, and megabytes of headers, for each caller that stalls.
    Here the oldest connection makes way for a new one.
    """

    daemon_threads = allow_reuse_address = True
    request_queue_size = 128

    def __init__(self, address: Address, registry: "CollectorRegistry") -> None:
        from prometheus_client import MetricsHandler

        class Handler(MetricsHandler):
            """A handler that drops a request whose headers are too long."""

            def setup(self) -> None:
                super().setup()
                head = bytearray()
                with self.rfile as lines:
                    while (line := lines.readline(_MOST_HEADER_BYTES - len(head))).strip():
                        head += line
                self.rfile = io.BytesIO(head if line else b"")

        found = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)
        self.address_family, *_, own = found[0]
        self._links: list[socket.socket] = []
        super().__init__(own, Handler.factory(registry))  # type: ignore[arg-type]

    def process_request(self, request: Any, client_address: Any) -> None:
        self._links = [*(link for link in self._links if link.fileno() >= 0), request]
        if len(self._links) > _MOST_SCRAPERS:
            with suppress(OSError):
                self._links.pop(0).shutdown(socket.SHUT_RDWR)
        super().process_request(request, client_address)

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):  # A caller that hangs up is no fault of ours.
            super().handle_error(request, client_address)
