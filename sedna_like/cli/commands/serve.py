"""The command `serve`, which runs an inference server."""

from contextlib import suppress
from typing import Annotated

from sedna_like.cli.flags import Flags
from sedna_like.loading import load_object
from sedna_like.settings.peers import ServerSettings

_DEFAULTS = ServerSettings()


def serve(
    *, estimator: str | None = None, settings: Annotated[ServerSettings, Flags] = _DEFAULTS
) -> None:
    """Run an inference server, which predicts for edge devices and lets them download models.

    Args:
        estimator: The model to serve, as file.py:Name. With --model, the class for its weights.
    """
    from sedna_like.inference import InferenceServer
    from sedna_like.transport.loop import prefer_uvloop

    prefer_uvloop()
    server = InferenceServer(load_object(estimator) if estimator else None, **vars(settings))
    # Being stopped is how a server ends well.
    with suppress(KeyboardInterrupt):
        server.run()
