"""Make Ctrl-C and SIGTERM stop a process that runs the user's code on its main thread.

That code may catch `KeyboardInterrupt`, install handlers of its own, fork, or never return.
"""

import _thread
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from sedna_like.errors import SednaLikeError, blame

GRACE_SECONDS = 5.0
"""The seconds that the user's code gets to finish at shutdown before it is interrupted. If it is
still running after as many seconds again, the process exits without waiting for it."""

last_resort: Callable[[BaseException], None] | None = None
"""The function that ends the process if the user's code ignores every interrupt.

Only the command line sets it, since a library must not end its caller's process.
"""

_STOPS = (signal.SIGINT, signal.SIGTERM)


class StopSignals:
    """A detector of Ctrl-C and SIGTERM that works even if the user's code swallows them.

    Python writes each signal's number to a socket, whichever handler is installed by then, and even
    while the main thread is in native code. So no code can hide one.
    """

    def __init__(self) -> None:
        self.reader, self.writer = socket.socketpair()
        self.reader.setblocking(False)
        self.writer.setblocking(False)
        self._stops = {s for s in _STOPS if signal.getsignal(s) is signal.default_int_handler}
        self._arrived = False
        self._reading = threading.Lock()

    def have_arrived(self) -> bool:
        with self._reading, suppress(BlockingIOError):
            while numbers := self.reader.recv(256):
                self._arrived |= not self._stops.isdisjoint(numbers)
        return self._arrived

    def interrupt(self) -> None:
        """Raise `KeyboardInterrupt` on the main thread, even if it is blocked in a system call."""
        if signal.SIGINT not in self._stops or not callable(signal.getsignal(signal.SIGINT)):
            return
        if sys.platform == "win32":
            _thread.interrupt_main()
        else:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)


_watched: StopSignals | None = None


@contextmanager
def watching() -> Iterator[StopSignals | None]:
    """Yield a `StopSignals` that detects Ctrl-C and SIGTERM for the length of the block.

    It yields None on any thread but the main one, and if something else already watches signals.
    """
    global _watched
    if not _is_main_thread():
        yield None
        return
    signals = StopSignals()
    with signals.reader, signals.writer:
        if (other := signal.set_wakeup_fd(signals.writer.fileno())) != -1:
            signal.set_wakeup_fd(other)
            yield None
            return
        try:
            _watched = signals
            yield signals
        finally:
            _watched = None
            signal.set_wakeup_fd(-1)


def raise_if_stopped() -> None:
    """Raise `KeyboardInterrupt` if Ctrl-C or SIGTERM arrived, but the user's code swallowed it."""
    if _watched and _is_main_thread():
        # An event loop of the user's may have taken the socket's place.
        signal.set_wakeup_fd(_watched.writer.fileno())
        if _watched.have_arrived():
            raise KeyboardInterrupt


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


if sys.platform != "win32":
    _forking = threading.local()

    def _hold_signals() -> None:
        # Python forgets a signal that reaches a child before it runs, and Pool.terminate hangs.
        _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)

    def _release_signals() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)

    def _reset_signals() -> None:
        """Restore the default handling of signals in a forked child process."""
        global _watched
        if _watched:
            _watched = None
            signal.set_wakeup_fd(-1)
        if signal.getsignal(signal.SIGTERM) is signal.default_int_handler:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        _release_signals()

    os.register_at_fork(
        before=_hold_signals, after_in_parent=_release_signals, after_in_child=_reset_signals
    )


@contextmanager
def contained(when: str) -> Iterator[None]:
    """Run the estimator's code so that it can only return, raise one of our errors, or be stopped.

    Whatever it raises, `SystemExit` included, becomes an `EstimatorError`. After Ctrl-C or SIGTERM
    this raises `KeyboardInterrupt`, even if the code has caught that and returned half its work.
    """
    process = os.getpid()
    try:
        yield
    except BaseException as error:
        if os.getpid() != process:
            _end_child(error)
        if isinstance(error, KeyboardInterrupt):
            raise
        raise_if_stopped()
        if isinstance(error, SednaLikeError):
            raise
        raise blame("The estimator", when, error) from error
    if os.getpid() != process:
        _end_child(SystemExit())
    raise_if_stopped()


def _end_child(error: BaseException) -> NoReturn:
    """Exit a child process that the estimator has forked, lest it go on as a second worker."""
    status = (error.code or 0) if isinstance(error, SystemExit) else None
    with suppress(Exception):
        if not isinstance(status, int):
            traceback.print_exception(error)
        sys.stdout.flush()
    os._exit(status if isinstance(status, int) else 1)
