import pytest

from sedna_like.text import LanguageModel, TextClassifier
from tests.support.text_models import write_base


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    return write_base(tmp_path_factory.mktemp("bert"), "bert")


@pytest.fixture(scope="session")
def gpt2(tmp_path_factory):
    return write_base(tmp_path_factory.mktemp("gpt2"), "gpt2")


@pytest.fixture
def mood(bert):
    class Mood(TextClassifier):
        pretrained = bert

    return Mood


@pytest.fixture
def writer(gpt2):
    class Writer(LanguageModel):
        pretrained = gpt2

    return Writer
