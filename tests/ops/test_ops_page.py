import runpy
from pathlib import Path


def test_the_page_of_ops_is_current():
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "ops_page.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"](), "run `python scripts/ops_page.py`"
