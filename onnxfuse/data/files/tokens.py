"""Turns texts and pairs of texts into token ids, padded as the tokenizer's configuration says."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from onnxfuse.data.files.batches import Example, Tokens
from onnxfuse.data.files.common import Recipient, named_file, need_extra
from onnxfuse.errors import InputError
from onnxfuse.graph.interface import Port
from onnxfuse.run.values import Array
from onnxfuse.signature.config import find_beside, read_hints, read_json, read_settings
from onnxfuse.signature.inputs import Input

MOST_TOKENS = 512  # where neither the tokenizer nor the model says less
_MOST_SEGMENTS = 16
_MOST_PAIR_CLASSES, _FEWEST_WORDS = 3, 1000
_TOKENIZER = "tokenizer.json"
_CONFIGS = ("special_tokens_map.json", "tokenizer_config.json")  # The later one wins.


def token_input(inputs: Sequence[Input]) -> Input | None:
    tables = (item for item in inputs if item.port.required and _is_table(item))
    candidates = [item for item in tables if item.role.kind in ("index", "data")]
    return max(candidates, key=lambda i: ("input_ids" in i.name, i.role.limit or 0), default=None)


def _is_table(item: Input) -> bool:
    is_whole = item.port.dtype is not None and item.port.dtype.kind in "iu"
    return is_whole and len(item.shape or (0, 0)) == 2 and not item.port.containers


def judges_pairs(recipient: Recipient) -> bool:
    """Whether it gives scores for a row, as a reranker does, where an embedder gives a vector."""

    def holds_scores(port: Port) -> bool:
        if "embed" in port.name.lower() or len(port.shape or ()) > 2:
            return False
        width = (*(port.shape or (None, None)), 1, 1)[1]
        if isinstance(width, int) and not _MOST_PAIR_CLASSES < width < _FEWEST_WORDS:
            return width <= _MOST_PAIR_CLASSES
        return bool(re.search("logit|score|prob", port.name.lower()))

    return any(map(holds_scores, recipient.outputs))


def ranks_pairs(recipient: Recipient) -> bool:
    """Whether it has token types and gives one score, so that it is surely made for pairs."""
    ids = token_input(recipient.inputs)
    has_types = any(_holds_segments(item) for item in recipient.inputs if item is not ids)
    return has_types and any(p.shape and p.shape[1:] in ((), (1,)) for p in recipient.outputs)


def open_tokenizer(text: Path, ids: Input, recipient: Recipient) -> Tokens:
    if named := recipient.options.tokenizer:
        path = Path(named, _TOKENIZER) if Path(named).is_dir() else Path(named)
        encoder = _Encoder(named_file(path, "--tokenizer"), ids, recipient)
    elif beside := find_beside(recipient.home, _TOKENIZER):
        encoder = _Encoder(beside, ids, recipient)
    else:
        raise InputError(
            f"{text} needs a {_TOKENIZER}, and there is none beside the model or one folder up; "
            "name one with --tokenizer, or use --run"
        )
    return Tokens(ids, encoder.can_batch, encoder.feed)


def _setting(group: Any, name: str, default: Any = None) -> Any:
    """tokenizers 0.x gives its settings as a dict, and 1.x as an object."""
    return group.get(name, default) if isinstance(group, dict) else getattr(group, name, default)


def _guarded(call: Callable[[], Any], failure: str) -> Any:
    try:
        return call()
    except BaseException as error:
        # Its errors share no narrower class, and a panic of its Rust code is no Exception.
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise InputError(f"{failure}: {error}") from error


class _Encoder:
    def __init__(self, source: Path, ids: Input, recipient: Recipient) -> None:
        self._source, self._ids, self._home = source, ids, recipient.home
        self._others = others = [item for item in recipient.inputs if item is not ids]
        self._library = need_extra("tokenizers", "text")
        load = partial(self._library.Tokenizer.from_file, str(source))
        tokenizer = _guarded(load, f"{source} is not a {_TOKENIZER}")
        configs = (path for name in _CONFIGS if (path := source.with_name(name)).is_file())
        self._config = {k: v for c in configs for k, v in read_json(c).items() if v is not None}
        self._width = width if isinstance(width := (ids.shape or (None,))[-1], int) else None
        padding = tokenizer.padding
        is_left = self._side("padding_side", padding) == "left" or recipient.options.last_token
        # A length counts from the start of its row.
        self._pads_left = is_left and not any(map(_holds_lengths, others))
        self._pad_type = self._number("pad_token_type_id", _setting(padding, "pad_type_id", 0))
        cut = partial(
            self._unpadded, tokenizer, self._side("truncation_side", tokenizer.truncation)
        )
        self._encode, find_id = _guarded(cut, f"{source} cannot be used")
        self._pad = self._pad_id(find_id, padding)
        masks = (i for i in others if i.role.kind == "mask" and len(i.shape or (0, 0)) == 2)
        self.mask = next(masks, None)
        # A model of onnxruntime-genai only counts a mask's ones, so it cannot skip a row's start.
        only_counts = not self._pads_left or find_beside(self._home, "genai_config.json")
        self.can_batch = self.mask is not None and not (is_left and only_counts)
        known = recipient.masks.get(self.mask.name) if self.mask else None
        self._marks_padding = bool(known and known.hides)

    def _side(self, name: str, group: Any) -> str:
        side = self._config.get(name, _setting(group, "direction", "right"))
        if side not in ("left", "right"):
            config = self._source.with_name(_CONFIGS[-1])
            raise InputError(f"{config}: {name} is {side!r}, and neither left nor right")
        return str(side)

    def _number(self, name: str, default: int) -> int:
        return found if type(found := self._config.get(name)) is int else default

    def _unpadded(self, tokenizer: Any, side: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
        """A function from one text or two to their tokens, and one from a token to its id."""
        # Some tables of positions keep two rows for themselves.
        positions = read_settings(self._home).get("max_position_embeddings", MOST_TOKENS + 2) - 2
        own = _setting(tokenizer.truncation, "max_length", MOST_TOKENS)
        most = self._width or max(min(own, self._number("model_max_length", own), positions), 2)
        if not hasattr(tokenizer, "compile"):
            tokenizer.no_padding()
            tokenizer.enable_truncation(most, direction=side)
            return tokenizer.encode, tokenizer.token_to_id
        ready, cut = tokenizer.compile(), self._library.Truncation(most, direction=side)

        def encode(*texts: str) -> Any:
            return ready.encode(texts if texts[1:] else texts[0], padding=None, truncation=cut)

        return encode, ready.token_to_id

    def _pad_id(self, find_id: Callable[[str], Any], padding: Any) -> int:
        """A decoder often has no token for padding, and takes the one that ends a text."""

        def named(name: str) -> Any:
            token = _setting(self._config.get(name), "content", self._config.get(name))
            return find_id(token) if isinstance(token, str) else None

        of_model = read_hints(self._home, "config.json").get("pad_token_id")
        choices = (named("pad_token"), _setting(padding, "pad_id"), of_model, named("eos_token"))
        limit = self._ids.role.limit or 1 << 31
        return next((each for each in choices if type(each) is int and 0 <= each < limit), 0)

    def feed(self, batch: Sequence[Example]) -> dict[str, Array]:
        rows = [
            _guarded(partial(self._encode, *each.texts), f"{each.origin}: {self._source} fails")
            for each in batch
        ]
        lengths = np.array([len(row.ids) for row in rows])
        width = self._width or max(lengths.max(), 1)
        if lengths.max() > width:
            raise InputError(f"{self._source} adds more tokens than the model's {width}")
        real = (np.arange(width) < lengths[:, None])[:, :: -1 if self._pads_left else 1]
        ids, segments = np.full(real.shape, self._pad), np.full(real.shape, self._pad_type)
        ids[real] = [token for row in rows for token in row.ids]
        segments[real] = [segment for row in rows for segment in row.type_ids]
        values = [(self._ids, ids), *self._companions(real, segments)]
        for item, value in values:
            limit = item.role.limit if value is ids or value is segments else None
            if limit and value.max() >= limit:
                raise InputError(
                    f"{batch[value.max(axis=1).argmax()].origin}: {self._source} gives "
                    f"{'token' if value is ids else 'token type'} {value.max()}, but the model "
                    f"has only {limit}; name its own with --tokenizer"
                )
        return {item.name: np.ascontiguousarray(value, item.port.dtype) for item, value in values}

    def _companions(self, real: Array, segments: Array) -> Iterator[tuple[Input, Array]]:
        for item in self._others:
            if item is self.mask:
                yield item, real != self._marks_padding
            elif _holds_lengths(item):
                yield item, real.sum(axis=1)
            elif item.role.kind == "position" and _is_table(item):
                is_shared = bool(item.shape and item.shape[0] == 1 and len(real) > 1)
                starts = real.argmax(axis=1)[:, None] if not is_shared else np.zeros((1, 1))
                yield item, np.maximum(np.arange(real.shape[1]) - starts, 0)
            elif _holds_segments(item):
                yield item, segments


def _holds_segments(item: Input) -> bool:
    has_few = 0 < (item.role.limit or 0) <= _MOST_SEGMENTS
    return _is_table(item) and ("type" in item.name or has_few)


def _holds_lengths(item: Input) -> bool:
    return item.role.kind == "length" and len(item.shape or ()) == 1
