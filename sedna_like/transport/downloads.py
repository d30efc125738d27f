"""A payload that is being fetched."""

import numpy as np

from sedna_like.transport.chunks import BrokenTransferError
from sedna_like.weights.packing import Payload, allocate


class Download:
    """Outlives a connection, so that the next one goes on from the last good byte."""

    def __init__(self, digest: str, size: int) -> None:
        self.digest = digest
        self.size = size
        self.received = 0
        self._data = allocate(size)
        self._payload: Payload | None = None

    def append(self, data: bytes | memoryview) -> None:
        self._data[self.received : self.received + len(data)] = np.frombuffer(data, np.uint8)
        self.received += len(data)

    def payload(self) -> Payload:
        if self._payload is None:
            payload = Payload.of(self._data)
            if payload.digest != self.digest:
                self.received = 0
                raise BrokenTransferError("The model does not match its digest.")
            self._payload = payload
        return self._payload
