"""gRPC: stubs, channels, servers and chunk streams."""

import os

# gRPC's core would write each failed connection to stderr. We report them ourselves, with a remedy.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

PROTOCOL_VERSION = 1
