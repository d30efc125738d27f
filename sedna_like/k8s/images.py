"""The default images of a job's pods. It imports little, because `--help` lists these settings."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Images:
    """The default images of an aggregator and of a worker."""

    aggregator_image: str = "sedna-like-aggregator:0.2.0"
    """The aggregator's image, where a job names none."""
    worker_image: str = "sedna-like-worker:0.2.0"
    """The workers' image, where a job names none."""
    any_user: bool = False
    """Leave the pods' user and group to the cluster, as OpenShift demands."""
