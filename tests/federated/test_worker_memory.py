"""A worker holds its own model, the global one and its update, and with masks the masked update."""

import tracemalloc
from collections import deque

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from sedna_like.catalog.model_files import NEEDS_RECORD, write_record
from sedna_like.data import Schema
from sedna_like.weights import packing
from tests.support.jobs import Adder, rows

COUNT = 2**18


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "models"), [([], 3), (["--secure-aggregation"], 4)])
def test_a_job_takes_no_more_buffers_than_that(job, command, monkeypatch, flags, models):
    taken, take_idle = [], packing._take_idle

    def counted(size):
        memory = take_idle(size)
        taken.append(memory is None and size >= 4 * COUNT)
        return memory

    monkeypatch.setattr(packing, "_idle", deque())
    monkeypatch.setattr(packing, "_take_idle", counted)
    where = "--job=job", f"--store={job.store}", f"--listen={job.address}"
    aggregator = command("aggregator", *where, "--workers=3", "--rounds=3", *flags)
    sites = [job.worker(n, Adder([np.zeros(COUNT, np.float32)]), valid=rows(1)) for n in "abc"]
    assert all(site.result().weights[0][0] == pytest.approx(3) for site in sites)
    aggregator.wait()
    assert 0 < sum(taken) <= 3 * models


def test_the_record_of_an_output_is_written_with_one_copy_of_it(tmp_path):
    path, weights = tmp_path / "model.safetensors", np.arange(COUNT, dtype=np.float64)
    save_file({"0": weights}, path)
    tracemalloc.start()
    try:
        write_record(str(path), None, Schema(classes=("a", "b")), 0)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.5 * weights.nbytes
    assert NEEDS_RECORD.encode() in path.read_bytes()
    np.testing.assert_equal(load_file(path)["0"], weights)
