"""Numbers as people write them: 1234.5, 1,234.5, 1.234,5 and 1 234,5."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

_SPELLINGS = {
    mark: re.compile(
        rf"[+-]?(?=[{mark}]?[0-9])([1-9][0-9]{{0,2}}([{other} '\u2019][0-9]{{3}})+|[0-9]*)"
        rf"([{mark}][0-9]*)?([eE][+-]?[0-9]+)?"
    )
    for mark, other in (".,", ",.")
}
_GROUPING = {mark: str.maketrans(mark, ".", f"{other} '\u2019") for mark, other in (".,", ",.")}
_TRUTH = {"true": 1.0, "false": 0.0}


def readings(text: str) -> dict[str, float]:
    """Return the value of `text` under each decimal mark that makes it a number."""
    if text.lower() in _TRUTH:
        return dict.fromkeys(_SPELLINGS, _TRUTH[text.lower()])
    text = text.replace("\u2212", "-")
    return {
        mark: float(text.translate(_GROUPING[mark]))
        for mark, spelling in _SPELLINGS.items()
        if spelling.fullmatch(text)
    }


def marks_shown(cells: Iterable[dict[str, float]]) -> set[str]:
    """Return the decimal marks that some cell needs, as 0,5 does and 1,234 does not."""
    return {mark for cell in cells if len(cell) == 1 for mark in cell}


@dataclass(frozen=True)
class Notation:
    """What a file as a whole says about 1.234 and 1,234."""

    mark: str | None = None
    """The decimal mark that it uses, or that files of its kind do."""
    certain: bool = False
    """Other cells or the user have shown it, so the other mark can only group thousands."""

    def value(self, text: str, cell: dict[str, float]) -> float | None:
        """Choose among the `readings` of a cell. None means that it would be a guess."""
        if len(cell) == 2 and cell["."] == cell[","]:
            return cell["."]
        if self.mark and (self.certain or self.mark in text):
            return cell.get(self.mark)
        return None
