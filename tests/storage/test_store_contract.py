"""What every store does. Each test runs against a folder, MinIO and SeaweedFS."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from sedna_like.storage.store import open_store


@pytest.fixture
def store(location):
    return open_store(location)


def test_parts_are_read_back_as_one_object(store):
    large = np.random.default_rng(0).bytes(17 * 2**20)
    store.put("a/b", [b"head", memoryview(large), b""])
    assert store.read("a/b").tobytes() == b"head" + large


def test_a_missing_object_reads_as_none(store):
    assert store.read("a/b") is None


def test_create_never_overwrites_and_recognises_its_own_write(store):
    assert store.create("a/b", b"first")
    assert not store.create("a/b", b"second")
    assert store.create("a/b", b"first")
    assert store.read("a/b").tobytes() == b"first"
    assert store.keys("a") == ["a/b"]


def test_one_of_eight_racing_writers_wins(store):
    with ThreadPoolExecutor(8) as pool:
        for race in range(10):
            won = list(pool.map(store.create, [f"a/{race}"] * 8, [b"%d" % i for i in range(8)]))
            assert sum(won) == 1
            assert store.read(f"a/{race}").tobytes() == b"%d" % won.index(True)


def test_keys_are_those_directly_inside_a_folder(store):
    for key in ("m1/b", "m1/a", "m1/deep/c", "m10/a"):
        store.put(key, [b"x"])
    assert store.keys("m1") == ["m1/a", "m1/b"]
    assert store.walk("m1") == ["m1/a", "m1/b", "m1/deep/c"]
    assert store.folders() == ["m1", "m10"]
    assert store.keys("m2") == []


def test_delete_can_be_repeated(store):
    store.put("a/b", [b"x"])
    store.delete("a/b")
    store.delete("a/b")
    assert store.keys("a") == []
