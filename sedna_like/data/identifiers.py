"""Recognise table columns that identify a person or a record, such as names, ids and dates.

Such columns should not be model inputs. The distinct values of a text column are shared with the
other sites as categories, so names would leak. Numeric ids stay at the site, but would let a model
memorise the rows.
"""

import re
from collections.abc import Mapping

import numpy as np

from sedna_like.weights.layout import Array

MANY_VALUES = 20
_FEW_VALUES = 5
"""The fewest distinct values at which a text column of mostly unique cells is suspected of holding
ids. With fewer, the table may just be so short that its ordinary values all differ."""

DATE = re.compile(
    r"(?!\d\d?\.\d\d?\.\d$)\d{1,4}([-/.])\d{1,2}\1\d{1,4}([T ].*)?|\d{1,2}:\d\d(:[\d.]+)?( ?[AP]M)?"
    r"|(\d{1,2}\.?[ -][^\W\d]{3,9}\.?[ -]|[^\W\d]{3,9}\.? \d{1,2}, )\d{2,4}( .*)?"
)
_MONTH = (
    "((jan|feb)(r?uary?)?|mar(ch)?|apr(il)?|ma[iy]|ju[nl][eiy]?|aug(ust)?"
    "|(sept?|o[ck]t|nov|de[cz])([eo]m?ber)?)"
)
# Such as 2024-05, Q1 2024, May-24 and Wed, 01 May 2024.
_PERIOD = re.compile(
    r"(19|20)\d\d([-/]\d\d?|[- ]?[QW]\d\d?|年.*)|(\d\d?/|Q\d[-/ ])(19|20)\d\d"
    rf"|(\w+,? )?(\d\d?[-/ ]?)?{_MONTH}[-/ .]*\d[\d,:/ TZ+-]*(GMT|UTC)?",
    re.IGNORECASE,
)
_DATE_AS_NUMBER = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])([0-2]\d|3[01])(\d{4}|\d{6})?")

# These two match a column's name as `_is_called` writes it.
_PERSON = re.compile(
    r"(.+ )?(\w*names?|nom|prénom|nombre|apellidos?|e ?mail|mrn|ssn)( \d+| of .+)?"
    r"|(patient|participant|person|customer|employee|doctor|physician|surgeon|nurse)"
    r"( ?id| code| number| no)?|subject ?id|(home |street |e ?mail )?address"
)
_ID = re.compile(
    r"(.+ )?(id|nr|mrn|ssn|\w*nummer)|id .+|index|row|no|serial|subject|unnamed 0|#"
    r"|(patient|participant)(id)?|(subject|case|record|sample|user|customer)id"
    r"|(patient|participant|subject|case|record|serial|sample|order|account|row) (number|num|no)"
)


def why_private(name: str, counts: Mapping[str, int]) -> str | None:
    """Return why a text column may hold names, dates or free text, or None if it is ordinary.

    Args:
        name: The column's name.
        counts: The number of rows that have each value. Empty cells are left out.
    """
    rows = sum(counts.values())
    if len(counts) >= MANY_VALUES or (
        len(counts) >= _FEW_VALUES and 2 * sum(count == 1 for count in counts.values()) > rows
    ):
        return f"has {len(counts):,} different texts in {rows:,} rows, as names, ids or notes do"
    if 2 * sum(bool(DATE.fullmatch(t) or _PERIOD.fullmatch(t)) for t in counts) > len(counts):
        return "holds dates or times"
    return "may hold names, to judge by what it is called" if _is_called(_PERSON, name) else None


def why_id(name: str, numbers: Array) -> str | None:
    """Return why a column of numbers may hold ids or dates, or None if it is ordinary.

    Unique whole numbers alone do not count as ids, since prices and counts are often unique too.
    """
    if numbers[0] % 1 > 0:
        return None
    numbers = numbers[~np.isnan(numbers)][:1000].astype(np.float64)
    if (numbers != np.rint(numbers)).any() or ((numbers == 0) | (numbers == 1)).all():
        return None
    if all(_DATE_AS_NUMBER.fullmatch(f"{number:.0f}") for number in numbers):
        return "may hold dates"
    # A short table that is sorted by age counts up too, but not from 0 or 1.
    steps, enough = np.diff(numbers), 20 if numbers[0] in (0, 1) else 100
    if len(numbers) >= enough and steps.min() > 0 and np.median(steps) == 1:
        return "counts up by one, as row numbers do"
    return "may hold ids, to judge by what it is called" if _is_called(_ID, name) else None


def _is_called(pattern: re.Pattern[str], name: str) -> bool:
    """Say whether a column's name matches `pattern`, once it is split into lower-case words.

    PatientID and patient_id are both matched as 'patient id'.
    """
    words = re.findall(r"[^\W_]+|#", re.sub(r"(?<=[a-z])(?=[A-Z0-9])", " ", name))
    return bool(pattern.fullmatch(" ".join(words).lower()))
