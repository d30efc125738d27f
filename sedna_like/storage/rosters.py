"""A large roster is stored once. Later manifests hold only what has changed."""

import logging
from dataclasses import replace

from sedna_like.errors import DamagedError
from sedna_like.storage.records import Enrolment, Manifest, RosterBase
from sedna_like.storage.round_store import RoundStore

logger = logging.getLogger(__name__)

_CHEAP_ENTRIES = 100


class RosterWriter:
    """Remembers the last manifest that has the whole roster."""

    def __init__(self) -> None:
        self._whole: Manifest | None = None

    def shortened(self, manifest: Manifest) -> Manifest:
        """Return the manifest as it is to be stored."""
        whole, enrolled = self._whole, manifest.enrolled
        # So many entries cost little beside the rest of a manifest.
        cheap = len(manifest.participants) + _CHEAP_ENTRIES
        if whole and len(enrolled) > cheap:
            changed = {n: each for n, each in enrolled.items() if whole.enrolled.get(n) is not each}
            changed = {n: each for n, each in changed.items() if whole.enrolled.get(n) != each}
            removed = tuple(sorted(whole.enrolled.keys() - enrolled.keys()))
            if len(changed) + len(removed) <= cheap:
                base = RosterBase(whole.round, whole.generation, removed)
                return replace(manifest, enrolled=changed, roster_base=base)
        self._whole = manifest
        return manifest


def read_roster(store: RoundStore, manifest: Manifest) -> dict[str, Enrolment]:
    if (base := manifest.roster_base) is None:
        return manifest.enrolled
    try:
        earlier = store.manifest(base.round, base.generation).enrolled
    except DamagedError as error:
        logger.warning("%s Workers rejoin as new, so the next sample may differ.", error)
        return manifest.enrolled
    return {name: earlier[name] for name in earlier.keys() - set(base.removed)} | manifest.enrolled
