"""Connect simulated workers to an aggregator in the same process, through queues in memory.

The serialised messages, and the code at both ends, are those of a deployed job. Only the socket
between them is left out, which would cost more than a small model's training.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

import grpc

from sedna_like.transport.chunks import FIRST_CHUNK_BYTES, serialize
from sedna_like.transport.endpoints import Dialer


class MemoryDialer(Dialer):
    """A dialer whose channels each carry one call straight to the server's `handler`."""

    def __init__(self, address: str, handler: Any) -> None:
        super().__init__(address, None, insecure=False)
        self._handler = handler

    @asynccontextmanager
    async def dial(self, patience: float) -> AsyncIterator[Any]:
        call = _Call(self._handler)
        try:
            yield call
        finally:
            await call.close()


class _End:
    """One end of a stream, with the methods of gRPC's that a federated job uses."""

    def __init__(self, inbox: asyncio.Queue[Any], outbox: asyncio.Queue[Any]) -> None:
        self._inbox, self._outbox = inbox, outbox

    async def read(self) -> Any:
        raw = await self._inbox.get()
        self._inbox.task_done()
        return raw

    async def write(self, message: Any) -> None:
        self._outbox.put_nowait(raw := serialize(message))
        # Without this wait, a whole model would pile up in the queue.
        if len(raw) > FIRST_CHUNK_BYTES:
            await self._outbox.join()

    def hang_up(self) -> None:
        self._outbox.put_nowait(grpc.aio.EOF)


class _ServerEnd(_End):
    """The aggregator's end of a stream, which parses what it reads."""

    parse: Callable[[bytes], Any]

    async def read(self) -> Any:
        raw = await super().read()
        return raw if raw is grpc.aio.EOF else self.parse(raw)

    async def send_initial_metadata(self, metadata: object) -> None:
        """Do nothing, since there are no headers."""


class _Call(_End):
    """The worker's end of a stream, which is also the channel that has only this call."""

    def __init__(self, handler: Any) -> None:
        super().__init__(asyncio.Queue(), asyncio.Queue())
        server = _ServerEnd(self._outbox, self._inbox)
        server.parse = handler.request_deserializer
        self._served = asyncio.create_task(handler.stream_stream(None, server))
        self._served.add_done_callback(lambda _: server.hang_up())

    def stream_stream(self, *_: object) -> Callable[[], "_Call"]:
        return lambda: self

    async def wait_for_connection(self) -> None:
        """Return at once, since the stream is open from the start."""

    def done(self) -> bool:
        return self._served.done()

    async def code(self) -> None:
        await asyncio.wait([self._served])

    async def close(self) -> None:
        """End the stream, let the server read what is left, and raise any error of the server's."""
        self.hang_up()
        await self._served
