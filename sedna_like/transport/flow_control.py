"""How much a server lets its clients send ahead, which trades its memory for their speed."""

_ALL_WINDOWS_BYTES = 2**25
_SMALLEST_WINDOW_BYTES = 2**20
_LARGEST_WINDOW_BYTES = 2**23


def window_options(clients: int) -> list[tuple[str, int]]:
    """Share a fixed budget among the clients. One can send about a window for each round trip.

    Left to itself, gRPC grows every window to what the link could carry, and a server that is busy
    then buffers whole models. A client has one stream, so there that is just right.
    """
    window = min(max(_ALL_WINDOWS_BYTES // clients, _SMALLEST_WINDOW_BYTES), _LARGEST_WINDOW_BYTES)
    return [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", window)]
