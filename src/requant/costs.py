"""Every estimate of time that a choice rests on. None is measured while compiling, so that a result does not depend on
the machine or its load. `--tune` measures instead."""

import math
from dataclasses import dataclass

LAYER_TIMES = {"as it is": 0.3, "refitted": 0.3, "run-time scales": 0.38, "16 bits": 0.62, "float": 1.0}
"""The time of a layer over its time in float, for each option of a budget or a repair."""
PRODUCTS_PER_FLOAT = 8.0
"""The products that take as long as an op's pass over one float."""
WITHOUT_FLOAT_UNIT = 20.0
"""The time of a float layer, on the scale of `LAYER_TIMES`, on a target that is built for integers."""


@dataclass(frozen=True)
class CpuCosts:
    """ONNX Runtime's kernels on one kind of CPU. The defaults were fitted on AVX-512 with VNNI."""

    product_ns: float = 0.0026
    """One 8-bit product in a Conv."""
    least_fold_gain: float = 1.15
    """The model of a Conv's time is rough, so folding pixels into channels must promise this much."""
    least_fold_saving_ns: float = 4000
    """What the Reshapes around a folded Conv may cost."""
    rows_for_conv_kernel: int = 24
    """From this many rows on, a matrix product is faster as a Conv."""
    rows_for_signed_product: int = 64
    """With fewer rows, converting a product's other operand to int8 costs more than it saves."""
    widest_integer_softmax: int = 8
    """A wider row is faster in float."""
    pool_lanes: int = 8
    """The channels that an integer MaxPool needs to fill a vector."""
    values_for_three_kernels: int = 4096
    """From this size on, a LeakyRelu is faster as two lines and a Max than as a table."""
    weights_to_unroll: float = 150_000
    """In a GRU's R, over the root of its steps. With fewer, the float kernel beats the unrolled products."""
    negligible_values: int = 2048
    """On so few values, leaving the integers costs as much as any kernel."""
    fewest_phase_channels: int = 8
    """The outputs that a ConvTranspose needs, over all its phases, to fill a vector as a Conv."""

    def conv_ns(self, inputs: int, outputs: int, groups: int, kernel: list[int]) -> float:
        """The time of one pixel in QLinearConv. `inputs` are those of one group."""
        taps = math.prod(kernel)
        gathering = (7 if len(kernel) > 2 else 1.2) * taps if taps > 1 else 0
        if groups > 1 and inputs == 1 and outputs == groups:
            return 5 + taps * (0.45 + 0.022 * outputs) if outputs % 16 == 0 else 5 + taps * (1 + 0.07 * outputs)
        width = -(-outputs // groups // 16) * 16
        # A lone vector of outputs reuses no input that it loads.
        products = taps * inputs * max(width, 24) * self.product_ns
        if groups == 1 and inputs % 4 == 0 and outputs >= 16 and outputs % 4 == 0:  # the direct kernel
            return 3 + 0.05 * width + gathering + products
        return groups * (7 + 0.28 * width + 10 * (taps > 1) + gathering + 1.3 * products)

    def float_volume_ns(self, inputs: int, outputs: int, kernel: list[int]) -> float:
        """The time of one pixel in a float 3-D Conv."""
        return math.prod(kernel) * inputs * (0.6 + 0.014 * outputs) + inputs + outputs

    def shuffles_well(self, run: int, depth: float) -> bool:
        """Whether copying runs of this many codes is cheap beside float products of this depth. One copy takes as long
        as the float kernel does for 15 shallow outputs."""
        return run * (1 + depth / 80) > 15


WITH_DOT_PRODUCTS = CpuCosts()
"""Arm has never been timed, and uses these too."""
WITHOUT_DOT_PRODUCTS = CpuCosts(product_ns=0.0052)
