"""The errors that sedna_like raises. Each message gives what happened, why, and the remedy."""

__all__ = [
    "DamagedError",
    "EstimatorError",
    "InputError",
    "JobError",
    "SednaLikeError",
    "UnavailableError",
]


class SednaLikeError(Exception):
    """The base of them all. `exit_code` is the status that the command ends with."""

    exit_code = 1


class InputError(SednaLikeError, ValueError):
    """A setting, file or model is wrong. Trying again unchanged would not help."""

    exit_code = 2


class EstimatorError(SednaLikeError):
    """The user's own code raised. The original exception is the `__cause__`."""


class UnavailableError(SednaLikeError):
    """A store or a peer cannot be used now, but may recover."""


class DamagedError(SednaLikeError):
    """Stored bytes are missing, or are not the bytes that were written."""


class JobError(SednaLikeError):
    """The job cannot go on. What it has stored is safe."""


def printable(text: str, limit: int = 500) -> str:
    """Return another party's `text` as one bounded line that cannot steer a terminal."""
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[: limit + 1])
    return shown if len(shown) <= limit else shown[: limit - 3] + "..."
