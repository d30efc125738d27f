"""A chaos run with buffered rounds. The order of arrival decides its bytes, so it has no calm twin.

Instead, each round is computed again in this process, from the updates that its manifest lists.
"""

from sedna_like.settings.peers import seed_for
from sedna_like.strategies import FedAdam
from sedna_like.strategies.strategy import Reduction, WeightedUpdate, fresh_state, rebased
from sedna_like.weights.codec import codec_for
from sedna_like.weights.packing import ModelPacking, PackedModel
from tests.support.chaos import Cluster
from tests.support.chaos_site import Noisy
from tests.support.waiting import wait_until


class BufferedCluster(Cluster):
    """Its estimator must be `Noisy`, whose update follows from its base and its seed."""

    def wait_for_progress(self, rounds=1):
        """Rounds close without a worker that is away, so wait until each has counted again."""
        away, store = set(self.names), self.round_store()

        def all_have_counted():
            Cluster.wait_for_progress(self, rounds)
            away.difference_update(store.manifest(*store.generations().popitem()).participants)
            return not away

        wait_until(all_have_counted, "an update from each worker")

    def finish_and_compare(self):
        self.aggregator.kill()
        self.rounds = self.last_round() + 2
        self.aggregator = self.start_aggregator()
        for process in (self.aggregator, *self.workers.values()):
            process.wait(timeout=400)
        store = self.round_store()
        first, *manifests = (store.manifest(*key) for key in store.generations().items())
        counted = [(n, each.base) for m in manifests for n, each in m.participants.items()]
        assert len(set(counted)) == len(counted), "An update has counted twice."
        assert any(each.base < m.round - 1 for m in manifests for each in m.participants.values())
        replay = _Replay(first)
        different = [m.round for m in manifests if replay.next(m).digest != m.changing.digest]
        assert not different, f"Rounds differ: {different[:3]}"
        assert len(manifests) == self.rounds
        return self.rounds


class _Replay:
    def __init__(self, first):
        self.model = PackedModel.of(ModelPacking(first.layout), Noisy().weights)
        self.packing, self.settings = self.model.packings.changing, first.settings
        self.codec = codec_for(self.settings["compression"], self.packing)
        self.slots = fresh_state(FedAdam(), self.packing)
        self.rounds = {0: self.model.changing}

    def next(self, manifest):
        round, newest = manifest.round, self.rounds[manifest.round - 1].data
        updates = {
            name: self._update(name, each, round)
            for name, each in manifest.participants.items()
            if each.samples
        }
        model = Reduction(self.packing, newest, updates, self.slots).apply(FedAdam())
        if self.settings["compression"] == "strong":
            change = self.codec.encode(model, newest, seed_for(0, round, ""))
            model = self.codec.decode_download(change.data, newest, model.data)
        self.rounds[round] = model
        self.rounds.pop(round - self.settings["max_staleness"] - 1, None)
        return model

    def _update(self, name, given, round):
        base, seed, site = self.rounds[given.base], seed_for(0, given.base + 1, name), Noisy()
        site.weights = PackedModel(self.model.packings, base, self.model.frozen).copy().weights()
        site.train(None, seed)
        sent = self.codec.encode(self.packing.pack(site.weights), base.data, seed).data
        read = self.codec.decode(lambda block: block.view(sent), base.data)
        newest = self.rounds[round - 1].data
        return rebased(
            WeightedUpdate(given.samples, read), base.data, newest, round - 1 - given.base
        )
