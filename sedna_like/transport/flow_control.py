"""The gRPC options that decide how fast a link runs, and how much it buffers."""

SERVER_OPTIONS: list[tuple[str, int]] = []
CLIENT_OPTIONS: list[tuple[str, int]] = []
