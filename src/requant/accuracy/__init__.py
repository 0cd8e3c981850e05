"""Accuracy in the user's terms: labels, metrics, and scores with their standard errors."""

import os
from collections.abc import Callable
from typing import Any

from numpy.typing import ArrayLike

LabelSource = str | os.PathLike[str] | ArrayLike
MetricSource = str | Callable[..., Any]
