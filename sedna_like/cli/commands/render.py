"""Jobs on Kubernetes, without an operator."""

from pathlib import Path
from typing import Annotated

from sedna_like.cli.flags import Flags
from sedna_like.k8s.extra import needing_extra
from sedna_like.k8s.images import Images


def render(file: Path, /, *, images: Annotated[Images, Flags] = Images()) -> None:  # noqa: B008
    """Print the manifests that the operator would apply. They hold new private keys.

    Args:
        file: YAML with a FederatedLearningJob. Its other documents are printed too.
    """
    with needing_extra():
        from sedna_like.k8s.rendering import render_file

    print(render_file(file, images), end="")
