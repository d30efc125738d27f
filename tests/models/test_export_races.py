"""An export takes minutes, in which operators and other exports move the aliases."""

import numpy as np
import pytest

from sedna_like.catalog.aliases import Alias
from sedna_like.errors import InputError
from sedna_like.models import ModelStore, export, exporting
from tests.support.linear_models import Softmax


def publish(**options):
    options = {"format": "safetensors", "data": np.ones((4, 2)), "alias": "production"} | options
    return export(Softmax, model="watch@production", name="edge", **options)


@pytest.fixture
def store(tmp_path, monkeypatch):
    """A store whose watch@1 is exported, and whose watch@2 is in production."""
    monkeypatch.chdir(tmp_path)
    store = ModelStore("models")
    store.put("watch", Softmax(np.eye(2)), alias="production")
    publish()
    store.put("watch", Softmax(-np.eye(2)), alias="production")
    return store


@pytest.fixture
def just_before(monkeypatch):
    """Return a function that has `action` run once, just before a call of `owner.name`."""

    def just_before(owner, name, action):
        original = getattr(owner, name)

        def overtaken(*arguments):
            monkeypatch.setattr(owner, name, original)
            action()
            return original(*arguments)

        monkeypatch.setattr(owner, name, overtaken)

    return just_before


@pytest.mark.parametrize("moment", [(exporting, "converted"), (Alias, "_append")])
def test_an_export_does_not_undo_its_sources_rollback(store, just_before, moment):
    just_before(*moment, lambda: (store.rollback("watch"), publish()))
    with pytest.raises(InputError, match="has moved from watch@2 to watch@1"):
        publish()
    for reference in ("edge@production", "edge"):
        assert store.resolve(reference).origin["model"] == "watch@1"


def test_an_export_does_not_replace_that_of_a_newer_version(store, just_before):
    def overtake():
        store.put("watch", Softmax(np.ones((2, 2))), alias="production")
        publish()

    just_before(exporting, "converted", overtake)
    with pytest.raises(InputError, match="out of date"):
        publish(alias=None)
    assert store.resolve("edge").origin["model"] == "watch@3"


def test_an_export_does_not_undo_the_rollback_of_its_own_alias(store, just_before):
    publish()
    just_before(exporting, "converted", lambda: store.rollback("edge"))
    with pytest.raises(InputError, match="was rolled back while"):
        publish()
    with pytest.raises(InputError, match="the same as edge@2"):
        publish()
    assert store.aliases("edge") == {"production": 1}


def test_an_export_follows_an_ordinary_promotion(store, just_before):
    other = Softmax(np.ones((2, 2)))
    just_before(exporting, "converted", lambda: store.put("edge", other, alias="production"))
    assert publish().number == store.aliases("edge")["production"] == 3
