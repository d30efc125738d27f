"""HTML building blocks for the job report, such as tables and figures.

The page is built as an element tree and not from strings, so users' text is always escaped.
"""

import base64
from collections.abc import Sequence
from xml.etree.ElementTree import Element, tostring

from sedna_like.errors import printable

Content = Element | str

MAX_TABLE_ROWS = 500
MAX_UNWRAPPED_LENGTH = 20

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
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
.table { overflow-x: auto; margin-bottom: 8px }
table { border-collapse: collapse; width: 100%; font-size: 14px;
  font-variant-numeric: tabular-nums }
th, td { text-align: left; vertical-align: top; padding: 5px 14px 5px 0;
  border-bottom: 1px solid #e3e6ea; max-width: 40em }
th { color: #59636e; font-weight: 500; vertical-align: bottom }
.short { white-space: nowrap }
.key { display: inline-block; margin-right: 14px; white-space: nowrap }
.key span { display: inline-block; width: 11px; height: 11px; margin-right: 6px;
  border-radius: 2px }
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


def number(value: float | None) -> str:
    return "" if value is None else f"{value:.4g}"


def figure(caption: str, svg: bytes) -> Element:
    source = f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
    image = element("img", src=source, alt=f"Chart: {printable(caption)}")
    return element("figure", element("figcaption", caption), image)


def table(header: Sequence[str], rows: Sequence[Sequence[Content]]) -> Element:
    lines = [element("tr", *(element("th", name) for name in header))]
    lines += [element("tr", *map(_cell, row)) for row in rows[:MAX_TABLE_ROWS]]
    frame = element("div", element("table", *lines), class_="table")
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
    style.text = _STYLE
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
