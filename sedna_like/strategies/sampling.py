"""Derive seeds and choose a round's workers from the job's seed, so a resumed job does the same."""

from collections.abc import Iterable

import xxhash


def seed_for(seed: int, round: int, name: str) -> int:
    """Return the seed of the worker `name` in a round, in 31 bits, as every framework takes."""
    return xxhash.xxh3_64_intdigest(f"{seed}/{round}/{name}".encode()) >> 33


def sample(names: Iterable[str], size: int | None, seed: int, round: int) -> list[str]:
    """Choose `size` of the workers at random for a round, or all of them if `size` is None.

    Each name gets its own random rank, so a worker that joins displaces at most one of the others.
    """
    if size is None:
        return list(names)
    # Under another prefix than a worker's own seed, or the chosen would all have low seeds.
    return sorted(names, key=lambda name: (seed_for(seed, round, f"sample/{name}"), name))[:size]
