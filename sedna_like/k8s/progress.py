"""Read a running job's progress from its aggregator's Prometheus metrics."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

import urllib3
from prometheus_client.parser import text_string_to_metric_families

from sedna_like.errors import SednaLikeError
from sedna_like.k8s.api import Api, is_in_pod
from sedna_like.k8s.objects import Object
from sedna_like.k8s.pods import METRICS_PORT
from sedna_like.settings.address import Address

TIMEOUT_SECONDS = 3


@dataclass(frozen=True)
class Progress:
    """A running job's round, workers and health, read from its aggregator's Prometheus metrics."""

    round: int
    round_started: datetime
    connected: int
    awaited: dict[str, bool]
    """Maps each joined worker's name to whether the aggregator is waiting for a result from it."""
    below_quorum: bool
    store_failing: bool

    @classmethod
    def parse(cls, exposition: str) -> "Progress":
        families = text_string_to_metric_families(exposition)
        samples = [sample for family in families for sample in family.samples]
        values = {sample.name.removeprefix("sedna_like_"): sample.value for sample in samples}
        awaited = [s for s in samples if s.name == "sedna_like_worker_awaited"]
        return cls(
            round=int(values["round"]),
            round_started=datetime.fromtimestamp(values["round_started_timestamp_seconds"], UTC),
            connected=int(values["workers_connected"]),
            awaited={sample.labels["worker"]: bool(sample.value) for sample in awaited},
            below_quorum=bool(values["below_quorum"]),
            store_failing=bool(values["store_failing"]),
        )


def read_progress(api: Api, pod: Object) -> Progress | None:
    """Read a training job's progress from the Prometheus metrics of its aggregator's `pod`.

    Return None if the metrics cannot be fetched or parsed.
    """
    try:
        return Progress.parse(_scrape(api, pod).decode())
    except (urllib3.exceptions.HTTPError, ValueError, KeyError):
        return None


def _scrape(api: Api, pod: Object) -> bytes:
    if not is_in_pod():
        # From outside a cluster, a pod's address seldom leads anywhere.
        with suppress(SednaLikeError):
            return api.fetch_from_pod(pod["metadata"]["name"], METRICS_PORT, "/metrics")
    url = f"http://{Address(pod['status']['podIP'], METRICS_PORT)}/metrics"
    return urllib3.request("GET", url, timeout=TIMEOUT_SECONDS, retries=False).data
