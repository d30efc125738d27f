"""Write a round's model to the store while the rest of it is still being reduced."""

import asyncio
import queue
from typing import Self

from sedna_like.errors import SednaLikeError
from sedna_like.storage.journal import Journal, new_key
from sedna_like.transport.loop import in_background
from sedna_like.weights.packing import Packing

_SMALLEST_STREAMED_BYTES = 8 * 2**20


class Draft:
    """This breaks no rule: until a manifest names the object, it is nothing but an orphan."""

    def __init__(self, journal: Journal, round: int, generation: int, packing: Packing) -> None:
        self.generation = generation
        self.key = new_key(round, generation)
        self._parts: queue.SimpleQueue[memoryview | None] = queue.SimpleQueue()
        self._writing = None
        if round > 0 and packing.size >= _SMALLEST_STREAMED_BYTES:
            parts = iter(self._parts.get, None)
            self._writing = asyncio.create_task(
                in_background(journal.put, self.key, packing, parts)
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._parts.put(None)
        if failure and self._writing:
            self._writing.cancel()

    def append(self, part: memoryview) -> None:
        """Take the next bytes of the model, from any thread."""
        self._parts.put(part)

    async def is_stored(self) -> bool:
        """If it is not, the commit writes it whole, and waits out the fault."""
        if self._writing is None:
            return False
        try:
            await self._writing
        except SednaLikeError:
            return False
        return True
