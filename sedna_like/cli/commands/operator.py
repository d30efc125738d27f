"""The command `operator`, which runs jobs on a Kubernetes cluster."""

from typing import Annotated

from sedna_like.cli.flags import Flags
from sedna_like.k8s.images import Images
from sedna_like.loading import import_extra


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
    module = import_extra("sedna_like.k8s.operator", "k8s")
    module.run_operator(namespace or None, images, metrics_listen)
