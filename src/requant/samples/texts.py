"""A file of texts as samples: each line goes through the model's tokenizer."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import onnx_ir as ir

from requant.decoders.feeding import Decoder
from requant.decoders.roles import WIDE_INTEGERS, Roles
from requant.execution.ort import load_reference
from requant.execution.session import Feed, Session, require
from requant.graph.interface import fed_inputs
from requant.graph.nodes import dims, name_of, rank, sizes_of
from requant.grid import Array
from requant.samples.repository import read_settings
from requant.support.errors import InputError

_USUAL_LENGTH, _LONGEST = 128, 512
_MOST_STEPS = 32
"""A step's sample holds a whole cache, so only the first texts get one."""
_CUT_AT_THE_END = {"direction": "Right", "strategy": "LongestFirst", "stride": 0}
_REMEDY = "give its samples as an .npz"


class _TokenizerSettings(msgspec.Struct):
    model_max_length: float | None = None


@dataclass(frozen=True)
class TextFile:
    path: Path
    tokenizer: Path

    def feeds(self, model: ir.Model) -> Iterator[Feed]:
        """One for each text. A decoder gets a prompt, and a step on the cache that the prompt gave."""
        roles, decoder = Roles(model), Decoder.of(model)
        ids = next((value for value in fed_inputs(model) if value.name == roles.token_inputs.ids), None)
        if ids is None or rank(ids) != 2 or ids.dtype not in WIDE_INTEGERS:
            raise InputError(f"{self.path} holds text, and the model has no input of token ids", _REMEDY)
        batch, length = sizes_of(ids)
        texts, pad = self._tokenized(length)
        if decoder is not None:
            yield from _decoder_feeds(model, decoder, texts)
            return
        for start in range(0, len(texts), batch or 1):
            rows = [texts[(start + row) % len(texts)] for row in range(batch or 1)]
            yield _encoder_feed(model, roles, ids, rows, length or max(map(len, rows)), pad)

    def _lines(self) -> list[str]:
        try:
            text = self.path.read_text(encoding="utf-8-sig")
        except OSError as error:
            raise InputError(f"cannot read the samples {self.path}: {error.strerror}", "check the path") from error
        except UnicodeDecodeError as error:
            raise InputError(f"{self.path} is not UTF-8 text", "save it as UTF-8") from error
        if "\0" in text:
            raise InputError(f"{self.path} is not UTF-8 text", "save it as UTF-8")
        return [line.strip() for line in text.split("\n") if line.strip()]

    def _tokenized(self, length: int | None) -> tuple[list[list[int]], int]:
        """The ids of each text, and the one that pads."""
        library, settings = require("tokenizers", "text"), read_settings(self.tokenizer, dict[str, Any])
        try:
            longest = length or (settings.get("truncation") or {}).get("max_length") or self._longest()
            pad = int((settings.get("padding") or {}).get("pad_id", 0))
            # Releases of the library set these in different ways, but all read them from the file.
            settings |= {"padding": None, "truncation": {"max_length": longest, **_CUT_AT_THE_END}}
            tokenizer = library.Tokenizer.from_str(json.dumps(settings))
            encode = (tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer).encode
        except Exception as error:  # the library raises the base class
            remedy = "copy it from the model's repository again"
            raise InputError(f"cannot read the tokenizer {self.tokenizer}: {error}", remedy) from error
        if not (texts := [ids for line in self._lines() if (ids := encode(line).ids)]):
            raise InputError(f"{self.path} holds no text", "write one text on each line")
        return texts, pad

    def _longest(self) -> int:
        path = self.tokenizer.with_name("tokenizer_config.json")
        stated = read_settings(path, _TokenizerSettings).model_max_length if path.is_file() else None
        return int(min(stated or _USUAL_LENGTH, _LONGEST))


def _typed(value: ir.Value, array: Array) -> Array:
    assert value.dtype is not None
    return np.ascontiguousarray(array, value.dtype.numpy())


def _encoder_feed(model: ir.Model, roles: Roles, ids: ir.Value, rows: list[list[int]], length: int, pad: int) -> Feed:
    tokens = np.array([row + [pad] * (length - len(row)) for row in rows])
    seen = np.arange(length) < np.array([[len(row)] for row in rows])
    masks = {roles.token_inputs.mask, *map(name_of, (*roles.binary_masks, *roles.pooling_masks))}
    feed = {}
    for value in fed_inputs(model):
        if value is ids:
            array = tokens
        elif rank(value) == 2 and value.name in masks:
            array = seen
        elif rank(value) == 2 and value in roles.positions:
            array = np.broadcast_to(np.arange(length), tokens.shape)
        elif rank(value) == 1 and value in roles.lengths:
            array = seen.sum(1)
        elif rank(value) == 2 and value.dtype in WIDE_INTEGERS:  # token types: all belong to the first sentence
            array = np.zeros_like(tokens)
        else:
            raise InputError(f"a text does not give the input `{value.name}`", _REMEDY)
        feed[name_of(value)] = _typed(value, array)
    return feed


def _decoder_feeds(model: ir.Model, decoder: Decoder, texts: list[list[int]]) -> Iterator[Feed]:
    blank = _blank_feed(model, decoder)
    session: Session = load_reference(model)

    def feed(tokens: list[int], caches: Feed) -> Feed:
        shapes = decoder.shapes(blank, decoder.lengths({**blank, **caches})[0], len(tokens))
        sized = {name: np.zeros(shape, blank[name].dtype) for name, shape in shapes.items()}
        given = {**sized, **caches, name_of(decoder.tokens): _typed(decoder.tokens, np.array([tokens]))}
        return decoder.attending(decoder.placed(given))

    for number, tokens in enumerate(texts):
        if number >= _MOST_STEPS or len(tokens) < 2:
            yield feed(tokens, {})
            continue
        yield (prompt := feed(tokens[:-1], {}))
        yield feed(tokens[-1:], decoder.fed_back(prompt, session(prompt)))


def _blank_feed(model: ir.Model, decoder: Decoder) -> Feed:
    """One token, and no past."""
    known, feed = {decoder.tokens, *decoder.axes, *decoder.masks, *decoder.positions, *decoder.flags}, {}
    for value in fed_inputs(model):
        sizes, time = dims(value) or [], decoder.axes.get(value)
        if value not in known:
            raise InputError(f"a text does not give the input `{value.name}`", _REMEDY)
        lengths = sizes[1:] if value is decoder.tokens else [] if time is None else [sizes[time]]
        if any(size is not None for size in lengths) or (value is decoder.tokens and sizes[0] not in (None, 1)):
            raise InputError(f"`{value.name}` has the fixed shape {value.shape}, and texts differ in length", _REMEDY)
        if time is not None and None in (size for axis, size in enumerate(sizes) if axis not in (0, time)):
            raise InputError(f"the model does not state the width of its cache `{value.name}`", _REMEDY)
        feed[name_of(value)] = _typed(
            value, np.zeros([int(n != time) if s is None else s for n, s in enumerate(sizes)])
        )
    return feed
