import pytest

from tests.support.hubs import Federation
from tests.support.waiting import free_address


@pytest.fixture
def unstarted(tmp_path):
    federation = Federation(tmp_path)
    yield federation
    federation.close()


@pytest.fixture
def net(unstarted):
    return unstarted.start()


@pytest.fixture
def http():
    """An address for the console."""
    return free_address()
