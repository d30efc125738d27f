"""What `--outcome-file` holds."""

import logging
from pathlib import Path

import msgspec


class Outcome(msgspec.Struct, kw_only=True):
    """How a command ended. On Kubernetes it is the pod's termination message."""

    format_version: int = 1
    error: str | None = None
    round: int | None = None
    """The last round, from an aggregator that has finished."""

    def write(self, path: Path) -> None:
        try:
            path.write_bytes(msgspec.json.encode(self))
        except OSError as error:
            # The exit status must go on saying how the job went.
            logging.getLogger(__name__).warning("Cannot write %s: %s.", path, error.strerror)
