"""Group operators into steps. An elementwise operator joins the step that makes its latest input."""

from dataclasses import dataclass, field, replace

from requant.backends.native.legalize.elementwise import image_axes
from requant.backends.native.plan.epilogues import Epilogue, as_clamp, epilogue_of
from requant.backends.native.plan.steps import Style
from requant.program.ir import Operator, Program, Tensor
from requant.program.ops import ELEMENTWISE, LAYERS, Kind, Slice
from requant.program.sizes import bounds, product

PRODUCTS = {*LAYERS, Kind.MATMUL}
POOLS = {Kind.AVERAGE_POOL, Kind.MAX_POOL}
ON_ROWS = (Kind.SOFTMAX, Kind.STANDARDIZE)
"""The stages that need whole rows."""
_STAGES = {*ELEMENTWISE, *ON_ROWS, Kind.QUANTIZE_MEASURED}
_MANY_ROWS = 768


@dataclass(eq=False)
class Group:
    head: Operator | None
    epilogue: Epilogue | None = None
    stages: list[Operator] = field(default_factory=list)
    copies: bool = False
    """Whether its head must copy, though its result could be a view."""

    @property
    def first(self) -> Operator:
        return self.head or self.stages[0]

    @property
    def takes_stages(self) -> bool:
        return self.head is None or self.head.kind in {*PRODUCTS, *POOLS, Kind.BLOCK_PRODUCT}

    @property
    def image_axes(self) -> int:
        return max((image_axes(stage) or 0 for stage in self.stages), default=0)

    @property
    def needs_whole_rows(self) -> bool:
        return any(stage.kind in ON_ROWS for stage in self.stages)

    @property
    def results(self) -> list[Tensor]:
        made = [self.epilogue.output] if self.epilogue else self.head.outputs if self.head else []
        return [*made, *(stage.outputs[0] for stage in self.stages)]

    @property
    def inputs(self) -> list[Tensor]:
        return [x for operator in (self.head, *self.stages) if operator for x in operator.inputs]


def keeps_bytes(operator: Operator) -> bool:
    """Whether its result is its input's memory under another shape or grid."""
    identity = operator.kind == Kind.LOOK_UP and as_clamp(operator.inputs[1].data) == (0, 255, 0)
    return identity or operator.kind == Kind.RESHAPE


def group_operators(program: Program, style: Style) -> list[Group]:
    groups: list[Group] = []
    readers, producers, made_in = program.readers(), program.producers(), dict[Tensor, int]()
    absorbed, postponed = set[Operator](), dict[Tensor, Operator]()

    def start(group: Group) -> None:
        groups.append(group)
        made_in.update(dict.fromkeys(group.results, len(groups) - 1))

    for operator in program.operators:
        result = operator.outputs[0]
        if operator in absorbed or not result.count:
            continue
        if operator.kind in PRODUCTS | POOLS:
            epilogue = (
                epilogue_of(operator, program, readers, clamps=style.fused) if operator.kind in PRODUCTS else None
            )
            absorbed.update(epilogue.operators if epilogue else ())
            if style.tuned and not _lies_in_workspace(x := operator.inputs[0], program, producers):
                whole = Slice((slice(None),) * len(x.shape))
                start(
                    Group(
                        replace(operator, op=whole, inputs=[x], outputs=[own := replace(x, content=None)]), copies=True
                    )
                )
                operator = replace(operator, inputs=[own, *operator.inputs[1:]])
            start(Group(operator, epilogue))
        elif operator.kind not in _STAGES or keeps_bytes(operator):
            start(Group(operator, copies=not style.fused))
        elif style.fused and operator.kind == Kind.DEQUANTIZE and _only_stages_read(result, program, readers[result]):
            postponed[result] = operator  # each reader does it again, which is cheaper than storing floats
        else:
            stages = _with_conversions(operator, postponed)
            inputs = [x for stage in stages for x in stage.inputs if x in made_in]
            latest = max((made_in[x] for x in inputs), default=None)
            if not style.fused or latest is None or not _can_join(groups[latest], operator):
                latest = len(groups)
                groups.append(Group(None))
            groups[latest].stages += stages
            made_in[result] = latest
    return groups


def _lies_in_workspace(x: Tensor, program: Program, producers: dict[Tensor, Operator]) -> bool:
    """Tuned kernels read past the end of their input, which they must not do to a port or a constant."""
    while x in producers and x not in program.outputs:
        if not keeps_bytes(producers[x]) and producers[x].kind != Kind.SLICE:
            return True
        x = producers[x].inputs[0]
    return False


def _only_stages_read(x: Tensor, program: Program, readers: list[Operator]) -> bool:
    return x not in program.outputs and all(
        each.kind in _STAGES and each.outputs[0].shape == x.shape for each in readers
    )


def _with_conversions(operator: Operator, postponed: dict[Tensor, Operator]) -> list[Operator]:
    own = {x: replace(x) for x in operator.inputs if x in postponed}
    conversions = [replace(postponed[x], outputs=[copy]) for x, copy in own.items()]
    return [*conversions, replace(operator, inputs=[own.get(x, x) for x in operator.inputs])]


def _can_join(group: Group, operator: Operator) -> bool:
    """Threads share a layer of few rows by its channels, so only one of many rows can take a stage on whole rows."""
    shape, head = operator.outputs[0].shape, group.head
    fits = group.takes_stages and group.results[0].shape == shape
    has_bands = head is not None and head.kind == Kind.DENSE and bounds(product(shape[:-1]))[0] >= _MANY_ROWS
    if (axes := image_axes(operator)) and (head is not None or group.image_axes not in (0, axes)):
        return False
    return fits and (operator.kind not in ON_ROWS or head is None or has_bands)
