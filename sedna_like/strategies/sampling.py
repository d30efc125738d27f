"""A job's randomness. It follows from the seed, the round and a name, so it restarts anywhere."""

from collections.abc import Iterable

import xxhash


def seed_for(seed: int, round: int, name: str) -> int:
    """Return 31 bits, which every framework's seed function takes."""
    return xxhash.xxh3_64_intdigest(f"{seed}/{round}/{name}".encode()) >> 33


def sample(names: Iterable[str], size: int | None, seed: int, round: int) -> list[str]:
    """Choose `size` workers, or all. One that joins displaces at most one of the others."""
    if size is None:
        return list(names)
    # Under another prefix than a worker's own seed, or the chosen would all have low seeds.
    return sorted(names, key=lambda name: (seed_for(seed, round, f"sample/{name}"), name))[:size]
