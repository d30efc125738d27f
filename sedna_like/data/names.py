"""When two column names are the same, and how names are shown in a message."""

import unicodedata
from collections import Counter
from collections.abc import Iterable

from sedna_like.errors import printable


def tidy(text: str) -> str:
    """Remove the differences that cannot be seen: odd spaces, and how an accent is encoded."""
    visible = text.replace("\ufeff", "").replace("\u200b", "").replace("\x1a", "")
    return " ".join(unicodedata.normalize("NFC", visible).split())


def key_of(column: str) -> str:
    """Return what 'Heart Rate' and 'heart_rate' have in common."""
    return tidy(column.replace("_", " ")).casefold() or column.strip()


def repeated(columns: Iterable[str]) -> list[str]:
    """Return the names that cannot be told from another."""
    names = list(columns)
    counts = Counter(map(key_of, names))
    return [name for name in names if counts[key_of(name)] > 1]


def listed(names: Iterable[str]) -> str:
    return printable(", ".join(map(repr, names)), 300)
