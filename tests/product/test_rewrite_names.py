import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_manual_lists_every_rewrite_and_no_other():
    source = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    made = set(re.findall(r'\.(?:exact|bounded|lossy|cheapest|exact_if)\(\s*(?:[^"\n]+,\s*)?"([a-z0-9-]+)"', source))
    cells = re.findall(r"^\| (`.*?`) \|", (ROOT / "docs/rewrites.md").read_text(), re.MULTILINE)
    listed = {name for cell in cells for name in re.findall(r"`(.*?)`", cell)}
    assert len(made) > 60 and made - listed == set()
    assert [name for name in listed if f'"{name}"' not in source] == []
