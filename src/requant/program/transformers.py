"""Attention, dynamic quantization and 4-bit blocks in NumPy, for the interpreter."""

import numpy as np

from requant.grid import Array
from requant.program.ops import BLOCK_END_BYTES, Attention


def attend(op: Attention, *operands: Array) -> Array:
    q, k, v = (x.transpose(np.argsort(order)).astype(np.float64) for x, order in zip(operands, op.orders, strict=False))
    k, v = (x.repeat(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = (q @ k.swapaxes(2, 3)).astype(np.float32)
    for step in op.steps:
        if step.rounding is not None:
            scores = step.rounding.round(scores)
        elif step.mask is None:
            scores = scores * np.float32(step.factor)
        elif step.fill is None:
            scores = scores + operands[3 + step.mask]
        else:
            scores = np.where(operands[3 + step.mask] == step.kept, scores, np.float32(step.fill))
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
    weights /= weights.sum(-1, keepdims=True)
    weights = np.nan_to_num(weights) if op.zero_if_all_masked else weights
    return np.asarray((weights if op.rounding is None else op.rounding.round(weights)) @ v).swapaxes(1, 2)


def measure(x: Array) -> Array:
    low, high = np.nanmin(x, initial=0), np.nanmax(x, initial=0)
    scale = (high - low) / np.float32(255) if high > low else np.float32(1)
    return np.array([scale, np.rint(-low / scale).clip(0, 255)], np.float32)


def quantize_measured(x: Array, measured: Array) -> Array:
    return np.asarray(np.rint(x / measured[0]) + measured[1])


def round_blocks(x: Array, size: int) -> Array:
    blocks = x.reshape(*x.shape[:-1], x.shape[-1] // size, size)
    top = np.abs(blocks).max(-1, keepdims=True)
    codes = np.rint(blocks * np.where(top > 0, np.float32(127) / top, 0)).astype(np.int8)
    parts = codes, top / np.float32(127), codes.sum(-1, np.int32, keepdims=True)
    rounded = np.concatenate([part.view(np.uint8) for part in parts], -1)
    return rounded.reshape(*x.shape[:-1], blocks.shape[-2] * (size + BLOCK_END_BYTES))


def block_product(rounded: Array, packed: Array, scales: Array, zeros: Array | int = 8) -> Array:
    outputs, count, half = packed.shape
    blocks = rounded.reshape(*rounded.shape[:-1], count, 2 * half + BLOCK_END_BYTES)
    x = blocks[..., : 2 * half].view(np.int8) * blocks[..., 2 * half : -4].view(np.float32).astype(np.float64)
    codes = np.stack([packed & 15, packed >> 4], -1).reshape(outputs, count, -1).astype(np.float64)
    weights = (codes - np.asarray(zeros)[..., None]) * scales[..., None]
    return np.asarray(np.tensordot(x, weights, ((-2, -1), (1, 2))))
