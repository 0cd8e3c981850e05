"""The kernels that a runtime picks for a model, as far as `inspect` needs to know them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Protocol

import onnx_ir as ir

from requant.analysis.support import Cause
from requant.kernels.layer import Layer
from requant.record import Arithmetic, Finding, Severity
from requant.samples.samples import Samples


@dataclass(eq=False)
class Kernel:
    name: str
    op: str
    arithmetic: Arithmetic
    outputs: list[str]
    sources: list[Kernel | None]
    """What makes each input; None for constants and graph inputs."""
    codes: int = 0
    """For a Q or a DQ, the ONNX type of its zero point."""
    constant: bool = False
    """Whether it reads only constants, and so repeats the same work at every inference."""
    readers: list[Kernel] = field(default_factory=list)
    seconds: float = 0.0

    def dequantizer(self, index: int) -> Kernel | None:
        source = self.sources[index] if index < len(self.sources) else None
        return source if source is not None and source.op == "DequantizeLinear" else None

    @property
    def quantizer(self) -> Kernel | None:
        return self.readers[0] if [reader.op for reader in self.readers] == ["QuantizeLinear"] else None

    @property
    def accumulates_bias(self) -> bool:
        """Whether it adds the bias's codes to the accumulator as they are."""
        return self.op in ("QLinearConv", "QGemm")

    @property
    def cost(self) -> float:
        """The kernel's time, with that of dequantizing its weights."""
        return self.seconds + sum(source.seconds for source in self.sources if source and source.constant)


class KernelGraph(Protocol):
    all: list[Kernel]
    notes: list[str]

    def of(self, name: str) -> Kernel | None:
        """The kernel that does a node's work. None if the optimizer removed the node."""

    def profile(self, samples: Samples | None) -> None:
        """Give each kernel its time."""

    def layer_cause(self, layer: Layer, kernel: Kernel, predicted: Cause | None) -> Cause:
        """Why a layer was left in float."""

    def op_cause(self, node: ir.Node, kernel: Kernel) -> Cause: ...

    def faults(self, layer: Layer, kernel: Kernel) -> Iterator[Finding]:
        """What the optimizer has done wrong to a layer."""


def layer_finding(code: str, severity: Severity, layer: Layer, problem: str, note: str, remedy: str) -> Finding:
    return Finding(code, severity, f"{layer.op} `{layer.name}` {problem}", layer.name, (note,), remedy)
