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
    """Run the Kubernetes operator, which starts and monitors a cluster's FederatedLearningJobs.

    It uses the credentials of the pod that it runs in, or those that KUBECONFIG names.

    Args:
        namespace: The only namespace to watch. By default, all namespaces.
        metrics_listen: HOST:PORT on which to serve the operator's Prometheus metrics, which
            Kubernetes health probes can request.
    """
    module = import_extra("sedna_like.k8s.operator", "k8s")
    module.run_operator(namespace or None, images, metrics_listen)
