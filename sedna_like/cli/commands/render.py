"""The command `render`, which prints a job's Kubernetes manifests for use without the operator."""

from pathlib import Path
from typing import Annotated

from sedna_like.cli.flags import Flags
from sedna_like.k8s.images import Images
from sedna_like.loading import import_extra


def render(file: Path, /, *, images: Annotated[Images, Flags] = Images()) -> None:  # noqa: B008
    """Print a job's Kubernetes manifests, for use without the operator. They hold private keys.

    Args:
        file: YAML with a FederatedLearningJob. Its other documents are printed too.
    """
    rendering = import_extra("sedna_like.k8s.rendering", "k8s")
    print(rendering.render_file(file, images), end="")
