"""Run asynchronous code from blocking code, on one event loop that the whole process shares.

This works from any thread, and also from inside another event loop, such as a notebook's.
"""

import asyncio
import os
import queue
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor, Future
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar

from sedna_like import interrupts
from sedna_like.errors import InputError, JobError
from sedna_like.weights.packing import keep_heap_warm

T = TypeVar("T")

_SIGNAL_CHECK_SECONDS = 0.25

_loop: asyncio.AbstractEventLoop | None = None
_new_loop: Callable[[], asyncio.AbstractEventLoop] = asyncio.new_event_loop
_owner = 0
_starting = threading.Lock()


def prefer_uvloop() -> None:
    """Run the process's event loop on uvloop, if that is installed and the loop has not started."""
    global _new_loop
    with suppress(ImportError):
        import uvloop

        _new_loop = uvloop.new_event_loop


def _shared_loop() -> asyncio.AbstractEventLoop:
    """Return the process's one event loop, starting its background thread on first use.

    grpc.aio has one poller for the process, and several loops would race for its events.
    """
    global _loop, _owner
    if _loop is not None and _owner != os.getpid():
        raise InputError(
            "This process was forked from one that has used gRPC, which does not survive a fork. "
            "Start it with multiprocessing.get_context('spawn')."
        )
    with _starting:
        if _loop is None:
            _owner = os.getpid()
            keep_heap_warm()
            _loop = _new_loop()
            threading.Thread(target=_loop.run_forever, name="sedna-like", daemon=True).start()
        return _loop


def _fulfil(future: Future[T], function: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)


class _CallingThread(Executor):
    """An executor that runs its calls, one at a time, on the thread that called `run_blocking`."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[Future[Any] | None] = queue.SimpleQueue()
        self._calls: dict[Future[Any], Callable[[], Any]] = {}
        self.is_serving = True

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        self._calls[future] = partial(function, *args, **kwargs)
        # A call that is cancelled behind one that hangs must not keep its model alive.
        future.add_done_callback(self._calls.pop)
        self._queue.put(future)
        return future

    def stop(self) -> None:
        self._queue.put(None)

    def _next(self) -> Future[Any] | None:
        while True:
            # In short steps, because on Windows Ctrl-C cannot end a wait without a timeout.
            with suppress(queue.Empty):
                return self._queue.get(timeout=_SIGNAL_CHECK_SECONDS)

    def serve(self) -> None:
        try:
            while future := self._next():
                if call := self._calls.get(future):
                    _fulfil(future, call)
                # A finished call must not keep its model alive while this thread waits.
                del future, call
        finally:
            self.is_serving = False


class _BlockingRun(Generic[T]):
    """The state of one `run_blocking` call, which runs a coroutine from synchronous code.

    It holds the coroutine's asyncio task, and a second task that cancels the first on Ctrl-C or
    SIGTERM.
    """

    def __init__(self, caller: _CallingThread, signals: interrupts.StopSignals | None) -> None:
        self.task: asyncio.Task[T]
        self.is_stopped = False
        self.has_interrupted = False
        """Whether `run_blocking` itself raised `KeyboardInterrupt` on the calling thread, to stop
        user code that was still running after the coroutine had ended. False if the user pressed
        Ctrl-C."""
        self._caller = caller
        self._signals = signals
        self._watch: asyncio.Task[None] | None = None

    async def begin(self, start: Callable[[Executor], Coroutine[Any, Any, T]]) -> None:
        self.task = asyncio.create_task(start(self._caller))
        self.task.add_done_callback(lambda _: self._caller.stop())
        if self._signals:
            self._watch = asyncio.create_task(self._watch_caller(self._signals))

    async def end(self) -> None:
        self._stop()
        if self._watch:
            self._watch.cancel()
        await asyncio.gather(*filter(None, (self.task, self._watch)), return_exceptions=True)

    def _stop(self) -> None:
        # Only once, since a second cancellation would cut the cleaning up short.
        self.is_stopped = self.is_stopped or self.task.cancel()

    async def _watch_caller(self, signals: interrupts.StopSignals) -> None:
        """Wait for Ctrl-C or SIGTERM, and cancel the coroutine of `run_blocking` if one arrives.

        Once the coroutine has ended, for any reason, user code that is still running on the calling
        thread is interrupted after a grace period.
        """
        while not self.task.done():
            if signals.have_arrived():
                self._stop()
            await asyncio.wait([self.task], timeout=_SIGNAL_CHECK_SECONDS)
        await asyncio.sleep(interrupts.GRACE_SECONDS)
        if self._caller.is_serving:
            self.has_interrupted = not self.is_stopped
            signals.interrupt()
        await asyncio.sleep(interrupts.GRACE_SECONDS)
        if self._caller.is_serving and interrupts.last_resort:
            error = None if self.task.cancelled() else self.task.exception()
            interrupts.last_resort(error or KeyboardInterrupt())


def run_blocking(start: Callable[[Executor], Coroutine[Any, Any, T]]) -> T:
    """Run the coroutine `start(executor)` on a background event loop, and wait for its result.

    Ctrl-C cancels the coroutine, and lets it clean up. `executor` runs functions on the thread that
    called `run_blocking`. The coroutine should run the user's code through it, so that Ctrl-C
    reaches that code and its thread-local state is available. If that thread is the main one, a
    function that keeps running after the coroutine has ended is interrupted.
    """
    loop, caller = _shared_loop(), _CallingThread()
    with interrupts.watching() as signals:
        run: _BlockingRun[T] = _BlockingRun(caller, signals)
        asyncio.run_coroutine_threadsafe(run.begin(start), loop).result()
        try:
            caller.serve()
        except KeyboardInterrupt:
            if not run.has_interrupted:
                raise
        finally:
            # A child that the user's code has forked has no event loop to wait for.
            if os.getpid() == _owner and (signals or not run.task.done()):
                asyncio.run_coroutine_threadsafe(run.end(), loop).result()
    if run.is_stopped:
        raise KeyboardInterrupt
    return run.task.result()


async def in_background(function: Callable[..., T], *args: Any) -> T:
    """Run `function` on a daemon thread, and return its result.

    Unlike with `asyncio.to_thread`, a call that hangs cannot keep the process alive.
    """

    def call() -> T:
        try:
            return function(*args)
        except SystemExit as error:
            # It would end this thread alone, and leave its caller waiting for good.
            raise JobError(
                f"Code that the job runs has called sys.exit({error.code!r})."
            ) from error

    future: Future[T] = Future()
    threading.Thread(target=_fulfil, args=(future, call), daemon=True).start()
    return await asyncio.wrap_future(future)


async def first_of(*coroutines: Coroutine[Any, Any, T]) -> T:
    """Run the coroutines together until one ends, cancel the rest, and return its result."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task in done).result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
