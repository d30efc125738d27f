"""An analysis's result in the report: a Table 1, a forest plot, survival curves, or gains."""

from collections.abc import Callable, Iterator
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from sedna_like.report import charts
from sedna_like.report.markup import element, figure, legend, table
from sedna_like.storage.analysis_record import AnalysisRecord, Cell

MAX_DRAWN_ROWS = 60
HIDDEN = "hidden"
_RATIOS = {"binomial": "Odds ratio", "poisson": "Rate ratio", "cox": "Hazard ratio"}


def result_of(record: AnalysisRecord, schema: dict[str, Any]) -> Iterator[Element]:
    """Yield the drawing and the table of an analysis. A user's own analysis gets only its table."""
    if draw := _DRAWINGS.get(record.name):
        yield from draw(record, schema)
    else:
        yield element("h3", "Result")
        yield _plain(record)


def _table_one(record: AnalysisRecord, schema: dict[str, Any]) -> Iterator[Element]:
    frame, by = record.table.frame(), record.settings.get("by")
    if by is None:
        frame = frame.assign(group="all").set_index("group", append=True).swaplevel()
    groups, names = frame.index.unique(0), frame.index.unique(1)
    texts, rows = schema.get("categories", {}), list[list[Any]]()

    def add(label: str, name: str, form: str, *columns: str, indented: bool = True) -> None:
        cells = []
        for _, own in frame.xs(name, level=1).iterrows():
            values = {**own, "share": 100 * own["mean"]}
            shown = [_number(values[column], own["std"]) for column in columns]
            is_empty = own["count"] == 0 and columns[0] not in ("count", "missing")
            cells.append(
                "" if is_empty else form.format(*shown) if all(shown) else shown[0] or HIDDEN
            )
        rows.append([element("span", label, class_="indented" if indented else "name"), *cells])

    for column in schema.get("columns", ()):
        add(f"{column}, n", column, "{}", "count", indented=False)
        for value in texts.get(column, ()) if column != by else ():
            if (name := f"{column}={value}") in names:
                add(value, name, "{} ({}%)", "count", "share")
        if column not in texts:
            add("Mean (SD)", column, "{} ({})", "mean", "std")
            add("Median [Q1, Q3]", column, "{} [{}, {}]", "median", "q25", "q75")
        if (frame["missing"].xs(column, level=1) != 0).any():
            add("Missing", column, "{}", "missing")
    yield element("h3", "Table 1")
    yield table(["", *(f"{by}={name}" for name in groups[:-1]), "All rows"], rows)
    if any(HIDDEN in row for row in rows):
        yield _note(f"A hidden cell would reveal fewer than {record.min_count} rows, or help to.")


def _forest_plot(record: AnalysisRecord, _: dict[str, Any]) -> Iterator[Element]:
    frame = record.table.frame()
    ratio = _RATIOS.get(str(record.notes.get("family")))
    with np.errstate(over="ignore"):
        effects = frame[["coef", "low", "high"]].apply(np.exp if ratio else np.positive)
    title = f"{ratio or 'Coefficient'} (95% interval)"
    drawn = effects.drop(index="intercept", errors="ignore").dropna()[:MAX_DRAWN_ROWS]
    yield element("h3", "Result")
    if len(drawn):
        texts = [_interval(row, bool(ratio)) for row in drawn.to_numpy()]
        plot = charts.forest(list(drawn.index), drawn.to_numpy(), texts, is_ratio=bool(ratio))
        yield _drawing(title, plot, _note("Each is for one more of the input's own unit."))
    rows = [
        [str(name), "left out", "", "", ""]
        if np.isnan(own.coef)
        else [
            str(name),
            _cell(own.coef),
            _cell(own.se),
            "" if ratio and name == "intercept" else _interval(effect, bool(ratio)),
            f"{own.p:.2g}" if own.p >= 0.001 else "< 0.001",
        ]
        for (name, own), effect in zip(frame.iterrows(), effects.to_numpy(), strict=True)
    ]
    yield table(["Input", "Coefficient", "Standard error", title, "p"], rows)
    if "reference" in record.notes:
        yield _note(f"Text values are compared with {record.notes['reference']}.")
    if "left_out" in record.notes:
        yield _note(f"These inputs are the same in all rows: {record.notes['left_out']}.")


def _survival_curves(record: AnalysisRecord, _: dict[str, Any]) -> Iterator[Element]:
    frame, by = record.table.frame(), record.settings.get("by")
    curves = {"All rows": frame}
    if by is not None:
        parts = frame.groupby(level=0, sort=False)
        curves = {f"{by}={name}": each.droplevel(0) for name, each in parts if str(name) != "all"}
    notes = [legend(curves, charts.JOB_COLOURS)] if by is not None else []
    if len(curves) > len(charts.JOB_COLOURS):
        notes.append(_note(f"The first {len(charts.JOB_COLOURS)} of {len(curves)} groups"))
    if isinstance(p := record.notes.get("log_rank_p"), float):
        notes.append(_note(f"Log-rank test: p {f'= {p:.2g}' if p >= 0.001 else '< 0.001'}."))
    if record.min_count > 1:
        notes.append(_note(f"Steps are joined so that none has under {record.min_count} events."))
    steps = [np.c_[each.index, each[["survival", "low", "high"]]] for each in curves.values()]
    yield element("h3", "Result")
    yield _drawing("Survival, with 95% bands", charts.survival(steps), *notes)
    yield element("details", element("summary", "Table"), _plain(record))


def _gains(record: AnalysisRecord, _: dict[str, Any]) -> Iterator[Element]:
    gains = record.table.frame()["gain"].sort_values(ascending=False, kind="stable")
    shares = (gains / (gains.sum() or 1))[: MAX_DRAWN_ROWS // 2]
    yield element("h3", "Result")
    yield _drawing("Each input's share of the gain", charts.shares(list(shares.index), shares))
    yield element("details", element("summary", "Table"), _plain(record))


_DRAWINGS: dict[str, Callable[[AnalysisRecord, dict[str, Any]], Iterator[Element]]] = {
    "describe": _table_one,
    "regression": _forest_plot,
    "cox": _forest_plot,
    "kaplan_meier": _survival_curves,
    "trees": _gains,
}


def _plain(record: AnalysisRecord) -> Element:
    header, rows = record.table.rows()
    notes = (_note(f"{name}: {_cell(value)}") for name, value in record.notes.items())
    return element("div", table(header, [list(map(_cell, row)) for row in rows]), *notes)


def _drawing(caption: str, svg: bytes, *below: Element) -> Element:
    return element("div", figure(caption, svg, *below), class_="drawing")


def _note(text: str) -> Element:
    return element("p", text, class_="note")


def _cell(value: Cell) -> str:
    return _number(value) if isinstance(value, float) else "" if value is None else str(value)


def _interval(ends: Any, is_ratio: bool) -> str:
    # A ratio for one second, or one gram, differs from 1 only in a late digit.
    spread = 10 * (float(ends[2]) - float(ends[1])) if is_ratio else np.nan
    return "{} ({} to {})".format(*(_number(end, spread) for end in ends))


def _number(value: float, spread: float = np.nan) -> str:
    """Format a number to three digits, or to as many more as show a hundredth of its `spread`."""
    if np.isnan(value):
        return ""
    if 100 <= abs(value) < 1e15 and (not spread < 100 or float(value).is_integer()):
        return f"{value:,.0f}"
    is_close = 0 < spread < abs(value)
    digits = 3 + int(np.floor(np.log10(abs(value))) - np.floor(np.log10(spread))) if is_close else 3
    return f"{value:,.{min(digits, 15)}g}"
