"""The default container images of a job's pods. It imports little, to keep `--help` fast."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Images:
    """The default container images of the aggregator and the workers, and their pods' user."""

    aggregator_image: str = "sedna-like-aggregator:0.2.0"
    """The aggregator's container image, for a job that does not name its own."""
    worker_image: str = "sedna-like-worker:0.2.0"
    """The workers' container image, for a job that does not name its own."""
    any_user: bool = False
    """Let the cluster choose the user and group that pods run as, as OpenShift requires."""
