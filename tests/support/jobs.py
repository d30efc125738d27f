"""Jobs on threads of this process, over real sockets, with estimators that do known arithmetic."""

import threading
from concurrent.futures import Future, wait

import numpy as np

from sedna_like import Aggregator, Checkpoints, EdgeWorker
from sedna_like.federated.relay import run_relay
from sedna_like.settings.peers import RelaySettings
from tests.support.waiting import PATIENCE_SECONDS, free_address


class Adder:
    """Adds `step` to every weight, in place."""

    def __init__(self, weights=None):
        self.weights = weights or [np.zeros(3, np.float32)]
        self.rounds_trained = []

    def get_weights(self):
        return self.weights

    def set_weights(self, weights):
        self.weights = weights

    def weight_roles(self):
        return ["trainable"] * len(self.weights)

    def train(self, data, valid_data=None, step=1, round_number=None):
        self.rounds_trained.append(round_number)
        for tensor in self.weights:
            tensor += step
        return {"step": step}

    def evaluate(self, data):
        return {"level": float(self.weights[0].flat[0]) + float(data.x.mean())}


def rows(count, value=0.0):
    return np.full((count, 1), value), np.zeros(count)


class Running:
    def __init__(self, function, *args, **kwargs):
        self.future = Future()
        threading.Thread(target=self._run, args=(function, args, kwargs), daemon=True).start()

    def _run(self, function, args, kwargs):
        try:
            self.future.set_result(function(*args, **kwargs))
        except BaseException as error:
            self.future.set_exception(error)

    def result(self):
        return self.future.result(PATIENCE_SECONDS)


class Job:
    def __init__(self, store, name="job"):
        self.store = store
        self.name = name
        self.address = self.workers_address = free_address()
        self.checkpoints = Checkpoints(store, name)

    def aggregator(self, **settings):
        defaults = {"store": self.store, "listen": self.address, "rounds": 2, "workers": 2}
        return Running(Aggregator(job=self.name, **defaults | settings).run)

    def worker(self, name, estimator=Adder, data=None, valid=None, settings=None, **parameters):
        defaults = {"job": self.name, "aggregator": self.workers_address, "give_up_after": 60}
        defaults["min_count"] = 1  # Most tests have sites of a row or two.
        worker = EdgeWorker(estimator, name=name, **defaults | (settings or {}))
        return Running(worker.run, rows(1) if data is None else data, valid, **parameters)

    def recorded(self, name):
        """Return the name under which the job's history lists a worker that a round left out."""
        return name


class RelayedJob(Job):
    """The same job with all its workers behind one relay, which gets the settings for them."""

    def __init__(self, store, name="job"):
        super().__init__(store, name)
        self.workers_address = free_address()
        self._relay = self._aggregator = None

    def aggregator(self, **settings):
        for_sites = ("workers", "quorum", "round_timeout", "lost_after")
        own = {name: settings.pop(name) for name in for_sites if name in settings}
        if "lost_after" in own:
            settings["lost_after"] = own["lost_after"]
        if self._aggregator and not self._aggregator.future.exception(PATIENCE_SECONDS):
            # The relay ends just after its job, unless that ended before the relay had joined.
            wait([self._relay.future], timeout=5)
        if self._relay is None or self._relay.future.done():
            self._relay = self.relay(**own)
        self._aggregator = super().aggregator(workers=1, quorum=1, **settings)
        return self._aggregator

    def relay(self, **settings):
        addresses = {"aggregator": self.address, "listen": self.workers_address}
        given = RelaySettings(job=self.name, name="plant", give_up_after=60, **addresses | settings)
        return Running(run_relay, given)

    def recorded(self, name):
        return f"plant/{name}"


def finish(*running):
    """Wait for all, and return the first one's result."""
    return [each.result() for each in running][0]  # noqa: RUF015
