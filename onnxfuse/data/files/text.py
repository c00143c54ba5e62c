"""Turns a text file, with one example a line, into inputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from onnxfuse.data.case import Case
from onnxfuse.data.files.common import Recipient, in_batches, named_or_beside, need_extra
from onnxfuse.errors import InputError
from onnxfuse.signature.config import read_settings
from onnxfuse.signature.inputs import Input

MOST_BYTES, MOST_LINES = 64 << 20, 100_000
MOST_TOKENS = 512  # where neither the tokenizer nor the model says less
_MOST_SEGMENTS = 16

Line = tuple[int, str]


def find_text(path: Path) -> list[Path]:
    return [path] if path.suffix.lower() == ".txt" and not path.is_dir() else []


def text_cases(path: Path, recipient: Recipient) -> Iterator[Case]:
    lines, required = _read_lines(path), [item for item in recipient.inputs if item.port.required]
    if text := next((i for i in required if i.port.dtype == np.dtype(object)), None):
        shape = (-1, *[1] * (len(text.shape or (1,)) - 1)) if text.shape != () else ()
        for batch in in_batches(lines, text.shape, can_batch=bool(shape)):
            strings = np.array([each for _, each in batch], object).reshape(shape)
            yield _case(path, batch, {text.name: strings})
        return
    tables = [item for item in required if _is_table(item) and not item.is_mask]
    candidates = [item for item in tables if item.role.kind in ("index", "data")]
    if not candidates:
        raise InputError(f"{path} holds text, but the model has no input for strings or token ids")
    ids = max(candidates, key=lambda item: ("input_ids" in item.name, item.role.limit or 0))
    source = named_or_beside(
        recipient.tokenizer, recipient.home, "tokenizer.json", "--tokenizer", path
    )
    encoder = _Encoder(source, ids, recipient)
    for batch in in_batches(lines, ids.shape, can_batch=encoder.mask is not None):
        yield _case(path, batch, encoder.feed(batch, path))


def _case(path: Path, batch: Sequence[Line], feed: dict[str, Any]) -> Case:
    origins = tuple(_label(path, [line]) for line in dict.fromkeys(batch))
    return Case(_label(path, batch), feed, origins=origins)


def _read_lines(path: Path) -> list[Line]:
    try:
        if path.stat().st_size > MOST_BYTES:
            raise InputError(f"{path} is over the limit of {MOST_BYTES >> 20} MB; give a sample")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: this is not UTF-8; save it as UTF-8") from error
    if "\0" in text:
        raise InputError(f"{path} holds NUL characters, as UTF-16 does; save it as UTF-8")
    lines = [(n, line.strip()) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines:
        raise InputError(f"{path} holds no text; it needs one example a line")
    if len(lines) > MOST_LINES:
        raise InputError(f"{path} is over the limit of {MOST_LINES:,} examples; give a sample")
    return lines


def _label(path: Path, batch: Sequence[Line]) -> str:
    first, last = batch[0][0], max(number for number, _ in batch)
    return f"{path}, line {first}" if first == last else f"{path}, lines {first} to {last}"


def _is_table(item: Input) -> bool:
    is_whole = item.port.dtype is not None and item.port.dtype.kind in "iu"
    return is_whole and len(item.shape or (0, 0)) == 2 and not item.port.containers


def _setting(group: Any, name: str, default: int) -> int:
    """tokenizers 0.x gives its settings as a dict, and 1.x as an object."""
    return int(group[name] if isinstance(group, dict) else getattr(group, name, default))


def _unpadded(tokenizers: Any, tokenizer: Any, most: int) -> Callable[[str], Any]:
    """A function from a line to at most that many tokens."""
    if hasattr(tokenizer, "compile"):
        cut = tokenizers.Truncation(most)
        return partial(tokenizer.compile().encode, padding=None, truncation=cut)
    tokenizer.no_padding()
    tokenizer.enable_truncation(most)
    return partial(tokenizer.encode)


class _Encoder:
    def __init__(self, source: Path, ids: Input, recipient: Recipient) -> None:
        others, home = [item for item in recipient.inputs if item is not ids], recipient.home
        tokenizers = need_extra("tokenizers", "text")
        try:
            tokenizer = tokenizers.Tokenizer.from_file(str(source))
        except Exception as error:  # Its errors share no narrower base class.
            raise InputError(f"{source} is not a tokenizer.json: {error}") from error
        self._source, self._ids, self._others = source, ids, others
        self._pad = _setting(tokenizer.padding, "pad_id", 0)
        self._width = width if isinstance(width := (ids.shape or (None,))[-1], int) else None
        # Some tables of positions keep two rows for themselves.
        positions = read_settings(home).get("max_position_embeddings", MOST_TOKENS + 2) - 2
        own = _setting(tokenizer.truncation, "max_length", MOST_TOKENS)
        self._encode = _unpadded(tokenizers, tokenizer, self._width or max(min(own, positions), 2))
        masks = (i for i in others if i.role.kind == "mask" and len(i.shape or (0, 0)) == 2)
        self.mask = next(masks, None)
        known = recipient.masks.get(self.mask.name) if self.mask else None
        self._marks_padding = bool(known and known.hides)

    def feed(self, batch: Sequence[Line], path: Path) -> dict[str, Any]:
        rows = [self._encode(text) for _, text in batch]
        lengths = np.array([len(row.ids) for row in rows])
        real = np.arange(self._width or max(lengths.max(), 1)) < lengths[:, None]
        ids = np.full(real.shape, self._pad)
        ids[real] = [token for row in rows for token in row.ids]
        if (limit := self._ids.role.limit) and ids.max() >= limit:
            raise InputError(
                f"{_label(path, batch)}: {self._source} gives token {ids.max()}, but the model "
                f"has only {limit}; name its own with --tokenizer"
            )
        values = [(self._ids, ids), *self._companions(real)]
        return {item.name: np.ascontiguousarray(value, item.port.dtype) for item, value in values}

    def _companions(self, real: Any) -> Iterator[tuple[Input, Any]]:
        for item in self._others:
            if item is self.mask:
                yield item, real != self._marks_padding
            elif item.role.kind == "length" and len(item.shape or ()) == 1:
                yield item, real.sum(axis=1)
            elif item.role.kind == "position" and _is_table(item):
                rows = 1 if item.shape and item.shape[0] == 1 else len(real)
                yield item, np.tile(np.arange(real.shape[1]), (rows, 1))
            elif _is_table(item) and (
                "type" in item.name or 0 < (item.role.limit or 0) <= _MOST_SEGMENTS
            ):
                yield item, np.zeros(real.shape)
