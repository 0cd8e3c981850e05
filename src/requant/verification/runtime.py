"""Where a result runs, and how far it may stray there when nothing is wrong."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from requant.execution.ort import load_reference
from requant.execution.session import Session


@dataclass(frozen=True)
class Tolerance:
    steps: float = 1.0
    """For a tensor on a grid."""
    share: float = 0.0
    """Of its largest value, if that is more. It matters on 16-bit grids, whose steps are near float32's own error."""
    float_db: float = 50.0
    """A region that ends in floats may differ by reordered sums and a rounded bias, and by nothing else."""
    half_db: float = 40.0
    mean: float = 0.5
    """In steps, of the errors with their signs left off. A right kernel flips few codes, or ties alone."""
    turned: float = 0.01
    """The share of decisions that may fall the other way."""
    slack: float = 0.0
    """An error in floats that passes at any ratio of signal to noise."""
    dropped_counts: int = 0
    """How much of its accumulator a layer with 16-bit inputs may lose before it scales that."""
    multiplier_error: float = 0.0
    """Relative, of the factor by which such a layer scales its sums and its output's zero point. It counts only in
    a product of two activations, where no weight scale can be chosen to make it exact."""


@dataclass(frozen=True)
class Runtime:
    name: str
    load: Callable[..., Session]
    """From a model, and perhaps a number of `threads`."""
    tolerance: Tolerance = Tolerance(share=1e-4)
    fuses_pair: Callable[[ir.Value], bool] = lambda codes: True
    """Whether it must see both the Q and the DQ of these codes to run their readers on integers."""
    needs_whole_pairs: bool = False
    """Whether that holds even in the models that are written for it."""
    remarks: Callable[[ir.Model], list[str]] = lambda model: []
    """What it did with a whole model that the outputs would not show."""
    timed: bool = False
    """The speed of a reference or an emulator says nothing."""
    takes_empty: bool = False
    """Whether it is known to run on tensors with no elements."""
    threaded: bool = False
    """Whether its kernels take another path on one thread."""
    load_file: Callable[[Path, int], Session] | None = None
    has_reference_kernels: bool = False
    """Whether it lacks the same kernels as the reference does."""
    has_cpu_fallback: bool = False
    """Whether it is the consumer itself, and runs on the CPU what breaks the target's limits."""


REFERENCE = Runtime("onnxruntime-reference", load_reference, takes_empty=True)
