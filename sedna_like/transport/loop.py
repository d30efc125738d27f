"""Run asynchronous code from blocking code: from any thread, and inside a running event loop."""

import asyncio
import os
import queue
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any, TypeVar

from sedna_like.errors import InputError, JobError
from sedna_like.weights.buffers import keep_heap_warm

T = TypeVar("T")

_loop: asyncio.AbstractEventLoop | None = None
_owner = 0
_starting = threading.Lock()


def _shared_loop() -> asyncio.AbstractEventLoop:
    """grpc.aio has one poller for the process, and several loops would race for its events."""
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
            _loop = asyncio.new_event_loop()
            threading.Thread(target=_loop.run_forever, name="sedna-like", daemon=True).start()
        return _loop


def _fulfil(future: Future[T], function: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)


class _CallingThread(Executor):
    """Runs calls on the thread that waits in `run_blocking`, one at a time."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
        self._calls = queue.SimpleQueue()

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        self._calls.put((future, partial(function, *args, **kwargs)))
        return future

    def stop(self) -> None:
        self._calls.put(None)

    def serve(self) -> None:
        while call := self._calls.get():
            _fulfil(*call)
            # A finished call must not keep a model's worth of memory alive while this one waits.
            del call


def run_blocking(start: Callable[[Executor], Coroutine[Any, Any, T]]) -> T:
    """Run `start(executor)` to its end. Ctrl-C cancels it, and lets it clean up.

    The executor is the calling thread. A user's code belongs there, where Ctrl-C reaches it and
    where its thread-local state is.
    """
    loop, caller = _shared_loop(), _CallingThread()

    async def begin() -> asyncio.Task[T]:
        task = asyncio.create_task(start(caller))
        task.add_done_callback(lambda _: caller.stop())
        return task

    async def cancel() -> None:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)

    task = asyncio.run_coroutine_threadsafe(begin(), loop).result()
    try:
        caller.serve()
    except BaseException:
        asyncio.run_coroutine_threadsafe(cancel(), loop).result()
        raise
    return task.result()


async def in_background(function: Callable[..., T], *args: Any) -> T:
    """Like `asyncio.to_thread`, except that a call that hangs cannot keep the process alive."""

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
    """Run them together until one ends, cancel the rest, and return or raise as that one did."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task in done).result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
