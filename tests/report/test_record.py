"""The stored record, its schema, and the pages of the findings."""

import ast
import json
import math
from pathlib import Path

import jsonschema
import numpy as np
import pytest
from networks import network, scaled

import requant
from requant.record import Report
from requant.report.generate import generated_files
from requant.report.html import to_html
from requant.report.json import from_json, to_json
from requant.report.pages import page_lines, pages
from requant.report.text import summary

ROOT = Path(__file__).parents[2]
SCHEMA = json.loads((ROOT / "src/requant/report/schema.json").read_text())
FROZEN = sorted(Path(__file__).with_name("reports").glob("*.json"))
"""Written by earlier releases. They are never edited; a new schema adds its own."""


def holds(new, old):
    """Whether `new` has all that `old` has."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items() if key != "requant")
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


@pytest.mark.parametrize("path", FROZEN, ids=lambda path: path.name)
def test_stored_reports_still_open(path):
    report, stored = requant.load_report(path), json.loads(path.read_text())
    jsonschema.validate(stored, SCHEMA)
    assert holds(json.loads(to_json(report)), stored)
    assert report.model in "".join(summary(report)) and report.model in to_html(report)


def test_each_command_has_a_frozen_report():
    commands = {requant.load_report(path).command for path in FROZEN}
    assert commands == {"optimize", "inspect", "verify", "bench", "race", "eval"}


def test_fresh_reports_fit_the_schema_and_come_back_equal(tmp_path):
    model = network(dtype=np.int8)
    compared = Report(verification=requant.verify(model, scaled(model, "g_first_s", 1.1)))
    assert math.inf in [check.sqnr_db for check in compared.verification.regions]
    for report in (requant.inspect(model, ranges=True), requant.optimize(model).report, compared):
        requant.save_report(report, tmp_path / "report.json")
        jsonschema.validate(json.loads((tmp_path / "report.json").read_text()), SCHEMA)
        assert requant.load_report(tmp_path / "report.json") == report


def test_missing_fields_default_and_unknown_ones_are_skipped():
    assert from_json('{"schema": 1, "model": "m", "later": [1]}') == Report("m")


@pytest.mark.parametrize(
    "text", ["", "[]", "{}", '{"schema": "1"}', '{"schema": 1, "model": 5}', '{"schema": 1, "findings": [{}]}']
)
def test_other_json_is_refused(text):
    with pytest.raises(requant.InputError, match="not a requant report"):
        from_json(text)


def test_a_later_schema_asks_for_an_upgrade():
    with pytest.raises(requant.InputError, match="upgrade"):
        from_json('{"schema": 2}')


@pytest.mark.parametrize("name", generated_files())
def test_generated_files_are_current(name):
    assert (ROOT / name).read_text() == generated_files()[name], "run `python -m requant.report.generate`"


def codes_in_source():
    """The first argument of each call that makes a finding."""
    for path in (ROOT / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            items = []
            if isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("Finding", "Cause", "layer_finding"):
                items = node.args
            texts = [n.value for n in ast.walk(items[0]) if isinstance(n, ast.Constant)] if items else []
            yield from (text for text in texts if isinstance(text, str) and text.islower() and " " not in text)


def test_every_code_has_a_page_and_every_page_a_code():
    assert set(codes_in_source()) == set(pages())


@pytest.mark.parametrize("code", pages())
def test_each_page_has_an_example_and_a_remedy(code):
    assert "```text" in pages()[code] and "**Remedy:**" in pages()[code]
    assert max(map(len, page_lines(code))) <= 80
