"""Which optional features one job may combine."""

from collections.abc import Iterable
from enum import StrEnum
from itertools import combinations

from sedna_like.errors import InputError

CODECS = {
    "float16": "sedna_like.weights.codec:Float16Codec",
    "int8": "sedna_like.weights.codec:Int8Codec",
    "strong": "sedna_like.weights.strong:StrongCodec",
}
"""The values of `compression`."""


class Feature(StrEnum):
    """A feature that changes how updates travel or are combined, as messages name it."""

    SECURE_AGGREGATION = "secure aggregation"
    SITE_PRIVACY = "site-level privacy"
    COMPRESSION = "compression"
    ASYNCHRONOUS = "asynchronous rounds"
    RELAY = "a relay"
    EACH_UPDATE = "a strategy that needs each update"
    CLIPPING = "clip_norm"


COMPATIBLE = {
    Feature.COMPRESSION: (Feature.ASYNCHRONOUS, Feature.RELAY, Feature.EACH_UPDATE),
    Feature.CLIPPING: (
        Feature.SECURE_AGGREGATION,
        Feature.SITE_PRIVACY,
        Feature.COMPRESSION,
        Feature.EACH_UPDATE,
    ),
}
"""The pairs that work. Every other pair is refused."""


def are_compatible(one: Feature, other: Feature) -> bool:
    return other in COMPATIBLE.get(one, ()) or one in COMPATIBLE.get(other, ())


def check_compatible(features: Iterable[Feature]) -> None:
    for one, other in combinations(sorted(set(features), key=list(Feature).index), 2):
        if not are_compatible(one, other):
            raise InputError(
                f"A job cannot have both {one} and {other}: each needs the updates in a form "
                "that the other does not give. Leave one of them out."
            )
