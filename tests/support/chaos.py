"""A job of real processes, the faults that can befall it, and the calm run to compare it with."""

import random
import resource
import signal
import sys
import time
from contextlib import contextmanager

import numpy as np

from sedna_like.durable import write_file
from sedna_like.storage.round_store import RoundStore
from sedna_like.storage.store import open_store
from tests.support.processes import ROOT, Process
from tests.support.relay import DOWN, UP, Relay
from tests.support.waiting import free_address, wait_until

SITE = "tests.support.chaos_site"
PATIENT = ("--best-metric", "min:level", "--patience", 10**6)
BAD_UPDATES = ["NaN", "infinity", "shape", "dtype", "negative", "absurd", "exception"]

_calm_runs = {}


class Cluster:
    """Every chosen worker is needed for the quorum, so the same workers count in every round.

    `flags` are the aggregator's. By default it has `patience` too, so its evaluations must match as
    well. They also must if `flags` ask for `patience`. In `worker_flags`, {name} and {folder} stand
    for the worker's name and the job's folder. The workers in `relayed` reach the aggregator
    through a relay, which needs all of them too.
    """

    def __init__(
        self,
        folder,
        store,
        estimator,
        *,
        seed=0,
        names="abc",
        flags=(),
        worker_flags=(),
        relayed="",
        minio=None,
    ):
        self.folder, self.store, self.minio = folder, store, minio
        self.dice = random.Random(seed)
        self.estimator, self.names, self.flags = estimator, names, flags
        self.worker_flags, self.relayed = worker_flags, relayed
        self.is_masked = "--secure-aggregation" in flags
        self.relay, self.relay_address = None, free_address()
        self.job, self.rounds, self.pause = "chaos", 10**6, 0.1
        self.address = free_address()
        self.link = Relay(self.address)
        self.store_link = Relay(minio.address) if minio else None
        self.workers, self.started = {}, []
        for index, name in enumerate(["extra", *names]):
            x = np.random.default_rng(index).normal(size=(20 + 7 * index, 4))
            np.savez(folder / f"{name}.npz", x=x, y=x.sum(axis=1))

    def __enter__(self):
        self._start_all()
        self.wait_for_progress()
        return self

    def __exit__(self, *_):
        for process in self.started:
            process.kill()
        for relay in filter(None, (self.link, self.store_link)):
            relay.close()

    def finish_and_compare(self):
        """End the job, run it again calmly, and return how many rounds have the same bytes."""
        self.aggregator.kill()
        self.rounds = self.last_round() + 2
        self.aggregator = self.start_aggregator()
        shaken = self._digests_at_the_end()
        calm = self._calm_digests()
        different = [(r, shaken[r], calm[r]) for r in calm if shaken[r] != calm[r]]
        assert not different, f"Rounds differ: {different[:3]}"
        assert len(set(calm.values())) == len(calm) == self.rounds + 1
        return self.rounds

    def start_aggregator(self, address=None):
        endpoint = {"AWS_ENDPOINT_URL": f"http://{self.store_link.address}"} if self.minio else {}
        peers = len(self.names) - len(self.relayed) + bool(self.relayed)
        return self._start(
            *("aggregator", "--store", self.store, "--listen", address or self.address),
            *("--rounds", self.rounds, "--workers", peers, "--keep-last", 4),
            *(self.flags or ("--quorum", peers, *PATIENT)),
            *("--strategy", "fedadam"),
            env=endpoint,
        )

    def start_relay(self):
        return self._start(
            *("relay", "--name", "plant", "--aggregator", self.link.address),
            *("--listen", self.relay_address),
            *("--workers", len(self.relayed), "--quorum", len(self.relayed)),
        )

    def is_relayed(self, name):
        """Say whether a worker dials the relay. A visitor does, if there is one."""
        return name in self.relayed if name in self.names else bool(self.relayed)

    def processes(self):
        return [self.aggregator, *filter(None, [self.relay]), *self.workers.values()]

    def start_worker(self, name, estimator=None, parameter=None):
        data = self.folder / f"{name if name in self.names else 'extra'}.npz"
        address = self.relay_address if self.is_relayed(name) else self.link.address
        # A visitor's metrics could not be told from the others' in a masked total.
        evaluates = name in self.names or not self.is_masked
        return self._start(
            *("worker", "--name", name, "--aggregator", address),
            *("--estimator", f"{SITE}:{estimator or self.estimator}", "--train-data", data),
            *(("--valid-data", data) if evaluates else ()),
            *("--param", parameter or f"pause={self.pause}"),
            *("--state-dir", self.folder / "state"),
            *(str(flag).format(name=name, folder=self.folder) for flag in self.worker_flags),
            env={"CHAOS_ORDERS": str(self.folder / name)},
        )

    def restart_worker(self, name):
        self.workers[name] = self.start_worker(name)
        self.workers[name].wait_for_line("has joined")

    def order(self, order, method):
        """Have some worker's estimator misbehave once, and return its name when it does."""
        name = self.dice.choice(self.names)
        with _news(self.workers[name], f"Ordered to {order} in {method}"):
            write_file(self.folder / f"{name}.{method}", [order.encode()])
        return name

    def round_store(self):
        return RoundStore(open_store(self.store), self.job)

    def last_round(self):
        return max(self.round_store().generations(), default=-1)

    def wait_for_progress(self, rounds=1):
        target = max(1, self.last_round() + rounds)

        def has_progressed():
            for process in self.processes():
                assert process.popen.poll() is None, process.output[-3000:]
            return self.last_round() >= target

        wait_until(has_progressed, f"round {target}")

    def suffer(self, fault):
        time.sleep(self.dice.uniform(0, 0.2))  # not a wait: it picks the moment within a round
        fault(self)
        self.wait_for_progress()

    def _start(self, *arguments, env=None):
        command = [sys.executable, "-m", SITE, *arguments, "--job", self.job]
        self.started.append(Process(command, ROOT, env))
        return self.started[-1]

    def _start_all(self):
        self.aggregator = self.start_aggregator()
        self.relay = self.start_relay() if self.relayed else None
        self.workers = {name: self.start_worker(name) for name in self.names}

    def _digests_at_the_end(self):
        for process in self.processes():
            process.wait(timeout=400)
        round_store = self.round_store()
        manifests = [round_store.manifest(*key) for key in round_store.generations().items()]
        return {
            m.round: (*(stored.digest for stored in m.objects), self._evaluated(round_store, m))
            for m in manifests
        }

    def _evaluated(self, round_store, manifest):
        """Return each worker's metrics, but no visitor's. Under masks, return their total."""
        if self.is_masked and "--patience" in self.flags:
            evaluation = round_store.evaluation(manifest)
            assert "level" in evaluation.metrics, evaluation
            return str(evaluation.metrics)
        answers = {} if self.flags else round_store.evaluation(manifest).participants
        answers = answers | (answers["plant"].sites if "plant" in answers else {})
        return str([(name, answers[name].metrics) for name in self.names if name in answers])

    def _calm_digests(self):
        """The seed chooses only the faults, so one calm run serves every job with its settings."""
        settings = repr((self.estimator, self.names, self.flags, self.worker_flags, self.relayed))
        if self.rounds not in _calm_runs.get(settings, ()):
            self.job, self.pause = "calm", 0
            self._start_all()
            _calm_runs[settings] = self._digests_at_the_end()
        return {round: _calm_runs[settings][round] for round in range(self.rounds + 1)}


def stop_cleanly(process, cluster):
    assert "run the same command to resume" in stop(process, cluster, expected=1)


def stop(process, cluster, *, expected):
    """Ask a process to stop, check its exit status, and return its output."""
    # The job can advance while a restarted process is still importing, and handles no signal.
    wait_until(lambda: " INFO " in process.output, "the process to start")
    process.popen.send_signal(cluster.dice.choice([signal.SIGTERM, signal.SIGINT]))
    return process.wait(expected=expected, timeout=30)


@contextmanager
def _frozen(process):
    process.popen.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.popen.send_signal(signal.SIGCONT)


@contextmanager
def _set(relay, **attributes):
    before = {name: getattr(relay, name) for name in attributes}
    vars(relay).update(attributes)
    relay.cut()
    yield
    vars(relay).update(before)


@contextmanager
def _news(process, text):
    """Wait, after the block, for one more line with `text`."""
    seen = process.output.count(text)
    yield
    wait_until(lambda: process.output.count(text) > seen, repr(text))


def _wait_for_news(process, text):
    with _news(process, text):
        pass


@contextmanager
def without_room(process, size=10**6):
    """No file that the process writes can grow past `size`."""
    pid = process.popen.pid
    unlimited = resource.prlimit(pid, resource.RLIMIT_FSIZE)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (size, unlimited[1]))
    yield
    if process.popen.poll() is None:
        resource.prlimit(pid, resource.RLIMIT_FSIZE, unlimited)


def aggregator_killed(cluster):
    cluster.aggregator.kill()
    cluster.aggregator = cluster.start_aggregator()


def aggregator_killed_in_a_checkpoint(cluster):
    with _set(cluster.store_link, bytes_per_second=10**7):
        before, inside = cluster.store_link.carried[UP], cluster.dice.randrange(10**5, 6 * 10**6)
        wait_until(lambda: cluster.store_link.carried[UP] > before + inside)
        aggregator_killed(cluster)


def aggregator_stopped(cluster):
    stop_cleanly(cluster.aggregator, cluster)
    cluster.aggregator = cluster.start_aggregator()


def second_aggregator(cluster):
    """It falls behind, and then the workers are led to it."""
    address = free_address()
    second = cluster.start_aggregator(address)
    second.wait_for_line("listening")
    cluster.wait_for_progress(2)
    with _set(cluster.link, target=address):
        assert "Another aggregator is running" in second.wait(expected=1)


def worker_killed(cluster):
    name = cluster.dice.choice(cluster.names)
    cluster.workers[name].kill()
    cluster.restart_worker(name)


def worker_stopped(cluster):
    name = cluster.dice.choice(cluster.names)
    stop_cleanly(cluster.workers[name], cluster)
    cluster.restart_worker(name)


def rolling_restart(cluster):
    for name in cluster.names:
        stop_cleanly(cluster.workers[name], cluster)
        cluster.restart_worker(name)
    aggregator_stopped(cluster)


def worker_restarted_during_evaluation(cluster):
    _interrupt(cluster, "evaluate")


def aggregator_killed_during_evaluation(cluster):
    _interrupt(cluster, "evaluate", meanwhile=aggregator_killed)


def worker_killed_in_a_masked_evaluation(cluster, meanwhile=lambda _: None):
    """The worker has masked its metrics, or sealed their group, but has not sent its answer."""
    name = cluster.order("hang", cluster.dice.choice(["MASK", "UNMASK"]))
    meanwhile(cluster)
    cluster.workers[name].kill()
    cluster.restart_worker(name)


def both_killed_in_a_masked_evaluation(cluster):
    worker_killed_in_a_masked_evaluation(cluster, meanwhile=aggregator_killed)


def estimator_swallows_the_interrupt(cluster):
    _interrupt(cluster, "train")


def _interrupt(cluster, method, meanwhile=lambda _: None):
    name = cluster.order("hang", method)
    meanwhile(cluster)
    stop_cleanly(cluster.workers[name], cluster)
    cluster.restart_worker(name)


def estimator_forks(cluster):
    cluster.order("fork", cluster.dice.choice(["train", "evaluate"]))


def estimator_fails_half_way(cluster):
    cluster.order(cluster.dice.choice(["exit", "raise", "babble"]), "train")


def state_dir_full(cluster):
    """Half the time, the worker is killed before there is room."""
    worker = cluster.workers[name := cluster.dice.choice(cluster.names)]
    with without_room(worker):
        _wait_for_news(worker, "Cannot write")
        if cluster.dice.random() < 0.5:
            worker.kill()
            cluster.restart_worker(name)


def tmpdir_full(cluster):
    with without_room(cluster.aggregator):
        _wait_for_news(cluster.aggregator, "could not stage")


def worker_hung(cluster):
    name = cluster.dice.choice(cluster.names)
    server = cluster.relay if cluster.is_relayed(name) else cluster.aggregator
    with _frozen(cluster.workers[name]):
        _wait_for_news(server, f"'{name}' has disconnected")


def worker_slow(cluster):
    with _frozen(cluster.workers[cluster.dice.choice(cluster.names)]):
        time.sleep(cluster.dice.uniform(0.1, 1))


def worker_name_taken(cluster):
    cluster.wait_for_progress(2)
    twin = cluster.start_worker(cluster.dice.choice(cluster.names))
    assert "another worker with this name" in twin.wait(expected=2)


def _visit(cluster, fault, text):
    visitor = cluster.start_worker("visitor", "Bad", f"fault={fault!r}")
    wait_until(lambda: any(part in visitor.output for part in text), repr(text))
    visitor.popen.terminate()
    visitor.popen.wait()


def worker_joins_late_without_samples(cluster):
    _visit(cluster, "none", ["has trained on 0 samples"])


def bad_update(cluster):
    _visit(cluster, cluster.dice.choice(BAD_UPDATES), ["holds NaN", "ERROR Round"])


def relay_killed(cluster):
    cluster.relay.kill()
    cluster.relay = cluster.start_relay()


def relay_stopped(cluster):
    stop_cleanly(cluster.relay, cluster)
    cluster.relay = cluster.start_relay()


def relay_hung(cluster):
    with _frozen(cluster.relay):
        _wait_for_news(cluster.aggregator, "'plant' has disconnected")


def relay_killed_during_evaluation(cluster):
    _interrupt(cluster, "evaluate", meanwhile=relay_killed)


def plant_loses_power(cluster):
    """The relay and all its sites are killed at once, and the sites come back one by one."""
    for name in cluster.relayed:
        cluster.workers[name].kill()
    relay_killed(cluster)
    for name in cluster.relayed:
        cluster.restart_worker(name)


def link_cut(cluster):
    cluster.link.cut()


def link_cut_again_and_again(cluster):
    with _set(cluster.link, cut_every=cluster.dice.randrange(300_000, 1_200_000)):
        cluster.wait_for_progress()


def link_corrupts(cluster):
    seen = cluster.link.corruptions
    cluster.link.corrupt(cluster.dice.choice([UP, DOWN]), cluster.dice.randrange(10**6))
    wait_until(lambda: cluster.link.corruptions > seen)


def link_silently_dead(cluster):
    cluster.link.go_dead()
    cluster.link.revive()


def store_down(cluster):
    with _set(cluster.store_link, target=None):
        _wait_for_news(cluster.aggregator, "Waiting, and trying again")


def store_hung(cluster):
    with _frozen(cluster.minio.process):
        time.sleep(cluster.dice.uniform(0.5, 2))


def store_slow(cluster):
    with _set(cluster.store_link, bytes_per_second=10**7):
        cluster.wait_for_progress()


def store_full(cluster):
    """There is room for the staged uploads, but not for the strategy's state."""
    with without_room(cluster.aggregator, 6 * 10**6):
        _wait_for_news(cluster.aggregator, "free space")


def store_damaged(cluster):
    cluster.aggregator.kill()
    round_store = cluster.round_store()
    stored = cluster.dice.choice(round_store.manifest(*round_store.generations().popitem()).objects)
    store, key = open_store(cluster.store), f"{cluster.job}/{stored.key}"
    content = store.read(key)
    content[cluster.dice.randrange(len(content))] ^= 1
    store.put(key, [content.data])
    cluster.aggregator = cluster.start_aggregator()
    cluster.aggregator.wait_for_line(f"{stored.key} is damaged")


ANYWHERE = [
    *(aggregator_killed, aggregator_stopped, second_aggregator),
    *(worker_killed, worker_stopped, worker_hung, worker_slow, worker_name_taken),
    *(worker_joins_late_without_samples, bad_update),
    *(link_cut, link_cut_again_and_again, link_corrupts, link_silently_dead),
    *(rolling_restart, worker_restarted_during_evaluation, aggregator_killed_during_evaluation),
    *(estimator_swallows_the_interrupt, estimator_forks, estimator_fails_half_way, state_dir_full),
]
WITH_A_RELAY = [
    *(relay_killed, relay_stopped, relay_hung, relay_killed_during_evaluation, plant_loses_power)
]
WITH_MASKS = [worker_killed_in_a_masked_evaluation, both_killed_in_a_masked_evaluation]
ON_S3 = [aggregator_killed_in_a_checkpoint, store_down, store_hung, store_slow, tmpdir_full]
# Workers may be a round past a damaged one, and past its carried state. So these run without any.
ON_A_FOLDER = [store_full, store_damaged]
