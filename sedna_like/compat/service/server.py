"""Sedna's `AggregationServer` class, implemented with `Aggregator`."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from sedna_like.compat.algorithms.aggregation import AggClient, FedAvg
from sedna_like.compat.common.class_factory import ClassFactory, ClassType
from sedna_like.compat.common.config import Context
from sedna_like.compat.common.file_ops import FileOps, is_file
from sedna_like.compat.environment import address, own_settings, parsed, variable
from sedna_like.federated.aggregator import Aggregator
from sedna_like.settings.peers import DEFAULT_STORE, AggregatorSettings
from sedna_like.storage.checkpoints import Checkpoint
from sedna_like.strategies import Block, Strategy
from sedna_like.strategies.strategy import Floats, Reduction
from sedna_like.weights.layout import Role

__all__ = ["AggregationServer"]


class AggregationServer:
    """A Sedna-compatible aggregation server, which runs the federated job JOB_NAME.

    It runs `exit_round` rounds with `participants_count` workers. `aggregation` is a rule, or its
    registered name. `ws_size` has no effect, because weights of any size travel in chunks.
    """

    def __init__(
        self,
        aggregation: Any = "FedAvg",
        host: str | None = None,
        http_port: int | str | None = None,
        exit_round: int | str | None = None,
        participants_count: int | str | None = None,
        ws_size: int | None = None,
    ) -> None:
        if isinstance(aggregation, str):
            aggregation = ClassFactory.get_cls(ClassType.FL_AGG, aggregation)
        rule = aggregation() if isinstance(aggregation, type) else aggregation
        rounds = exit_round or variable("exit_round", int)
        workers = participants_count or variable("PARTICIPANTS_COUNT", int)
        settings = own_settings(
            AggregatorSettings,
            job=Context.get_parameters("JOB_NAME"),
            listen=address("AGG_BIND", 7363, "SEDNA_LIKE_LISTEN", host, http_port),
            rounds=parsed(rounds, int | None, "exit_round"),
            workers=parsed(workers, int | None, "participants_count"),
            strategy=None if type(rule) is FedAvg else SednaAggregation(rule),
        )
        defaults: dict[str, Any] = {"job": "sedna", "store": _store(), "rounds": 1, "workers": 1}
        self._aggregator = Aggregator(**defaults | settings)

    def start(self) -> Checkpoint:
        """Run the aggregation server until the job ends, and return the last checkpoint."""
        return self._aggregator.run()


class SednaAggregation(Strategy):
    """An adapter that runs a Sedna aggregation rule as one of this package's `Strategy` objects.

    A strategy combines the updates one block of weights at a time, but a Sedna rule needs them
    whole. So the rule is run once on the whole updates, and its result is handed out block by
    block.
    """

    def __init__(self, rule: Any) -> None:
        self._rule = rule
        self._rest: Floats = np.empty(0)

    def survey(self, blocks: Iterable[Block]) -> Strategy:
        assert isinstance(blocks, Reduction)
        packing = blocks.packing
        places = dict(sorted(packing.places.items()))
        shapes = [packing.layout.tensors[index].shape for index in places]
        clients = []
        for update in blocks.updates:
            layers = zip(map(update.read, places.values()), shapes, strict=True)
            clients.append(AggClient(update.samples, [np.array(w).reshape(s) for w, s in layers]))
        results = zip(places.values(), self._rule.aggregate(clients), strict=True)
        floats = [
            np.asarray(layer, np.float64).reshape(place.count)
            for place, layer in sorted(results, key=lambda pair: pair[0].offset)
            if place.role != Role.INTEGER
        ]
        self._rest = np.concatenate([np.empty(0), *floats])
        return self

    def combine(self, block: Block) -> Floats:
        part, self._rest = np.split(self._rest, [len(block.base)])
        return part


def _store() -> str:
    url = Context.get_parameters("MODEL_URL")
    if url and is_file(url):
        url = url.rpartition("/")[0]
    return FileOps.join_path(url or "", DEFAULT_STORE)
