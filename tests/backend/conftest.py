import pytest


@pytest.fixture
def keras():
    import keras

    return keras


@pytest.fixture
def tf():
    import tensorflow

    return tensorflow
