import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_list_for_other_flavours_lacks_only_the_runtime():
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    listed = [line for line in (ROOT / "without-runtime.txt").read_text().splitlines() if not line.startswith("#")]
    assert listed == [need for need in needs if not need.startswith("onnxruntime")]
