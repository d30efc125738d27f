"""All that a job needs to go on from a round."""

from dataclasses import dataclass

import numpy as np

from sedna_like.data import Schema
from sedna_like.storage.records import Manifest
from sedna_like.strategies.strategy import Floats
from sedna_like.weights.layout import Layout
from sedna_like.weights.packing import Bytes, PackedModel, Packing


@dataclass(frozen=True)
class Snapshot:
    manifest: Manifest
    model: PackedModel
    strategy_state: Floats
    schema: Schema


def packing_of(state: Floats) -> Packing:
    """A strategy's state is stored as one float64 tensor."""
    return Packing(Layout.of([state]))


def bytes_of(state: Floats) -> Bytes:
    return state.reshape(-1).view(np.uint8)
