import pytest

from tests.support.hubs import Federation


@pytest.fixture
def unstarted(tmp_path):
    federation = Federation(tmp_path)
    yield federation
    federation.close()


@pytest.fixture
def net(unstarted):
    return unstarted.start()
