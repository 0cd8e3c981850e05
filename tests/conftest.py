import os

import pytest
from hypothesis import settings

# Third-party telemetry stays off. OpenVINO's switch is CI=true.
os.environ.update(CI="true", NNCF_CI="1", ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def no_fall_back(request, monkeypatch):
    """A fall-back hides a fault from the user, and must not hide it from a test."""
    if not request.node.get_closest_marker("falls_back"):
        monkeypatch.setattr("requant.recovery.fallback._conservative_attempts", lambda *arguments: ())
