"""Files that follow from the source: `python -m requant.report.generate`, in a checkout, writes them anew."""

import json
from pathlib import Path

import msgspec

from requant import record
from requant.remedy import Flag, Remedy
from requant.report import pages
from requant.report.json import SCHEMA_VERSION


def schema() -> str:
    """The JSON Schema of the record. It requires only what has no default, so that older records stay valid."""
    text = json.dumps(msgspec.json.schema(record.Report)).replace('"type": "number"', '"$ref": "#/$defs/real"')
    definitions = json.loads(text)["$defs"] | {
        "real": {"anyOf": [{"type": "number"}, {"enum": ["inf", "-inf", "nan"]}]}
    }
    for kind in (record.Failure, record.FailureKind, Flag, Remedy):  # only fields that are not stored hold these
        del definitions[kind.__name__]
    for name, definition in definitions.items():
        if "properties" in definition:
            stored = record.stored_fields(getattr(record, name))
            definition["properties"] = {key: definition["properties"][key] for key in stored}
    top = dict(definitions["Report"])  # the definition stays, for the models of a folder
    top["properties"] = {"schema": {"const": SCHEMA_VERSION}, "requant": {"type": "string"}, **top["properties"]}
    header = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "requant report"}
    return json.dumps({**top, **header, "required": ["schema"], "$defs": definitions}, indent=1) + "\n"


def findings_page() -> str:
    introduction, separator, sections = pages.source().partition("\n## ")
    index = "".join(f"| [`{code}`](#{code}) | {pages.headline(code)} |\n" for code in pages.pages())
    origin = "<!-- From src/requant/report/findings.md, by `python -m requant.report.generate`. -->\n"
    return f"{origin}{introduction}\n| Code | Meaning |\n|---|---|\n{index}{separator}{sections}"


def generated_files() -> dict[str, str]:
    return {"src/requant/report/schema.json": schema(), "docs/findings.md": findings_page()}


if __name__ == "__main__":
    for name, text in generated_files().items():
        Path(name).write_text(text, encoding="utf-8")
