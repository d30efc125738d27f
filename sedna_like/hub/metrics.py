"""The Prometheus metrics of a hub and of all its running jobs, for one endpoint."""

from collections import Counter
from collections.abc import Iterator
from typing import get_args

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from sedna_like.hub.board import Board
from sedna_like.hub.view import State


class HubMetrics(Collector):
    """The hub's Prometheus metrics, and each running aggregator's with the label `federated_job`.

    It runs on the thread of the metrics' server, so it reads only copies of the hub's tables.
    """

    def __init__(self, board: Board) -> None:
        self._board = board

    def collect(self) -> Iterator[Metric]:
        jobs, families = list(self._board.jobs.values()), dict[str, Metric]()
        counts = Counter(job.state for job in jobs)
        total = GaugeMetricFamily("sedna_like_hub_jobs", "Jobs in each state.", labels=["state"])
        for state in get_args(State):
            total.add_metric([state], counts[state])
        online = GaugeMetricFamily(
            "sedna_like_hub_site_online", "1 while connected.", labels=["site"]
        )
        for name, site in list(self._board.sites.items()):
            online.add_metric([name], site.link is not None)
        states = GaugeMetricFamily(
            "sedna_like_hub_job_state",
            "1 for the state of each job that is waiting, running or failed.",
            labels=["federated_job", "state"],
        )
        for job in jobs:
            if job.is_open or job.state == "failed":
                states.add_metric([job.name, job.state], 1)
            coordinator = job.coordinator
            for own in coordinator.metrics.registry.collect() if coordinator else ():
                family = families.setdefault(
                    own.name, Metric(own.name, own.documentation, own.type)
                )
                label = {"federated_job": job.name}
                family.samples += [
                    each._replace(labels=each.labels | label) for each in own.samples
                ]
        yield from (total, online, states, *families.values())
