"""What a peer shows on its metrics port."""

from collections.abc import Iterator
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, Gauge

from sedna_like.monitoring import serving_metrics
from sedna_like.settings import Address


@contextmanager
def exposing(
    registry: CollectorRegistry, listen: str | None, certificate_expires_at: float | None
) -> Iterator[None]:
    if listen is None:
        yield
        return
    if certificate_expires_at is not None:
        name = "sedna_like_certificate_expiry_timestamp_seconds"
        Gauge(name, "When TLS stops working.", registry=registry).set(certificate_expires_at)
    with serving_metrics(registry, *Address.parse(listen)):
        yield
