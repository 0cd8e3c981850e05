"""Targets are data: each built-in one is a TOML file in this folder, and a user's file has the same keys."""

import os

from requant.targets.settings import built_in_targets, read_target
from requant.targets.target import Target

__all__ = ["Target", "built_in_targets", "load_target"]


def load_target(name: str | os.PathLike[str]) -> Target:
    return read_target(name).target
