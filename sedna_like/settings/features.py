"""Optional features: which ones peers state when they meet, and which ones go together."""

from collections.abc import Iterable
from enum import StrEnum
from itertools import combinations

from sedna_like.errors import InputError, printable

CODECS = {
    "float16": "sedna_like.weights.compression:Float16Codec",
    "int8": "sedna_like.weights.compression:Int8Codec",
    "strong": "sedna_like.weights.strong:StrongCodec",
}
"""The values of `compression`. Each is a feature too."""

# The first release states no features, but has these.
_FIRST_RELEASE_FEATURES = frozenset({"float16", "int8"})

MASKING = "secure_aggregation"
RECORD_PRIVACY = "record_privacy"
"""The aggregator tells a worker the job's last round, and stores what the worker has spent."""

RELAY = "relay"
"""A worker that requires this is a relay, whose update is a `RelayedMean`."""

PYTORCH = "pytorch"
"""The `framework` of a PyTorch module's layout, and the feature of peers that can tell it apart."""

SUPPORTED_FEATURES = frozenset({MASKING, RECORD_PRIVACY, RELAY, PYTORCH, *CODECS})
"""What this release states to its peers."""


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


def check_peer_features(stated: Iterable[str], demanded: Iterable[str], required: set[str]) -> None:
    """Refuse a peer that lacks a feature which we require, or demands one which we lack."""
    if lacking := required - _FIRST_RELEASE_FEATURES - set(stated):
        raise InputError(
            f"it lacks the feature {', '.join(sorted(lacking))}. Upgrade its sedna_like."
        )
    if unknown := set(demanded) - SUPPORTED_FEATURES:
        raise InputError(
            f"it requires the feature {printable(', '.join(sorted(unknown)), 200)}, which this "
            "release lacks. Install the same release of sedna_like on both."
        )
