"""A quick run of the benchmark."""

import runpy
from pathlib import Path


def test_planted_faults_are_caught():
    changed, _, missed = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/planted_faults.py"))["measure"](
        range(3)
    )
    assert not missed and changed.total() > 40
