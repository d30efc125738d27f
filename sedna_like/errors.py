"""The errors that sedna_like raises. Each message gives what happened, why, and the remedy."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

__all__ = [
    "DamagedError",
    "EstimatorError",
    "InputError",
    "JobError",
    "SednaLikeError",
    "UnavailableError",
]

# Frameworks put these before the cause, where they would push it out of a shortened message.
_TRACES = re.compile(
    r"""(?mx)
    ^\ +File\ ".*",\ line\ \d+.*\n (\ {4}.*\n)*
    | ^.*\(most\ recent\ call\ last\):\n
    | Graph\ execution\ error:
    | (?<=error:\ )loc\(.*\):
    | \x1b\[\d+m
    | Label\ values:.*  # a site's data
    """
)


class SednaLikeError(Exception):
    """The base class of sedna_like's errors. A command that it ends exits with `exit_code`."""

    exit_code = 1
    shareable: str | None = None
    """The version of the error's message that a worker may send to its aggregator. None if the
    message could quote the site's data."""
    outcome: str | None = None
    """The error's message with any of the site's data removed. The command line writes it to the
    `--outcome-file`, which records how a command ended. If it is None, the full message is
    written."""

    def shared(self, text: str | None = None) -> Self:
        """Mark `text`, or the whole message, as safe to send to the aggregator. Return `self`."""
        self.shareable = text or str(self)
        return self


class InputError(SednaLikeError, ValueError):
    """A setting, file or model is wrong. Trying again unchanged would not help."""

    exit_code = 2


class ShareableError(SednaLikeError):
    """An error whose message quotes none of a site's data, so it may be sent to the aggregator.

    The text of any other error stays in the worker's own log. The message must hold no cell, no
    label and no text of another exception. Those go in `private`, which only the site sees.
    """

    def __init__(self, message: str, *, private: str = "") -> None:
        super().__init__(f"{message} {private}".rstrip())
        self.shareable = message


class SetupError(ShareableError, InputError):
    """An `InputError` about a model, a setting or the job, whose message quotes no data."""


class EstimatorError(SednaLikeError):
    """The user's own code raised an exception, which is this error's `__cause__`."""


class UnavailableError(SednaLikeError):
    """A store or a peer cannot be used now, but may recover."""


class DamagedError(SednaLikeError):
    """Stored bytes are missing, or are not the bytes that were written."""


class JobError(SednaLikeError):
    """A failure that stops the whole job. The rounds that it has stored are safe."""


@contextmanager
def blamed_on(culprit: str, when: str = "") -> Iterator[None]:
    """Wrap any exception from the user's code in an `EstimatorError`, except sedna_like's own."""
    try:
        yield
    except SednaLikeError:
        raise
    except (Exception, SystemExit) as error:
        # On any other thread, sys.exit() would end that thread alone, and the job would hang.
        if isinstance(error, SystemExit) and threading.current_thread() is threading.main_thread():
            raise
        raise blame(culprit, when, error) from error


def blame(culprit: str, when: str, error: BaseException) -> EstimatorError:
    """Return the `EstimatorError` which says that the user's code, `culprit`, raised `error`."""
    raised = f"{culprit} raised {type(error).__name__} {when}".rstrip()
    try:
        said = _without_traces(str(error))
    except Exception:  # its __str__ is the user's code too
        said = ""
    blamed = EstimatorError(f"{raised}: {said}" if said else f"{raised}.")
    return blamed.shared(f"{raised}, whose text is only in the site's own log.")


def cause_of(error: BaseException, limit: int = 400) -> str:
    """Return a library's error message on one line, for quoting inside a message of ours."""
    return printable(" ".join(_without_traces(str(error)).split()), limit).removesuffix(".")


def _without_traces(text: str) -> str:
    return re.sub(r"\n\s*\n", "\n", _TRACES.sub("", text)).strip()


def printable(text: str, limit: int = 500) -> str:
    """Escape the control characters in untrusted `text`, and shorten it, for a log or a message."""
    if not (shown := text[: limit + 1]).isprintable():
        shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in shown)
    return shown if len(shown) <= limit else shown[: limit - 3] + "..."
