"""Delete the objects that no kept round refers to. Manifests and evaluations always stay."""

from collections.abc import Callable, Sequence

from sedna_like.storage.journal import Journal, origin_of
from sedna_like.storage.records import Manifest


def prune(journal: Journal, recent: Sequence[Manifest], keeps: Callable[[int], bool]) -> None:
    """Remove the rounds that `keeps` does not want, and what crashes left of the `recent` ones."""
    kept = (manifest for manifest in recent if keeps(manifest.round))
    referenced = {stored.key for manifest in kept for stored in manifest.objects}
    decided = {(manifest.round, manifest.generation) for manifest in recent}
    last = max(manifest.round for manifest in recent)
    for key in journal.object_keys() - referenced:
        origin = origin_of(key)
        # A later round's object may be about to be committed, by an aggregator that wins the race.
        if origin and origin[0] <= last and (origin in decided or not keeps(origin[0])):
            journal.delete(key)
