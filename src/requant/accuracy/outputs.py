"""Read a model's outputs as class scores, token scores or embeddings."""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from requant.decoders.roles import Roles, TokenInputs
from requant.execution.executable import Outputs
from requant.execution.session import Feed
from requant.graph.nodes import name_of
from requant.grid import Array
from requant.support.errors import InputError

_TINY = 1e-6


@dataclass(frozen=True)
class Run:
    """One model on one sample."""

    inputs: Feed
    outputs: Outputs
    reference: Outputs
    """The first model's outputs."""
    labels: Array | None = None
    """One for each row of the batch."""
    tokens: TokenInputs = TokenInputs()
    fed_back: frozenset[str] = frozenset()
    """The outputs that are caches or states. They are no answers of the model."""

    def only(self, name: str) -> "Run":
        """As if the models had this output alone."""
        return replace(self, outputs={name: self.outputs[name]}, reference={name: self.reference[name]})

    def main(self, metric: str) -> tuple[Array, Array]:
        """The main output, of the reference and of the model."""
        name = main_name(self.reference)
        want, got = self.reference[name], self.outputs[name]
        if want.dtype.kind not in "fiub" or not want.size:
            raise InputError(f"`{metric}` needs numbers, and `{name}` holds none", "give `--metric module:function`")
        if want.shape != got.shape:
            message = f"`{name}` is {list(got.shape)}, and {list(want.shape)} in the first model"
            raise InputError(message, f"`{metric}` compares outputs of one shape")
        return want, got


def fed_back_outputs(model: ir.Model) -> frozenset[str]:
    roles = Roles(model)
    places = [*(cache.place for cache in roles.caches), *roles.states.values()]
    return frozenset(name_of(model.graph.outputs[place]) for place in places)


def main_name(outputs: Outputs) -> str:
    """The first float output, or else the first."""
    return next((name for name, array in outputs.items() if array.dtype.kind == "f"), next(iter(outputs)))


def token_ids(inputs: Feed, names: TokenInputs, output: Array) -> Array | None:
    """The input that has a token for each row of scores."""
    ids = inputs.get(names.ids)
    fits = ids is not None and ids.dtype.kind in "iu" and output.ndim == 3 and ids.shape == output.shape[:2]
    return ids if fits else None


def token_mask(inputs: Feed, names: TokenInputs, output: Array) -> Array | None:
    """Which tokens are no padding, if the output has a vector for each token. A mask may cover a cache too."""
    mask = inputs.get(names.mask)
    fits = mask is not None and (output.ndim, mask.ndim) == (3, 2) and len(mask) == len(output)
    if mask is not None and fits and (past := mask.shape[1] - output.shape[1]) >= 0:
        return np.asarray(mask[:, past:] > 0)
    return None if token_ids(inputs, names, output) is None else np.ones(output.shape[:2], bool)


def class_scores(output: Array) -> Array:
    """As rows, places and classes. Images have their classes on axis 1, unless the last axis is the only short one."""
    if output.ndim < 2:
        return output.reshape(1, 1, -1)
    if output.ndim > 3 and output.shape[1] > 1 and not output.shape[-1] < output.shape[1] == output.shape[2]:
        output = np.moveaxis(output, 1, -1)
    while output.ndim > 2 and output.shape[-1] == 1:
        output = output[..., 0]
    return output.reshape(len(output), -1, output.shape[-1])


def holds_classes(output: Array) -> bool:
    """Whether the model has picked the class itself. Bytes with many columns are the codes of scores."""
    return output.dtype.kind != "f" and not (output.itemsize == 1 and output.ndim > 1 and output.shape[-1] > 1)


def are_probabilities(scores: Array) -> bool:
    """Rounding to 8 bits takes much from a sum over many classes."""
    sums = scores.sum(-1, dtype=np.float64)
    return bool(scores.size and scores.min() >= 0 and sums.max() < 1.1 and sums.mean() > 0.3)


def with_both_classes(scores: Array, like: Array) -> Array:
    """A single score is that of the second of two classes."""
    if scores.shape[-1] != 1:
        return scores
    is_share = like.min() >= 0 and like.max() <= 1
    return np.concatenate([1 - scores if is_share else np.zeros_like(scores), scores], -1)


def log_probabilities(scores: Array, *, normalized: bool) -> Array:
    logits = np.nan_to_num(scores.astype(np.float32), nan=0.0, posinf=1e30, neginf=-1e30)
    logits = np.log(logits.clip(_TINY)) if normalized else logits
    logits = logits - logits.max(-1, keepdims=True)
    return np.asarray(logits - np.log(np.exp(logits).sum(-1, keepdims=True, dtype=np.float64)).astype(np.float32))


def divergences(want: Array, got: Array) -> Array:
    """Kullback-Leibler, in nats, for each row and place of these class scores."""
    want, got = with_both_classes(want, want), with_both_classes(got, want)
    theirs, ours = (log_probabilities(each, normalized=are_probabilities(want)) for each in (want, got))
    return np.asarray((np.exp(theirs) * (theirs - ours)).sum(-1, dtype=np.float64)).clip(0)
