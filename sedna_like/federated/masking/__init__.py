"""Secure aggregation by double masking. Unmasking a group's sum needs a key from every member.

After Bonawitz et al., "Practical Secure Aggregation for Privacy-Preserving Machine Learning", 2017.
docs/secure-aggregation.md describes the protocol.
"""

from itertools import pairwise

from sedna_like.settings.policy import LARGEST_GROUP

MAX_STATEMENT_BYTES = 48 * 2**10
"""The size limit of the signed message in which a site states its public key for masking. Half of
it is for the list of the site's metrics. A whole group's statements must fit in one task."""


def split_into_groups(names: list[str]) -> list[tuple[str, ...]]:
    """Split workers into the fewest groups of permitted size, as evenly as possible.

    The larger groups come first. If some groups are then taken out, splitting the remaining
    workers again gives the same groups as before.
    """
    groups = -(-len(names) // LARGEST_GROUP)
    size, larger = divmod(len(names), groups)
    bounds = [index * size + min(index, larger) for index in range(groups + 1)]
    return [tuple(names[start:end]) for start, end in pairwise(bounds)]
