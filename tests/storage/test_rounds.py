"""Finding and pruning the rounds of a real job."""

import shutil

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from sedna_like import Checkpoints
from sedna_like.catalog.references import open_model
from sedna_like.errors import DamagedError, InputError
from sedna_like.storage.checkpoints import read_history
from sedna_like.storage.round_store import RoundStore, new_key
from sedna_like.storage.store import open_store
from sedna_like.weights.layout import DTYPES, Layout
from sedna_like.weights.packing import Packing
from tests.support.jobs import finish


@pytest.fixture
def round_store(job):
    """Of a job with the rounds 0 to 2."""
    finish(job.aggregator(workers=1), job.worker("a"))
    return RoundStore(open_store(job.store), job.name)


def test_pruning_spares_what_another_aggregator_is_about_to_commit(round_store):
    last, packing = round_store.manifest(2, 0), Packing(Layout.of([np.zeros(0)]))
    orphan, redone, ahead = new_key(2, 0), new_key(2, 1), new_key(3, 0)
    for key in (orphan, redone, ahead):
        round_store.put(key, packing, [])
    round_store.prune([last], keeps=lambda round: round == 2)
    assert round_store.object_keys() == {last.changing.key, redone, ahead}


def test_a_manifest_under_another_round_s_name_is_damage(job, round_store):
    folder = job.store / "job/rounds"
    shutil.copy(folder / "00000001-000.json", folder / "00000002-000.json")
    with pytest.raises(DamagedError, match="it describes round 1"):
        job.checkpoints.load(2)


def test_the_last_round_is_found_anew_if_pruned_while_it_is_read(job, round_store, monkeypatch):
    def as_it_was():
        monkeypatch.undo()
        round_store.prune([round_store.manifest(2, 0)], keeps=lambda round: round == 2)
        return {0: 0, 1: 0}

    monkeypatch.setattr(round_store, "generations", as_it_was)
    checkpoints = job.checkpoints
    checkpoints._round_store = round_store
    last = checkpoints.load()
    assert (last.round, last.weights[0].tolist()) == (2, [2, 2, 2])


def test_the_safetensors_library_opens_an_object_with_every_dtype(tmp_path):
    weights = [np.arange(6).reshape(2, 3).astype(dtype).T for dtype in DTYPES.values()]
    weights += [np.array(1.5, ml_dtypes.bfloat16), np.zeros((0, 2), np.float32)]
    packing, key = Packing(Layout.of(weights)), new_key(0, 0)
    RoundStore(open_store(tmp_path), "job").put(key, packing, [packing.pack(weights).data.data])
    theirs = safetensors.numpy.load_file(tmp_path / "job" / key)
    for read in (
        [theirs[name] for name in sorted(theirs)],
        open_model(tmp_path / "job" / key).weights().arrays,
    ):
        for after, before in zip(read, weights, strict=True):
            np.testing.assert_array_equal(after, before, strict=True)


def test_a_job_that_is_not_there_names_those_that_are(job, round_store):
    (job.store / "notes").mkdir()
    (job.store / "notes/rounds").touch()
    with pytest.raises(InputError, match=r"jobs in that store are: job\.$"):
        Checkpoints(job.store, "jop").load()


def test_the_history_reads_a_round_s_weights_only_when_they_are_used(job):
    finish(job.aggregator(workers=1, rounds=3, keep_last=1), job.worker("a"))
    _, pruned, _, last = read_history(job.store, job.name)
    assert (pruned.round, pruned.names) == (1, last.names)
    assert len(last.names) == len(last.weights) and last.weights[0].tolist() == [3, 3, 3]
    with pytest.raises(DamagedError, match="pruned"):
        _ = pruned.weights
