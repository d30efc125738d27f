"""What is held in memory does not grow with a job's age."""

import weakref

import pytest

from sedna_like.storage.round_store import RoundStore
from sedna_like.weights import packing
from tests.support.jobs import finish, rows


@pytest.mark.parametrize("read", [lambda c: c.load("best"), lambda c: c.rounds()])
def test_manifests_are_read_one_at_a_time(job, monkeypatch, read):
    settings = {"workers": 1, "rounds": 8, "best_metric": "max:level"}
    finish(job.aggregator(**settings), job.worker("a", valid=rows(1)))
    manifests, held, original = [], [], RoundStore.manifest

    def counted(*arguments):
        held.append(sum(each() is not None for each in manifests))
        manifests.append(weakref.ref(manifest := original(*arguments)))
        return manifest

    monkeypatch.setattr(RoundStore, "manifest", counted)
    read(job.checkpoints)
    assert len(held) >= 9
    assert max(held) <= 2


def test_buffers_that_are_freed_together_keep_to_the_pool_s_limit(monkeypatch):
    monkeypatch.setattr(packing, "_MOST_IDLE_BYTES", 3 * 2**20)
    taken = [packing.allocate(2**20) for _ in range(10)]
    taken.clear()
    # Each buffer has 2% to spare, so a third would exceed the limit.
    assert 2 * 2**20 <= sum(map(len, packing._idle)) <= 3 * 2**20
