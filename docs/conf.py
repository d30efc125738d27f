"""The settings with which `make docs` has Sphinx build the manual.

The source folder is the repository's root, so that a link means the same here as on GitHub. Every
Markdown file becomes a page, and any other file that a page links to is copied into the site.
"""

import re
from pathlib import Path

from pygments.lexers.special import TextLexer
from sphinx.application import Sphinx

project = html_title = "sedna_like"
root_doc = "docs/index"
include_patterns = ["*.md", "**/*.md"]
exclude_patterns = [".*", "build", "checkpoints", "consortium", "data", "dist"]

extensions = ["myst_parser"]
myst_heading_anchors = 6
smartquotes = False  # They would turn the two hyphens of a flag into a dash.

html_theme = "furo"
html_copy_source = html_show_copyright = html_use_index = False

_LINKED_PAGE = re.compile(r"\]\(([^)#]+\.md)")


def add_sidebar(app: Sphinx, name: str, source: list[str]) -> None:
    """List each page in the sidebar, under the heading of the index that first links to it.

    Sphinx warns of a page that is in no such list, so the build fails if the index omits one.
    """
    if name != root_doc:
        return
    listed: set[str] = set()
    for section in source[0].split("\n## ")[1:]:
        pages = [
            each for each in dict.fromkeys(_LINKED_PAGE.findall(section)) if each not in listed
        ]
        listed.update(pages)
        options = [":hidden:", f":caption: {section.splitlines()[0]}"]
        source[0] += "\n".join(["", "```{toctree}", *options, *pages, "```", ""])


def add_front_page(app: Sphinx, error: Exception | None) -> None:
    """Send a visitor from the top of the site to the index."""
    redirect = f'<!doctype html><meta http-equiv="refresh" content="0; url={root_doc}.html">\n'
    Path(app.outdir, "index.html").write_text(redirect)


def setup(app: Sphinx) -> None:
    # GitHub draws these diagrams. Here that would take a script from the network.
    app.add_lexer("mermaid", TextLexer)
    app.connect("source-read", add_sidebar)
    app.connect("build-finished", add_front_page)
