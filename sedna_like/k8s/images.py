"""The default container images of a job's pods. It imports little, to keep `--help` fast."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Images:
    """The defaults for a job's pods: their container images, and which Unix user they run as."""

    aggregator_image: str = "sedna-like-aggregator:0.2.0"
    """The aggregator's container image, for a job that does not name its own."""
    worker_image: str = "sedna-like-worker:0.2.0"
    """The workers' container image, for a job that does not name its own."""
    any_user: bool = False
    """Let the cluster choose the user and group that pods run as, as OpenShift requires."""
