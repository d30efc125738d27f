"""The command `hub`, which runs many jobs for a standing federation."""

import gc
from contextlib import suppress
from typing import Annotated

from sedna_like.cli.flags import Flags
from sedna_like.settings.peers import HubSettings


def hub(*, settings: Annotated[HubSettings, Flags] = HubSettings()) -> None:  # noqa: B008
    """Run a hub, the server that takes jobs from admins and runs them once sites approve.

    If it is restarted, it resumes every job from the store.
    """
    from sedna_like.hub.server import Hub
    from sedna_like.weights.packing import use_one_heap

    use_one_heap()
    # Each connection holds hundreds of objects, which the collector would keep walking.
    gc.set_threshold(100_000)
    # Being stopped is how a server ends well.
    with suppress(KeyboardInterrupt):
        Hub(**vars(settings)).run()
