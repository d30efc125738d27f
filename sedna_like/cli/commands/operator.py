"""Jobs on Kubernetes, kept by an operator."""

from typing import Annotated

from sedna_like.cli.flags import Flags
from sedna_like.k8s.extra import needing_extra
from sedna_like.k8s.images import Images


def operator(
    *,
    namespace: str | None = None,
    images: Annotated[Images, Flags] = Images(),  # noqa: B008
    metrics_listen: str | None = None,
) -> None:
    """Run the FederatedLearningJobs of a Kubernetes cluster, from a pod or from KUBECONFIG.

    Args:
        namespace: The one namespace to serve. By default, all.
        metrics_listen: HOST:PORT on which to serve the process's Prometheus metrics, for probes.
    """
    with needing_extra():
        from sedna_like.k8s.operator import run_operator

    run_operator(namespace or None, images, metrics_listen)
