"""Decides which columns go to which inputs: as `--columns` says, by name, or by what they hold."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from onnxfuse.data.files.common import Recipient
from onnxfuse.data.files.images.reader import image_input
from onnxfuse.data.files.tables.table import Column, Table
from onnxfuse.data.files.tokens import judges_pairs, ranks_pairs, token_input
from onnxfuse.errors import InputError, plural
from onnxfuse.graph.interface import list_names
from onnxfuse.options import ExampleOptions
from onnxfuse.signature.inputs import Input

# Columns with these names tell of an example, and are no part of it.
_IDS = re.compile(r"(.*_)?(id|idx|index|uid|guid|no)|qid\d?|row|#")
_LABELS = re.compile(r"(.*_)?(labels?|target|class|category|score|split)(_(name|text))?|y")
_MAY_BE_A_FEATURE = re.compile(r".+_(class|category|score)")  # as credit_score is
_FOR_CLASSIFIERS = ("text", "text_pair")  # as transformers calls them


@dataclass
class Plan:
    """For each input that the table feeds, its columns."""

    arrays: dict[str, list[Column]] = field(default_factory=dict)
    images: dict[str, Column] = field(default_factory=dict)
    text_input: Input | None = None
    texts: list[Column] = field(default_factory=list)
    are_pairs: bool = False

    @property
    def columns(self) -> dict[str, list[Column]]:
        texts = {self.text_input.name: self.texts} if self.text_input else {}
        return {**self.arrays, **{name: [c] for name, c in self.images.items()}, **texts}


def chosen_columns(options: ExampleOptions) -> tuple[list[str], dict[str, list[str]]]:
    """Of `--columns`, those that are given without an input, and those of each input."""
    free, by_input = list[str](), dict[str, list[str]]()
    for each in options.columns:
        if not isinstance(each, Mapping):
            free.append(str(each))
            continue
        for name, own in each.items():
            by_input.setdefault(name, []).extend([own] if isinstance(own, str) else map(str, own))
    return free, by_input


def holds_strings(item: Input) -> bool:
    return item.port.dtype == np.dtype(object)


def text_input(inputs: Sequence[Input]) -> Input | None:
    strings = (item for item in inputs if item.port.required and holds_strings(item))
    return next(strings, None) or token_input(inputs)


def row_shape(item: Input) -> tuple[int | None, ...] | None:
    """That of one example. A lone fixed axis of numbers holds features, so there is no batch."""
    if item.shape is None:
        return None
    sizes = tuple(dim if isinstance(dim, int) else None for dim in item.shape)
    return (
        sizes if len(sizes) == 1 and (sizes[0] or 1) > 1 and not holds_strings(item) else sizes[1:]
    )


def _takes(item: Input, count: int) -> bool:
    """Whether so many cells can be one example."""
    if (shape := row_shape(item)) is None:
        return True
    fixed = math.prod(size for size in shape if size is not None)
    return (
        count == fixed if None not in shape else shape.count(None) == 1 and not count % (fixed or 1)
    )


def _has_fixed_width(item: Input) -> bool:
    return (shape := row_shape(item)) is not None and None not in shape


def _key(name: str) -> str:
    return re.sub(r"[\s_.-]+", "_", name.strip().casefold())


def plan_columns(table: Table, recipient: Recipient) -> Plan:
    return _Planner(table, recipient).plan()


class _Planner:
    def __init__(self, table: Table, recipient: Recipient) -> None:
        self._table, self._recipient, self._plan = table, recipient, Plan()
        free, self._stated = chosen_columns(recipient.options)
        self._is_chosen = bool(free)
        self._left = list(map(self._column, free)) or list(table.columns)
        self._open = {item.name: item for item in recipient.inputs if not item.port.containers}

    def plan(self) -> Plan:
        for name, stated in self._stated.items():
            if name not in self._open:
                known = list_names(list(self._open))
                raise InputError(f"--columns: the model has no input {name!r}; it has {known}")
            self._give(self._open[name], list(map(self._column, stated)), are_pairs=True)
        for item in list(self._open.values()):
            if columns := self._named_after(item):
                self._give(item, columns)
        self._give_images()
        self._give_texts()
        self._give_numbers()
        if not self._plan.columns:
            raise self._refusal()
        if self._is_chosen and self._left:
            unused = list_names([column.name for column in self._left])
            raise InputError(f"--columns: the model has no input that takes {unused}")
        return self._plan

    def _column(self, name: str) -> Column:
        columns = self._table.columns
        found = [c for c in columns if c.name == name] or [
            c for c in columns if _key(c.name) == _key(name)
        ]
        if len(found) != 1:
            count = plural(len(found), "column") if found else "no column"
            known = list_names([column.name for column in columns])
            raise InputError(f"--columns: {self._table.path} has {count} {name!r}; it has {known}")
        return found[0]

    def _give(self, item: Input, columns: list[Column], *, are_pairs: bool = False) -> None:
        plan, kinds = self._plan, {column.kind for column in columns}
        if kinds == {"image"} and len(columns) == 1 and image_input([item]):
            plan.images[item.name] = columns[0]
        elif kinds == {"text"} and token_input([item]) and not plan.text_input:
            self._give_as_text(item, columns, are_pairs=are_pairs)
        elif (kinds == {"list"} and len(columns) == 1) or _takes(item, len(columns)):
            plan.arrays[item.name] = columns
        else:
            count = plural(len(columns), "column")
            raise InputError(
                f"{self._table.path}: {item.name} is {item.port}, and cannot take {count}"
            )
        self._use(item, columns)

    def _use(self, item: Input, columns: list[Column]) -> None:
        self._open.pop(item.name, None)
        used = set(columns)
        self._left = [column for column in self._left if column not in used]

    def _give_as_text(self, item: Input, columns: list[Column], *, are_pairs: bool) -> None:
        plan = self._plan
        plan.text_input, plan.texts, plan.are_pairs = item, columns, are_pairs and len(columns) > 1
        if plan.are_pairs and len(columns) > 2:
            raise InputError(
                f"{self._table.path} has {len(columns)} columns of text, "
                f"{list_names([c.name for c in columns])}; name one or a pair with --columns"
            )
        self._use(item, columns)

    def _named_after(self, item: Input) -> list[Column]:
        """The column with its name, or those that add a number to it, as x_0 and x_1 do."""
        exact = [column for column in self._left if column.name == item.name]
        own = exact or [column for column in self._left if _key(column.name) == _key(item.name)]
        if len(own) > 1:
            raise InputError(f"{self._table.path} has {len(own)} columns named {item.name}")
        if own and (own[0].kind == "list" or _takes(item, 1)) and own[0].kind != "image":
            is_for_tokens = own[0].kind == "text" and token_input([item])
            return [] if is_for_tokens else own
        numbered = re.compile(re.escape(_key(item.name)) + r"_?\[?(\d+)\]?")
        found = {c: int(m[1]) for c in self._left if (m := numbered.fullmatch(_key(c.name)))}
        is_fed = (
            len(found) > 1 and {c.kind for c in found} == {"number"} and _takes(item, len(found))
        )
        return sorted(found, key=found.__getitem__) if is_fed else []

    def _features(self, kind: str) -> list[Column]:
        """The columns of a kind, without those that are named as labels or ids."""
        found = [column for column in self._left if column.kind == kind]
        return found if self._is_chosen else [each for each in found if not self._tells_of(each)]

    def _tells_of(self, column: Column) -> bool:
        key, columns = _key(column.name), self._table.columns
        is_at_an_end = column is columns[0] or column is columns[-1]
        if column.kind == "number" and not is_at_an_end and _MAY_BE_A_FEATURE.fullmatch(key):
            return False
        return bool(_IDS.fullmatch(key) or _LABELS.fullmatch(key))

    def _give_images(self) -> None:
        found = self._features("image")
        if not found or not (item := image_input(list(self._open.values()))):
            return
        named = [column for column in found if _key(column.name) == _key(item.name)]
        if len(found := named or found) > 1:
            raise InputError(
                f"{self._table.path} has {len(found)} columns of images, "
                f"{list_names([c.name for c in found])}; name one with --columns"
            )
        self._give(item, found)

    def _give_texts(self) -> None:
        plan, table = self._plan, self._table
        item = text_input(list(self._open.values()))
        if plan.text_input or not item or item is not text_input(self._recipient.inputs):
            return
        # Each line of a plain text file is a text, whatever it looks like.
        is_plain = table.path.suffix.lower() == ".txt" and not table.delimiter
        if not (found := self._left if is_plain else self._features("text")):
            return
        if not holds_strings(item):
            are_pairs = judges_pairs(self._recipient)
            self._give_as_text(item, self._likely(found, are_pairs), are_pairs=are_pairs)
        elif plan.arrays:
            return  # Beside inputs that go by name, a column of another name would be a guess.
        elif _takes(item, 1):
            self._give_as_text(item, self._likely(found, False), are_pairs=False)
        elif _takes(item, len(found)):
            self._give(item, found)

    def _likely(self, texts: list[Column], are_pairs: bool) -> list[Column]:
        """Without remarks that few rows have, codes, and the names of classes."""
        if self._is_chosen:
            return texts
        most = max(len(column.sample) for column in texts)
        texts = [column for column in texts if 3 * len(column.sample) > most] or texts
        if len(texts) == 2 and are_pairs and ranks_pairs(self._recipient):
            return texts  # A query may well be one word that repeats.
        named = [column for column in texts if _key(column.name) in _FOR_CLASSIFIERS]
        return (named if are_pairs else []) or list(filter(_is_wording, texts)) or texts

    def _give_numbers(self) -> None:
        is_alone = not self._plan.columns
        wanting = [
            item
            for item in self._open.values()
            if item.port.required and not (holds_strings(item) or item.is_mask)
            if is_alone or (item.role.kind == "data" and _has_fixed_width(item))
        ]
        only = wanting[0] if len(wanting) == 1 else None
        if is_alone and len(lists := self._features("list")) == 1:
            if item := only or token_input(wanting):
                self._give(item, lists)
            return
        features = self._features("number")
        # Beside inputs that have their columns, one that is left over is no sign of anything.
        choices = [features] if is_alone or features[1:] or self._is_chosen else []
        if is_alone:  # A name such as y may belong to a feature after all.
            numbers = (column for column in self._left if column.kind == "number")
            choices.append([column for column in numbers if not _IDS.fullmatch(_key(column.name))])
        for columns in filter(None, choices):
            fitting = [i for i in wanting if _has_fixed_width(i) and _takes(i, len(columns))]
            if len(fitting) == 1:
                self._give(fitting[0], columns)
                return
        if is_alone and only and features and _takes(only, len(features)):
            self._give(only, features)

    def _refusal(self) -> InputError:
        path, left = self._table.path, self._left
        kinds = {column.kind for column in left}
        if "audio" in kinds:
            return InputError(f"{path} names audio, which only your program can prepare; use --run")
        if kinds == {"text"} and not text_input(self._recipient.inputs) and len(left) == 1:
            return InputError(
                f"{path} holds text, but the model has no input for strings or token ids"
            )
        held = [
            f"{plural(len(names), 'column')} of {kind}s ({list_names(names)})"
            for kind in ("number", "text", "image", "list")
            if (names := [column.name for column in left if column.kind == kind])
        ]
        wanted = [f"{i.name} {i.port}" for i in self._recipient.inputs if i.port.required]
        return InputError(
            f"{path} has {' and '.join(held) or 'no usable column'}, and the model takes "
            f"{list_names(wanted)}; say which to use with --columns"
        )


def _is_wording(column: Column) -> bool:
    """Dates and codes are no words, and the names of classes are single words that repeat."""
    cells = [str(cell) for cell in column.sample]
    # Chinese and Japanese have no spaces between words.
    phrases = sum(bool(re.search(r"[^\W\d] \W*[^\W\d]|[^\x00-\u2fff]{4}", c)) for c in cells)
    words = {cell for cell in cells if not re.search(r"[\d@/_]", cell)}
    return 5 * phrases >= len(cells) or 2 * len(words) > len(cells)
