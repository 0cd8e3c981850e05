"""Limits far above real models, so that a damaged or hostile file is refused before it takes the machine."""

import math
from collections.abc import Iterable

from requant.support.errors import InputError

MOST_NODES = 1_000_000
MOST_NESTING = 24
MOST_ELEMENTS = 2**34


def check_node_count(count: int) -> None:
    if count > MOST_NODES:
        raise InputError(f"the model has over {MOST_NODES:,} nodes, counting those of its functions", "split it")


def check_nesting(depth: int) -> None:
    if depth > MOST_NESTING:
        raise InputError(f"the model nests graphs or functions over {MOST_NESTING} deep", "flatten its control flow")


def check_size(name: str, sizes: Iterable[int], most: int = MOST_ELEMENTS) -> None:
    if (count := math.prod(sizes)) > most:
        message = f"`{name}` is declared with {count:,} elements, and the limit is {most:,}"
        raise InputError(message, "check the shapes that the model was exported with")
