"""HTML building blocks for the job report, such as tables and figures.

The page is built as an element tree and not from strings, so users' text is always escaped.
"""

import base64
from collections.abc import Iterable, Sequence
from itertools import groupby
from xml.etree.ElementTree import Element, tostring

from sedna_like.errors import printable

Content = Element | str

MAX_TABLE_ROWS = 500
MAX_UNWRAPPED_LENGTH = 24
MAX_LISTED_SPANS = 12

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1f2328; background: white;
  max-width: 1200px; margin: 24px auto; padding: 0 20px; overflow-wrap: break-word }
h1 { font-size: 24px; margin: 0 0 12px }
h2 { font-size: 18px; margin: 26px 0 0 }
p { color: #59636e; margin: 2px 0 10px }
figure { margin: 0 }
figcaption, summary { font-weight: 600; font-size: 14px }
summary { cursor: pointer; margin: 8px 0 }
img { width: 100% }
.charts, .wide { display: grid; gap: 12px 20px }
.charts { grid-template-columns: repeat(auto-fill, minmax(min(280px, 100%), 1fr)) }
.wide { grid-template-columns: repeat(auto-fill, minmax(min(460px, 100%), 1fr)) }
/* A shadow shows at the right edge for as long as there is more to scroll to. */
.table { overflow-x: auto; margin-bottom: 8px;
  background: linear-gradient(white, white) right / 16px 100% no-repeat local,
    linear-gradient(to left, #0004, #0000) right / 12px 100% no-repeat }
table { border-collapse: collapse; width: 100%; font-size: 14px;
  font-variant-numeric: tabular-nums }
th, td { text-align: left; vertical-align: top; padding: 5px 14px 5px 0;
  border-bottom: 1px solid #e3e6ea; max-width: 40em }
th { color: #59636e; font-weight: 500; vertical-align: bottom }
.short { white-space: nowrap }
.key { display: inline-block; margin-right: 14px; max-width: 100% }
.key span { display: inline-block; width: 11px; height: 11px; margin-right: 6px;
  border-radius: 2px }
figure p, .note { font-size: 13px; margin: 2px 0 0 }
.card { margin-bottom: 28px }
.card h3 { font-size: 15px; margin: 14px 0 2px }
.card th, .card td { padding-block: 3px }
dl { display: grid; grid-template-columns: max-content minmax(0, 1fr); gap: 2px 20px; margin: 0;
  padding: 10px 14px; background: #f6f8fa; border-radius: 6px }
dt { color: #59636e }
dd { margin: 0 }
.results { display: grid; grid-template-columns: minmax(0, 2.4fr) 1fr 1fr; gap: 0 20px }
.results figure { margin-top: 14px }
.drawing { max-width: 820px; margin-bottom: 10px }
.name { font-weight: 600 }
.indented { padding-left: 1.2em; white-space: nowrap }
.alert { color: #b3261e; font-weight: 600; margin: 8px 0 0 }
@media screen and (max-width: 860px) {
  .results { grid-template-columns: 1fr 1fr }
  .results > div { grid-column: 1 / -1; min-width: 0 }
}
@media screen and (max-width: 560px) {
  dl { display: block }
  dd + dt { margin-top: 6px }
  body { padding: 0 12px }
  table { font-size: 12px }
  th, td { padding-right: 8px }
}
@page { margin: 14mm }
@media print {
  body { font-size: 11px; margin: 0; padding: 0; print-color-adjust: exact }
  table, figcaption, summary, figure p, .note { font-size: 10px }
  h2 { font-size: 15px; margin-top: 16px }
  .card h3 { font-size: 12px }
  .card { break-after: page; margin: 0 }
  .table + .card { break-before: page }
  h2, h3, h2 + p, summary { break-after: avoid }
  figure, tr { break-inside: avoid }
  .charts { grid-template-columns: repeat(3, 1fr) }
  .wide { grid-template-columns: 1fr 1fr }
  .results { column-gap: 10px }
  .card th, .card td { padding: 2px 6px 2px 0 }
  .table { overflow: visible; background: none }
  .short { white-space: normal }
  td:not(.short) { overflow-wrap: anywhere; min-width: 7em }
  ::details-content { content-visibility: visible }
}
"""


def element(tag: str, *contents: Content, **attributes: str) -> Element:
    node = Element(tag, {name.rstrip("_").replace("_", "-"): v for name, v in attributes.items()})
    for content in contents:
        if isinstance(content, Element):
            node.append(content)
        elif len(node):
            node[-1].tail = (node[-1].tail or "") + printable(content)
        else:
            node.text = (node.text or "") + printable(content)
    return node


def key(label: str, colour: str) -> Element:
    """Return an entry of a legend: a coloured square and its label."""
    return element("span", element("span", style=f"background: {colour}"), label, class_="key")


def legend(labels: Iterable[str], colours: Iterable[str]) -> Element:
    return element("p", *map(key, labels, colours))


def number(value: float | None) -> str:
    return "" if value is None else f"{value:.4g}"


def spans(rounds: Sequence[int]) -> str:
    """Format a list of round numbers as ranges, such as 1, 2, 3, 7 as "1-3, 7"."""
    runs = []
    for _, run in groupby(enumerate(rounds), lambda pair: pair[1] - pair[0]):
        first, *rest = (round for _, round in run)
        runs.append(f"{first}-{rest[-1]}" if rest else str(first))
    if len(runs) > MAX_LISTED_SPANS:
        runs[MAX_LISTED_SPANS:] = [f"... ({len(rounds)} in all)"]
    return ", ".join(runs)


def figure(caption: str, svg: bytes, *below: Element) -> Element:
    source = f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
    image = element("img", src=source, alt=f"Chart: {printable(caption)}")
    return element("figure", element("figcaption", caption), image, *below)


def table(header: Sequence[str], rows: Sequence[Sequence[Content]]) -> Element:
    head = element("thead", element("tr", *(element("th", name) for name in header)))
    lines = [element("tr", *map(_cell, row)) for row in rows[:MAX_TABLE_ROWS]]
    frame = element("div", element("table", head, *lines), class_="table")
    if len(rows) > MAX_TABLE_ROWS:
        frame.append(omitted(len(rows) - MAX_TABLE_ROWS, "rows"))
    return frame


def _cell(content: Content) -> Element:
    short = isinstance(content, str) and len(content) <= MAX_UNWRAPPED_LENGTH
    return element("td", content, class_="short") if short else element("td", content)


def omitted(count: int, things: str) -> Element:
    return element("p", f"{count:,} more {things} are in sedna-like history --json.")


def document(title: str, body: Sequence[Element]) -> str:
    style = element("style")
    style.text = STYLE
    head = element(
        "head",
        element("meta", charset="utf-8"),
        element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        element("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        element("title", title),
        style,
    )
    page = element("html", head, element("body", element("h1", title), *body), lang="en")
    return f"<!doctype html>\n{tostring(page, 'unicode', method='html')}\n"
