"""The command `relay`, which joins a job on behalf of the sites of one plant or region."""

from typing import Annotated

from sedna_like.cli.flags import Flags
from sedna_like.settings.peers import RelaySettings


def relay(*, settings: Annotated[RelaySettings, Flags]) -> None:
    """Join a job as one worker on behalf of many sites, which then share one uplink."""
    from sedna_like.federated.relay import run_relay

    run_relay(settings)
