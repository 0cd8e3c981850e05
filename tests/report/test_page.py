"""The HTML report, in headless Chromium."""

import html
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace

import pytest

from requant.record import (
    Budget,
    DecoderCheck,
    Finding,
    KernelTime,
    NodeStatus,
    RegionCheck,
    Report,
    Score,
    Survey,
    TensorRange,
    TradeOff,
    Verification,
)
from requant.report.html import to_html

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync --dump-dom""".split()
MARKUP = '</script><img src=x onerror="document.title=1"><!--{{7*7}}`<b>`\u202e'

PROBE = """
const all = (selector) => [...document.querySelectorAll(selector)];
const text = (selector) => document.querySelector(selector).textContent;
const seen = { nodes: all("#graph rect").length, rows: all("#records tbody tr").length, islands: text(".islands b") };
const search = document.querySelector("input");
search.value = "node 4321";
search.dispatchEvent(new Event("input"));
seen.found = all("#records tbody button").map((button) => button.textContent);
document.querySelector("#records tbody button").click();
seen.details = text("#graph .details");
document.querySelector(".islands button").click();
seen.island = all("#graph .chosen").length;
document.querySelector("[data-search]").click();
seen.findings = text("#records .controls .muted");
seen.fits = document.documentElement.scrollWidth <= innerWidth;
document.body.replaceChildren(JSON.stringify(seen));
"""


def large_report(count, suffix=""):
    """A chain in which three nodes of every hundred are float."""
    names = [f"node_{at}{suffix}" for at in range(count)]
    nodes = [
        NodeStatus(name, f"Conv{suffix}", "float" if at % 100 < 3 else "integer", tuple(names[max(at - 2, 0) : at]))
        for at, name in enumerate(names)
    ]
    checks = [
        RegionCheck(name, name, "Conv", at != 1, 60.0 if at % 2 else float("inf")) for at, name in enumerate(names)
    ]
    return Report(
        f"model{suffix}",
        findings=[Finding("no-kernel", "warning", f"`{name}`", name, (name,), name) for name in names[::100]],
        verification=Verification("failed", regions=checks, failure=f"`{names[1]}` is wrong", notes=[suffix]),
        before=Survey(suffix, dialect=suffix, nodes=nodes, kernels=[KernelTime(f"Conv{suffix}", "float", count, 0.1)]),
        ranges=[TensorRange(name, -1.0, 10.0 ** (at % 7), "int8", -2.0, 2.0) for at, name in enumerate(names)],
    )


def render(page, folder):
    if BROWSER is None:
        pytest.skip("needs Chromium")
    (folder / "page.html").write_text(page, encoding="utf-8")
    as_root = ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [BROWSER, *FLAGS, *as_root, f"--user-data-dir={folder / 'profile'}", (folder / "page.html").as_uri()]
    return subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=120).stdout


def test_the_page_loads_nothing():
    page = to_html(large_report(5))
    assert "default-src 'none'" in page and not re.search(r"\b(src|href)=|url\(|@import", page)


def test_the_trade_off_is_drawn(tmp_path):
    tried = [TradeOff(0, 0.3, 0.05, 0.01), TradeOff(4, 0.4, 0.008, 0.002, chosen=True)]
    scores = [Score(MARKUP, "", "top1", "share", 0.7, 100)]
    page = to_html(Report(scores=scores, budget=Budget(0.01, 0.008, True, 64, 100, {"float": 4}, tried)))
    assert "is 0.8 points, and may be 1.0 points" in page and "<img" not in page
    dom = render(page, tmp_path)
    assert dom.count("<circle") == 2 and "4 steps back: a drop of 0.8 pt" in dom


def test_findings_stay_grouped_when_each_has_its_own_remedy():
    assert to_html(large_report(1000)).count("<article") == 3


def test_names_stay_text(tmp_path):
    page = to_html(large_report(5, MARKUP))
    assert "<img" not in page and "\u202e" not in page and page.count("</script>") == 2
    dom = render(page, tmp_path)
    assert "<img" not in dom and "\u202e" not in dom and "<title>model&lt;/script&gt;" in dom
    # The script passed the page's own policy, and drew every section.
    assert not re.search(r"<section[^>]* hidden", dom) and "node_4&lt;/script&gt;&lt;img" in dom


def test_five_thousand_nodes_can_be_searched_and_found_in_the_graph(tmp_path):
    page = re.sub(
        r'<meta http-equiv="Content-Security-Policy".*', "", to_html(large_report(5000))
    )  # lets the probe run
    dom = render(page.replace("</body>", f"<script>{{{PROBE}}}</script></body>"), tmp_path)
    assert json.loads(html.unescape(re.search(r"<body>(\{.*\})", dom)[1])) == {
        "nodes": 5000,
        "rows": 50,
        "islands": "50 float islands",
        "found": ["node_4321", "node_4321"],
        "details": "Conv node_4321: integer",
        "island": 3,
        "findings": "50 of 10,050 rows",
        "fits": True,
    }


def test_the_graph_says_which_model_it_shows(tmp_path):
    report = large_report(5)
    report.command, report.format, report.before.name = "optimize", "tflite", "in.onnx"
    report.after = Survey("out.tflite")
    dom = render(to_html(report), tmp_path)
    assert "<h2>Graph of the original, in.onnx</h2>" in dom and ">The tflite result is not drawn." in dom
    report.after = replace(report.before, name="out.onnx")
    dom = render(to_html(report), tmp_path)
    assert "<h2>Graph of the result, out.onnx</h2>" in dom and '<p class="caption"></p>' in dom


def test_the_accuracy_tile_goes_from_the_original_to_the_result():
    values = {"unrounded model": 0.81, "input": 0.02, "result": 0.79}
    page = to_html(Report(scores=[Score(name, "", "top1", "share", value, 100) for name, value in values.items()]))
    tile, table = (re.search(f'id="{name}".*?</section>', page, re.DOTALL)[0] for name in ("glance", "scores"))
    rows = dict(re.findall(r'class="name">(.*?)</td><td></td><td>(.*?)<', table))
    assert re.findall(r"[\d.]+%", tile) == [rows["original"], rows["result"]] == ["2.0%", "79.0%"]


def test_the_page_shows_each_use_and_what_was_never_exercised():
    check = Verification("passed", decoding=[DecoderCheck("padding", "logits", 31.0)], unexercised=["any size but 3"])
    shown = to_html(Report(verification=check)).partition("<script")[0]
    assert re.search("padding.*logits.*31.0 dB.*no loss", shown) and "Never exercised: any size but 3" in shown


def test_the_page_of_a_folder_gives_each_models_advice():
    part = Report("a.onnx", findings=[Finding("no-input-grid", "warning", "it stays in float", help="give samples")])
    assert re.search(
        "<h3>a.onnx.*it stays in float.*give samples", to_html(Report(parts=[part])).partition("<script")[0], re.DOTALL
    )
