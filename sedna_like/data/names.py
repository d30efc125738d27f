"""Compare column names and category values, ignoring mere differences of case and spacing."""

import csv
import re
import unicodedata
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence

from sedna_like.errors import printable

VISIBLE_ASCII = bytes(range(ord("!"), ord("~") + 1))
_WORD = re.compile(r"[^\W\d_]{3}|^(no|ok)\.?$", re.IGNORECASE)
_WHOLE_NUMBER = re.compile(r"(-?[0-9]+)(\.0+)?")


def tidy(text: str) -> str:
    """Normalise a string's invisible differences: whitespace, zero-width marks and Unicode form."""
    if text.isascii() and text.isalnum():
        return text
    visible = text.replace("\ufeff", "").replace("\u200b", "").replace("\x1a", "")
    return " ".join(unicodedata.normalize("NFC", visible).split())


def tidied(row: Sequence[str]) -> Sequence[str]:
    """Apply `tidy` to each cell of a table's row. Most rows of numbers need nothing."""
    is_tidy = not "".join(row).encode(errors="surrogatepass").translate(None, VISIBLE_ASCII)
    return row if is_tidy else [tidy(cell) for cell in row]


def key_of(column: str) -> str:
    """Normalise a column name for matching, so that 'Heart Rate' and 'heart_rate' are equal."""
    return tidy(column.replace("_", " ")).casefold() or column.strip()


def split_names(names: str, keys: Container[str]) -> list[str]:
    """Split a comma-separated list of column names, as the user gives it in a flag.

    Quoted names stay whole, and so does a string that is itself the name of a column in `keys`.
    """
    if key_of(names) in keys or not names.strip(", "):
        return [names]
    parts = next(csv.reader([tidy(names)], skipinitialspace=True))
    return [name for name in parts if name.strip()]


def repeated(columns: Iterable[str]) -> list[str]:
    """Return the column names that duplicate another, ignoring case, spacing and underscores."""
    names = list(columns)
    counts = Counter(map(key_of, names))
    return [name for name in names if counts[key_of(name)] > 1]


def listed(names: Iterable[str]) -> str:
    """Format names for an error message: quoted, joined by commas, and cut to a safe length."""
    return printable(", ".join(map(repr, names)), 300)


def slips_among(counts: Mapping[str, int]) -> dict[str, str]:
    """Map each rarer spelling of a category value, such as 'Cat' or 'cat.', to the commonest."""
    commonest_first = sorted(counts, key=lambda text: (-counts[text], text))
    return {
        slip: usual
        for usual, *others in _by_word(commonest_first).values()
        for slip in others
        if all(map(_may_be_respelt, (usual, *others)))
    }


def union_of(groups: Iterable[Iterable[str]]) -> tuple[str, ...]:
    """Return the sorted union of several sites' category values.

    Variants of one value, such as 'Cat' and 'cat', are merged into the spelling that most sites
    use. They stay separate if any single site has more than one of them.
    """
    sets = [set(group) for group in groups]
    counts = Counter(text for texts in sets for text in texts)
    slips = slips_among(counts)
    apart = {
        word
        for texts in (sets if slips else ())
        for word, spellings in _by_word(texts).items()
        if len(spellings) > 1
    }
    return tuple(sorted(text for text in counts if text not in slips or _word_of(text) in apart))


def places_in(known: Iterable[str], texts: Iterable[str]) -> dict[str, int]:
    """Return a dict that maps category values to their indices in the list `known`.

    It holds every value of `known`, and each of `texts` that differs from exactly one of them only
    in case, spacing, a final full stop or a number's trailing '.0'. Codes in which case matters,
    such as 'Co' and 'CO', must match exactly.
    """
    places = {text: index for index, text in enumerate(known)}
    if others := set(texts) - places.keys():
        words = _by_word(places)
        for text in others:
            found = words.get(_word_of(text), [])
            if len(found) == 1 and _may_be_respelt(text) and _may_be_respelt(found[0]):
                places[text] = places[found[0]]
    return places


def _by_word(texts: Iterable[str]) -> dict[str, list[str]]:
    spellings: dict[str, list[str]] = {}
    for text in texts:
        spellings.setdefault(_word_of(text), []).append(text)
    return spellings


def _word_of(text: str) -> str:
    if number := _WHOLE_NUMBER.fullmatch(text):
        return number[1]
    # Only letters are normalised, and not by casefold(): m² is not m2, nor Maße Masse.
    plain = (unicodedata.normalize("NFKC", sign) if sign.isalpha() else sign for sign in tidy(text))
    return "".join(plain).lower().removesuffix(".")


def _may_be_respelt(text: str) -> bool:
    """Say whether a category value may be merged with variants that differ only in case.

    'Cat' may. In 'Co' and 'CO', or 'AaBb' and 'AABB', the case carries meaning.
    """
    is_plain = text in (text.lower(), text.upper(), text.capitalize(), text.title())
    return is_plain and bool(_WORD.search(text) or _WHOLE_NUMBER.fullmatch(text))
