"""What a federation costs: a job's start, a waiting site, and a full hub's restart and pages.

    PYTHONPATH=. python benchmarks/hub.py [FINISHED_JOBS RUNNING_JOBS STARTS]

The hub and the sites are the real commands, over mutual TLS. In the full hub, the finished jobs are
copies of a real one, and the running jobs' workers are real sessions in this process.
"""

import logging
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import msgspec
import urllib3

from sedna_like.cli.output import print_table
from sedna_like.errors import UnavailableError
from sedna_like.hub.store import HubStore
from sedna_like.hub.view import HubView
from sedna_like.site import review
from sedna_like.storage.store import open_store
from tests.support.hubs import SITES, Federation
from tests.support.jobs import Adder
from tests.support.processes import COMMAND, ROOT, Process
from tests.support.sites import LINE, write_site
from tests.support.waiting import free_address, wait_until

Figure = tuple[str, float, str, float | None]
"""What was measured, its value, its unit, and its target."""
CONSOLE = free_address()


class Slow(Adder):
    def train(self, data, valid_data=None):
        time.sleep(1)
        return super().train(data)


def start(stack: ExitStack, *arguments: object) -> Process:
    process = Process([*COMMAND, *arguments], ROOT)
    stack.callback(process.kill)
    return process


def start_hub(stack: ExitStack, net: Federation) -> Process:
    flags = "--store", net.store, "--tls-dir", net.folder / "certs/aggregator"
    return start(stack, "hub", *flags, "--listen", net.address, "--http", CONSOLE)


def view_of(net: Federation) -> HubView | None:
    try:
        return net.list()
    except UnavailableError:
        return None


def megabytes(process: Process, kind: str) -> float:
    status = Path(f"/proc/{process.popen.pid}/status").read_text()
    return int(status.partition(f"{kind}:")[2].split()[0]) / 1024


def median_milliseconds(call: Callable[[], object]) -> float:
    times = []
    for _ in range(11):
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return 1000 * statistics.median(times)


def pages(running: int) -> list[Figure]:
    """Time the console's pages, while it is drawing the curves of every running job."""

    def get(path: str) -> bytes:
        response = urllib3.request("GET", f"http://{CONSOLE}{path}", retries=False)
        assert response.status == 200, response.data
        return response.data

    def milliseconds(path: str) -> float:
        began = time.perf_counter()
        get(path)
        return 1000 * (time.perf_counter() - began)

    began = time.perf_counter()
    times = [milliseconds(f"/jobs/running-{number}") for number in range(running)]
    wait_until(lambda: b"Chart:" in get("/jobs/running-0"))
    drawn = time.perf_counter() - began
    overviews = [milliseconds("/") for _ in range(21)]
    times += map(milliseconds, ("/?ended=20", "/?search=done-9", "/jobs/running-0/report"))
    return [
        ("The console's overview, median", statistics.median(overviews), "ms", 200),
        ("The console's slowest answer, of any page", max(times + overviews), "ms", 200),
        ("The first curves, with the start of the process that draws", drawn, "s", None),
    ]


def real_sites(net: Federation, starts: int) -> list[Figure]:
    """Run jobs at one site and at three, from the last approval to the first call of `train`."""
    figures: list[Figure] = []
    with ExitStack() as stack:
        sites, services = {}, []
        for name in SITES:
            top = f'hub = "{net.address}"\ntls_dir = "{net.tls_dir(name)}"'
            sites[name] = write_site(net.folder / name, top)
            services.append(start(stack, "site", "run", "--folder", sites[name].path))
        for names in SITES[:1], SITES:
            seconds = []
            for number in range(starts):
                job = f"start-{len(names)}-{number}"
                marker = net.folder / job
                note = f"        print(time.time(), file=open({str(marker)!r}, 'a'), flush=True)\n"
                (net.folder / "line.py").write_text(f"import time\n{LINE}{note}")
                net.submit(job, sites=names, estimator=f"{net.folder}/line.py:Line", label="ill")
                for name in names:
                    sites[name].wait_for(job, "pending")
                    review.show(sites[name], job, lambda _: None)
                    began = time.time()
                    review.approve(sites[name], job)
                # The hub is not asked meanwhile, which would take time from the workers.
                wait_until(marker.exists)
                net.wait_for(job, "finished")
                seconds.append(min(map(float, marker.read_text().split())) - began)
            what = f"Last approval to the first training step, {len(names)} site(s)"
            figures.append((what, statistics.median(seconds), "s", 2))
        held = max(megabytes(service, "VmRSS") for service in services)
    return [*figures, ("A waiting site's memory", held, "MB", 100)]


def copy_finished(net: Federation, count: int) -> None:
    """Store copies of a finished job under other names, until there are `count` finished jobs."""
    store = HubStore(open_store(net.store))
    events = store.last_events()
    last, job = events[0], store.job(events[0].job.digest)
    for number in range(count - len(events)):
        copy = msgspec.structs.replace(job, name=f"done-{number}")
        store.put_job(copy, b"")
        shutil.copytree(net.store / job.name, net.store / copy.name, copy_function=os.link)
        facts = replace(last.job, name=copy.name, digest=copy.digest)
        for step, state in enumerate(("waiting", "running", "finished")):
            store.add_event(replace(last, number=step, job=facts, state=state))


def full_hub(stack: ExitStack, net: Federation, hub: Process, running: int) -> list[Figure]:
    """Kill a hub whose jobs are training, and time its return."""

    def rounds() -> dict[str, int]:
        time.sleep(0.2)
        return {job.name: job.round or 0 for job in net.list().jobs if job.state == "running"}

    for job in (f"running-{number}" for number in range(running)):
        for name in net.open(job, rounds=1_000_000).sites:
            net.worker(name, job, Slow, state_dir=net.folder / "state", give_up_after=600)
    wait_until(lambda: all(rounds().values()))
    hub.kill()
    began = time.perf_counter()
    hub = start_hub(stack, net)
    hub.wait_for_line("is listening")
    jobs = wait_until(lambda: view_of(net)).jobs
    answers = time.perf_counter() - began
    before = {job.name: job.round for job in jobs if job.state == "running"}
    assert len(before) == running
    wait_until(lambda: all(round > before[job] for job, round in rounds().items()))
    return [
        (
            f"Restart with {len(jobs) - running:,} finished and {running} running jobs",
            answers,
            "s",
            5,
        ),
        ("Restart until every running job has a new round", time.perf_counter() - began, "s", None),
        ("list_jobs, with a new TLS connection", median_milliseconds(net.list), "ms", 200),
        *pages(running),
        ("The hub's peak memory", megabytes(hub, "VmHWM"), "MB", None),
    ]


def main(finished: int = 1000, running: int = 20, starts: int = 3) -> None:
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, ExitStack() as stack:
        stack.callback((net := Federation(Path(folder))).close)
        hub = start_hub(stack, net)
        hub.wait_for_line("is listening")
        figures = real_sites(net, starts)
        hub.kill()
        copy_finished(net, finished)
        hub = start_hub(stack, net)
        hub.wait_for_line("is listening")
        figures += full_hub(stack, net, hub, running)
    print_table(
        ("Figure", "Measured", "Target", "Ratio"),
        (
            (
                what,
                f"{x:.3g} {unit}",
                *((f"{most} {unit}", f"{x / most:.2f}") if most else ("", "")),
            )
            for what, x, unit, most in figures
        ),
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
