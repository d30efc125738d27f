"""Measure a waiting site's memory, and the time from `site approve` to a NumPy job's first round.

PYTHONPATH=. python benchmarks/site_service.py [JOBS]
"""

import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

from sedna_like.site import review
from tests.support.chaos_hub import Federation
from tests.support.sites import LINE

TARGET_SECONDS, TARGET_MEGABYTES = 2, 100


def peak_megabytes(pid: int) -> float:
    found = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    assert found
    return int(found[1]) * 1024 / 1e6


def main(jobs: int = 5) -> None:
    seconds = []
    with tempfile.TemporaryDirectory() as folder, Federation(Path(folder), names=["a"]) as net:
        site = net.sites["a"]
        for job in map(str, range(jobs)):
            net.submit(job, f"{LINE}\nModel = Line\n", rounds=1)
            site.wait_for(job, "pending")
            review.show(site, job, write=lambda _: None)
            began = time.monotonic()
            review.approve(site, job)
            while net.last_round(job) < 1:
                time.sleep(0.01)
            seconds.append(time.monotonic() - began)
            net.wait_for_end(job)
        megabytes = peak_megabytes(net.services["a"].popen.pid)
    median = statistics.median(seconds)
    print(
        f"From approval to the first stored round: median {median:.2f} s, longest "
        f"{max(seconds):.2f} s, of {jobs} jobs ({median / TARGET_SECONDS:.2f} of the target)."
    )
    print(
        f"The service's peak memory: {megabytes:.0f} MB "
        f"({megabytes / TARGET_MEGABYTES:.2f} of the target)."
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
