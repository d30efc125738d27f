"""The network layer: gRPC stubs, channels and servers, TLS certificates and chunked transfers."""

import os

# gRPC's core would write each failed connection to stderr. We report them ourselves, with a remedy.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
# With this on, each child that an estimator forks restarts gRPC's threads, and can abort in them.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

PROTOCOL_VERSION = 3
"""The version of the federation's protocol. Raise it with a change that a peer must not ignore."""
