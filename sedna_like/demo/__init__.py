"""The data, model and job of `sedna-like demo`, which needs no network and no server."""
