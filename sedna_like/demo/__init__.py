"""A first job on real data, which needs no network and no server."""
