"""A worker holds its own model, the global one and its update, and with masks the masked update."""

from collections import deque

import numpy as np
import pytest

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
