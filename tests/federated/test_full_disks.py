"""A full disk is a pause. A limit on the size of one process's files stands in for it."""

import errno
import os
import resource

import numpy as np
import pytest

from sedna_like.cli.app import run
from sedna_like.errors import UnavailableError
from sedna_like.federated.cloud import staging
from sedna_like.storage import store as store_module
from sedna_like.storage.round_store import RoundStore
from tests.support import chaos
from tests.support.jobs import finish

FULL = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_keep_last_rescues_a_store_that_has_no_room_even_for_a_probe(job, monkeypatch):
    finish(job.aggregator(workers=1, rounds=5), job.worker("a"))
    write_file = store_module.write_file

    def unless_full(*arguments, **options):
        if len(list(job.store.glob("job/objects/0*"))) > 5:
            raise FULL
        write_file(*arguments, **options)

    monkeypatch.setattr(store_module, "write_file", unless_full)
    finish(job.aggregator(workers=1, rounds=7, keep_last=2), job.worker("a"))
    assert job.checkpoints.rounds() == [6, 7]


def test_an_upload_waits_for_room_in_tmpdir_and_is_not_left_out(job, monkeypatch, caplog):
    monkeypatch.setattr(staging, "MEMORY_BUDGET_BYTES", 12)
    write, failures = staging._Spill._write, iter(range(5))

    def full_at_first(*arguments):
        if next(failures, None) is not None:
            raise FULL
        write(*arguments)

    monkeypatch.setattr(staging._Spill, "_write", full_at_first)
    last = finish(job.aggregator(rounds=1, quorum=1), job.worker("a"), job.worker("b", step=3))
    assert last.weights[0].tolist() == [2, 2, 2]
    assert "could not stage it in TMPDIR (No space left on device)" in caplog.text


def test_a_commit_whose_answer_was_lost_writes_no_object_again(job, monkeypatch):
    commit, put, answered, written = RoundStore.commit, RoundStore.put, set(), []

    def unanswered_once(round_store, manifest):
        commit(round_store, manifest)
        if manifest.round not in answered:
            answered.add(manifest.round)
            raise UnavailableError("The answer was lost.")

    monkeypatch.setattr(RoundStore, "commit", unanswered_once)
    monkeypatch.setattr(RoundStore, "put", lambda *given: (written.append(given[1]), put(*given)))
    finish(job.aggregator(workers=1), job.worker("a"))
    assert len(written) == len(set(written)) == 3


@pytest.mark.slow
def test_a_worker_waits_for_room_for_its_output_and_the_old_file_stays(job, command, tmp_path):
    np.savez(tmp_path / "data.npz", x=np.ones((1, 1)), y=np.ones(1))
    (output := tmp_path / "model.safetensors").write_text("old")
    worker = command(
        *("worker", "--job", "job", "--aggregator", job.address, "--output", output),
        *("--estimator", f"{chaos.SITE}:Noisy", "--train-data", tmp_path / "data.npz"),
        cwd=chaos.ROOT,
    )
    with chaos.without_room(worker):
        job.aggregator(workers=1, rounds=1).result()
        worker.wait_for_line(f"Cannot save the final model as {output}: the disk is full")
        assert output.read_text() == "old"
    assert "The estimator raised" not in worker.wait()
    assert output.stat().st_size > 1_600_000


def test_a_report_that_does_not_fit_leaves_the_old_one(job, tmp_path, capsys):
    finish(job.aggregator(workers=1), job.worker("a"))
    (page := tmp_path / "report.html").write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        status = run(["report", "--job", "job", "--store", str(job.store), "--output", str(page)])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (status, page.read_text()) == (2, "old")
    assert f"Cannot write the report to {page}" in capsys.readouterr().err
