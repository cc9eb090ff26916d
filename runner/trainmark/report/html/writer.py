"""Fills the templates beside this file."""

import functools
import re
from urllib.parse import quote

import jinja2

from trainmark import __version__
from trainmark.report.document import SHADES, TONES, Page
from trainmark.report.html import axes
from trainmark.report.labels import SIMULATED
from trainmark.text import number, printable

MOST_ROWS = 200
# The columns that hold sentences. They get the room, and their `commands` are set as code.
PROSE = ("Finding", "Likely cause", "Why", "Warning")


def write(page: Page) -> str:
    return printable(_template().render(page=page, version=__version__))


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("trainmark.report.html", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        number=number,
        kind=lambda block: type(block).__name__,
        # Text and code by turns.
        spans=re.compile("`([^`]+)`").split,
        # The dot keeps it on the page's own disk or server, whatever the path.
        address=lambda path: "./" + quote(path, errors="replace"),
    )
    # Such as a long host list, which would push the other columns off the page.
    environment.tests["unbroken"] = lambda entry: re.search(r"\S{32}", str(entry))
    environment.globals.update(axes=axes, tones=TONES, shades=SHADES)
    environment.globals.update(prose=PROSE, simulated=SIMULATED, most_rows=MOST_ROWS)
    return environment.get_template("page.html.j2")
