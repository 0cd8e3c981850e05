"""Targets are data: each built-in one is a TOML file in this folder, and a user's file has the same keys."""

from requant.targets.settings import built_in_targets
from requant.targets.target import Target

__all__ = ["Target", "built_in_targets"]
