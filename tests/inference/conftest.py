from contextlib import ExitStack

import pytest

from sedna_like.inference import InferenceServer


@pytest.fixture
def opened():
    """Enter context managers, and leave them after the test."""
    with ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def serve(opened):
    """Start a server in this process, and return its address."""

    def serve(estimator=None, **settings):
        return opened(InferenceServer(estimator, **{"listen": "127.0.0.1:0"} | settings).running())

    return serve
