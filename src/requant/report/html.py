"""The report as one HTML page that loads nothing."""

import base64
import hashlib
from importlib import resources

from markupsafe import Markup

from requant.record import Report
from requant.report import folder, race, speed, units
from requant.report.groups import grouped
from requant.report.json import release, to_json
from requant.report.layout import printable
from requant.report.pages import headline

_SCRIPTS = ("common.js", "charts.js", "graph.js", "table.js")


def _asset(name: str) -> str:
    return resources.files("requant.report").joinpath("page", name).read_text(encoding="utf-8")


def _inert(item: object) -> object:
    return printable(item) if isinstance(item, str) and not isinstance(item, Markup) else item


def _with_code(text: str) -> Markup:
    """What is between backticks is set as code. All of it is escaped."""
    parts = printable(text).split("`")
    if len(parts) % 2 == 0:
        return Markup.escape("`".join(parts))
    return Markup().join(Markup("<code>{}</code>").format(part) if at % 2 else part for at, part in enumerate(parts))


def to_html(report: Report) -> str:
    import jinja2

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True, finalize=_inert
    )
    environment.filters["with_code"] = _with_code
    script = "\n".join(map(_asset, _SCRIPTS))
    return environment.from_string(_asset("page.html")).render(
        report=report,
        sides=[(label, side) for label, side in (("before", report.before), ("after", report.after)) if side],
        groups=grouped(report.findings),
        grouped=grouped,
        headline=headline,
        units=units,
        race=race,
        speed=speed,
        folder=folder,
        version=release(),
        style=Markup(_asset("page.css")),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        # Without a "<", nothing in the record can end its element.
        record=Markup(to_json(report, indent=None).replace("<", "\\u003c")),
    )
