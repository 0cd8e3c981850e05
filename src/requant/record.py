"""The record of a run. JSON, terminal text and HTML are all rendered from it.

Users keep these records, so a field is never renamed or removed, and a new one has a default.
"""

import math
from dataclasses import dataclass, field, fields, replace
from enum import Enum, StrEnum, auto
from typing import Any, Literal

from requant.remedy import Remedy

Severity = Literal["error", "warning", "note"]
Unit = Literal["share", "dB", "number"]
Arithmetic = Literal["integer", "float", "convert"]
Standing = Literal["right", "lossy", "wrong", "unverified", "slow", "failed", "missing"]


def _unstored(default: Any = None) -> Any:
    """A field that the compiler decides by. Reports hold the text that is rendered from it instead."""
    return field(default=default, compare=False, repr=False, metadata={"stored": False})


def stored_fields(record: Any) -> list[str]:
    return [each.name for each in fields(record) if each.metadata.get("stored", True)]


class Fidelity(StrEnum):
    """What a rewrite promises about the function that the model computes."""

    EXACT = "exact"
    BOUNDED = "bounded"
    LOSSY = "lossy"


class RewriteName(StrEnum):
    """The rewrites on which later decisions depend. The others are named where they are made."""

    CALIBRATE = "calibrate"
    DROP_DYNAMIC = "drop-dynamic"
    NARROW_GRID = "narrow-grid"
    READ_OPERATOR = "read-operator"
    READ_ROUNDING = "read-rounding"
    ROUND_CONSTANT = "round-constant"
    ROUND_INPUTS = "round-inputs"
    ROUND_WEIGHTS = "round-weights"
    SCALE_TABLE = "scale-table"


@dataclass(frozen=True)
class Rewrite:
    """One change to the graph."""

    name: str
    fidelity: Fidelity
    node: str
    detail: str = ""
    allow: str = ""
    """For a lossy rewrite, the `--allow` name that permits it; empty when the target or format needs it."""
    before: Any = _unstored()
    """The `Grid` that it removes or replaces."""
    after: Any = _unstored()
    """The `Grid` that it places."""


@dataclass(frozen=True)
class Finding:
    """Something that the user should know. `requant explain CODE` prints its page."""

    code: str
    severity: Severity
    message: str
    node: str = ""
    notes: tuple[str, ...] = ()
    help: str = ""
    share: float | None = None
    """The part of the run time that it concerns, from 0 to 1, where that was measured."""
    remedy: Remedy | None = _unstored()
    related: tuple[str, ...] = _unstored(())
    """The other nodes and tensors that it is about."""

    def with_remedy(self, remedy: Remedy | None, command: str = "") -> "Finding":
        return replace(self, help=remedy.text(command) if remedy else "", remedy=remedy)


@dataclass(frozen=True)
class LayerStatus:
    """Whether a Conv, ConvTranspose, Gemm or MatMul runs on integers."""

    node: str
    op: str
    integer: bool
    cause: str = ""
    """The code of the finding that keeps it in float."""
    kernel: str = ""
    """The op that runs it, where that was read from the runtime."""


@dataclass(frozen=True)
class UnquantizedTensor:
    """A float tensor that has no grid, and the node that kept one from reaching it."""

    tensor: str
    blocked_by: str
    reason: str


@dataclass(frozen=True)
class RegionCheck:
    """One tensor, computed from the reference's own inputs to its region and compared with the reference."""

    tensor: str
    node: str
    op: str
    passed: bool
    sqnr_db: float
    steps: float | None = None
    """The largest error, in steps of the tensor's grid if it has one."""
    limit: float | None = None
    """The most steps that rounding explains."""
    detail: str = ""
    """What is wrong, or why it passes, where the figures do not say."""


@dataclass(frozen=True)
class Loss:
    """An output, or a part of one, that lost much more than the model's own rounding explains."""

    output: str
    part: str
    """The tensor that the part comes from; empty for the whole output."""
    sqnr_db: float
    """Signal to noise, where the mean counts for no signal."""
    own_db: float
    """The same for the model itself, when it rounds another way."""
    ruined: bool
    """Whether what is left is noise. That fails verification."""
    tensor: str = _unstored("")
    """The tensor that holds the part. It differs from `part` where constant factors divide one tensor into parts."""


@dataclass(frozen=True)
class DecoderCheck:
    """The worst output in one use of a model: a phase of a decoder, a stream, or inputs unlike the samples."""

    use: str
    """`prefill`, `decode`, `far positions`, `padding`, or `feedback` of its own cache for several steps; or `long
    past`, `stream`, `rare rows`, `other branch`, `long input` or `short input`."""
    output: str
    sqnr_db: float
    """Signal to noise, where the mean counts for no signal."""
    loss: Loss | None = None


@dataclass(frozen=True)
class NpuEstimate:
    """What the NPU's own compiler makes of a result. Nothing here was measured on the chip."""

    compiler: str
    accelerator: str
    npu_operators: int
    cpu_operators: int
    cycles: int
    """Of one inference, leaving out the operators on the CPU."""
    sram_bytes: int
    external_bytes: int
    """In flash and DRAM."""


@dataclass(frozen=True)
class PortLayout:
    """An input or output of generated code."""

    name: str
    role: Literal["input", "output"]
    dtype: str
    shape: tuple[int, ...]
    scale: float | None = None
    zero_point: int | None = None
    """For a float input or output, the scale and zero point are those that the model rounds it to."""

    @property
    def nbytes(self) -> int:
        bits = "".join(filter(str.isdecimal, self.dtype)) or "8"
        return math.prod(self.shape) * int(bits) // 8


@dataclass(frozen=True)
class Footprint:
    """The memory that generated code or a file for a microcontroller needs, and its inputs and outputs."""

    constant_bytes: int
    """Weights, scales and tables. The kernels' own code comes on top."""
    workspace_bytes: int
    """The most that the tensors hold at one time."""
    ports: list[PortLayout]
    arena_bytes: int | None = None
    """For TFLite Micro, the smallest arena in which it loaded the file. For an Ethos-U, Vela's plan of the tensors."""
    operators: tuple[str, ...] = ()
    """For TFLite Micro, those to register. For an Ethos-U, they are those of the file that Vela writes."""


@dataclass(frozen=True)
class StepTime:
    """One step of a native library: a kernel with all that is fused into it."""

    node: str
    op: str
    kernels: tuple[str, ...]
    arithmetic: Arithmetic
    seconds: float


class FailureKind(Enum):
    WRONG = auto()
    """A region or an output has wrong values."""
    NOISE = auto()
    """An output has lost nearly all its signal."""
    NOT_RUN = auto()
    """The runtime refuses the result."""


@dataclass(frozen=True)
class Failure:
    """Why verification failed."""

    kind: FailureKind
    names: tuple[str, ...] = ()
    """The nodes and tensors at fault, as far as they are known."""
    complaint: str = ""
    """The runtime's own words."""


@dataclass
class Verification:
    """How one model compares with another. It is true only if the comparison ran and passed."""

    status: Literal["passed", "failed", "skipped"]
    runtime: str = ""
    inputs: Literal["samples", "generated", ""] = ""
    sample_count: int = 0
    regions: list[RegionCheck] = field(default_factory=list)
    outputs_db: dict[str, float] = field(default_factory=dict)
    """Signal to noise of each output against the reference, end to end."""
    notes: list[str] = field(default_factory=list)
    failure: str = ""
    losses: list[Loss] = field(default_factory=list)
    variation_count: int = 0
    """How many more inputs were run, with other sizes, flags and masks."""
    refused: list[str] = field(default_factory=list)
    """Only in the reports of earlier releases: empty inputs on which the result did not run. That is now a failure."""
    unexercised: list[str] = field(default_factory=list)
    """What the model leaves free, and no input varied."""
    npu: NpuEstimate | None = None
    decoding: list[DecoderCheck] = field(default_factory=list)
    cause: Failure | None = _unstored()

    def fail(self, text: str, cause: Failure) -> None:
        """The first failure is the one that is kept."""
        if self.status != "failed":
            self.status, self.failure, self.cause = "failed", text, cause

    def fail_at(self, text: str, *names: str) -> None:
        self.fail(text, Failure(FailureKind.WRONG, names))

    def fail_to_run(self, text: str, complaint: str) -> None:
        self.fail(f"{text}. {complaint}", Failure(FailureKind.NOT_RUN, complaint=complaint))

    @property
    def passed(self) -> bool:
        return self.status == "passed"

    @property
    def has_loss(self) -> bool:
        """Whether an output, a part of one or a use of a decoder lost more than rounding explains."""
        return bool(self.losses) or any(check.loss for check in self.decoding)

    @property
    def first_wrong(self) -> RegionCheck | None:
        return next((check for check in self.regions if not check.passed), None)

    def __bool__(self) -> bool:
        return self.passed


@dataclass(frozen=True)
class NodeStatus:
    """A node that computes on activations. Q, DQ, constants and arithmetic on shapes are left out."""

    name: str
    op: str
    arithmetic: Arithmetic
    inputs: tuple[str, ...] = ()
    """The names of the listed nodes that it reads."""
    kernel: str = ""
    """The op that runs it, where that was read from the runtime."""
    cause: str = ""
    """The code of the finding that explains why it is in float."""
    seconds: float | None = None


@dataclass(frozen=True)
class KernelTime:
    """All kernels of one kind. `convert` stands for quantizing, dequantizing and changes of layout."""

    op: str
    arithmetic: Arithmetic
    count: int
    seconds: float | None = None


@dataclass
class Survey:
    """One model, as a target runs it."""

    name: str
    evidence: Literal["runtime", "prediction"] = "prediction"
    """Whether kernels were read from ONNX Runtime's optimized graph, or follow from the target's rules."""
    dialect: str = ""
    producer: str = ""
    opset: int = 0
    node_count: int = 0
    file_bytes: int | None = None
    activations: dict[str, int] = field(default_factory=dict)
    """How many tensors have each type of grid."""
    weights: dict[str, int] = field(default_factory=dict)
    """How many layers have each type of weight."""
    integer_layers: int = 0
    float_layers: int = 0
    seconds: float | None = None
    """The median time of one inference, on one thread."""
    kernels: list[KernelTime] = field(default_factory=list)
    nodes: list[NodeStatus] = field(default_factory=list)


@dataclass(frozen=True)
class Speedup:
    """The original's time over the result's, from runs that took turns on one thread."""

    ratio: float
    low: float
    high: float
    """The noise of the timing leaves the true ratio between `low` and `high`."""

    @property
    def within_noise(self) -> bool:
        return self.low <= 1 <= self.high


@dataclass(frozen=True)
class TensorRange:
    """The values that a tensor took in the reference, and those that its grid can hold."""

    tensor: str
    low: float
    high: float
    grid: str = ""
    grid_low: float | None = None
    grid_high: float | None = None
    clipped: float = 0.0
    """The part of its values that the grid clips, leaving aside a grid that starts at zero and serves as a Relu."""


@dataclass(frozen=True)
class Timing:
    """One model's speed, from runs that took turns with the other models'."""

    model: str
    runtime: str
    threads: int
    runs: int
    seconds: float
    """The median."""
    quartiles: tuple[float, ...]
    """The first and the third."""
    ratio: float
    """The median, over the rounds, of its time over the first model's."""
    load_seconds: float
    file_bytes: int
    input_shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    group: int = 0
    """Timings with the same number took turns. There is one for each shape of the inputs."""


@dataclass(frozen=True)
class Contender:
    """One file in one runtime."""

    runtime: str
    file: str
    compiled: bool
    """If not, it is the untouched file."""
    status: Standing
    """Only one that is `right` can win. One that is `lossy` is verified, but loses what was not allowed."""
    cause: str = ""
    seconds: float | None = None
    """Of one run on each of the race's inputs."""
    ratio: float | None = None
    """Its time over that of the first contender that ran, which is as a rule the untouched file in ONNX Runtime."""
    runs: int = 0
    sqnr_db: float | None = None
    """Of its worst output against the reference, end to end."""
    lossy_rewrites: int = 0
    path: str = ""
    """Where it was written."""

    @property
    def kind(self) -> str:
        return "compiled" if self.compiled else "untouched"


@dataclass(frozen=True)
class Race:
    """The ways to run one model on one CPU."""

    contenders: list[Contender]
    """The fastest first."""
    threads: int
    input_shapes: list[dict[str, tuple[int, ...]]]
    """Of each input that was timed."""

    @property
    def winner(self) -> Contender | None:
        return next((each for each in self.contenders if each.status == "right"), None)


@dataclass(frozen=True)
class Score:
    """One model in one metric."""

    model: str
    runtime: str
    metric: str
    unit: Unit
    """A share lies between 0 and 1, and is shown as a percentage."""
    value: float
    count: int
    """How many rows it was taken on: images, sentences or samples."""
    difference: float | None = None
    """Its value less the first model's."""
    error: float | None = None
    """The standard error of that difference."""


@dataclass(frozen=True)
class Repair:
    """A stated grid that `--repair` replaced or removed."""

    tensor: str
    was: str
    now: str
    alone_db: float
    """What the outputs keep with this grid alone in effect. It is an estimate where like grids were tried together."""


@dataclass(frozen=True)
class TradeOff:
    """One plan that was tried under a budget."""

    steps: int
    """How many steps it lies back from the fastest plan."""
    time: float | None
    """An estimate of its layers' time, over their time in float."""
    drop: float
    error: float | None = None
    chosen: bool = False


@dataclass(frozen=True)
class Budget:
    """What became of `--max-drop`. The metric is that of the report's scores."""

    max_drop: float
    drop: float
    met: bool
    calibrated_on: int
    judged_on: int
    """How many other samples."""
    ways: dict[str, int] = field(default_factory=dict)
    """How many lossy choices were taken back, by what took their place."""
    tried: list[TradeOff] = field(default_factory=list)


@dataclass
class Report:
    """What requant found in a model, what it did and left undone, and how the result was checked."""

    model: str = ""
    target: str = ""
    format: str = ""
    rewrites: list[Rewrite] = field(default_factory=list)
    withheld: list[Rewrite] = field(default_factory=list)
    """Rewrites that applied, but that the options refused."""
    findings: list[Finding] = field(default_factory=list)
    layers: list[LayerStatus] = field(default_factory=list)
    holes: list[UnquantizedTensor] = field(default_factory=list)
    """The tensors that are left without a scale."""
    verification: Verification = field(default_factory=lambda: Verification("skipped"))
    command: str = "optimize"
    """Which of optimize, inspect, verify, bench, race and eval made the record."""
    result: str = ""
    """The name of the model that was written, that was compared with `model`, or that won a race."""
    before: Survey | None = None
    """The original. `optimize` fills in its kernels and nodes only for an HTML page."""
    after: Survey | None = None
    """The result."""
    attainable_layers: int | None = None
    """From `inspect`: how many layers `optimize` would put on integers, with no lossy rewrite."""
    ranges: list[TensorRange] = field(default_factory=list)
    """Measured only for an HTML page."""
    timings: list[Timing] = field(default_factory=list)
    """From `bench`."""
    notes: list[str] = field(default_factory=list)
    """What could not be measured, and why."""
    scores: list[Score] = field(default_factory=list)
    """From `eval`, and from `optimize` with samples."""
    repairs: list[Repair] = field(default_factory=list)
    """The most harmful first."""
    budget: Budget | None = None
    race: Race | None = None
    footprint: Footprint | None = None
    """For `native`, `c`, `tflite-micro` and `ethos-u`."""
    steps: list[StepTime] = field(default_factory=list)
    """For a native library, in running order."""
    parts: list["Report"] = field(default_factory=list)
    """For a folder, the report of each model."""
    speedup: Speedup | None = None
    exact: bool = False
    """Whether `--exact` was given."""
