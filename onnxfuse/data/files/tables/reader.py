"""Turns the rows of a table into inputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from onnxfuse.data.case import Case
from onnxfuse.data.files.batches import Example, batched_cases
from onnxfuse.data.files.common import Recipient
from onnxfuse.data.files.images.reader import ImageReader
from onnxfuse.data.files.tables.columns import (
    Plan,
    chosen_columns,
    holds_strings,
    plan_columns,
    row_shape,
    text_input,
)
from onnxfuse.data.files.tables.numbers import decimal_mark, read_number
from onnxfuse.data.files.tables.parsing import read_table
from onnxfuse.data.files.tables.table import Column, Table, as_list
from onnxfuse.data.files.tokens import judges_pairs, open_tokenizer
from onnxfuse.errors import InputError, plural
from onnxfuse.graph.interface import dtype_name, list_names
from onnxfuse.run.values import Array, is_float
from onnxfuse.signature.inputs import Input

_SHOWN = 40  # characters of a cell
_EXACT_BELOW = 2**53  # Larger whole numbers do not survive a float.


def table_cases(path: Path, recipient: Recipient) -> Iterator[Case]:
    free, stated = chosen_columns(recipient.options)
    names = {*recipient.ports, *free, *(name for own in stated.values() for name in own)}
    table = read_table(path, names, for_text=text_input(recipient.inputs) is not None)
    plan = plan_columns(table, recipient)
    item, tokens = plan.text_input, None
    if item and not holds_strings(item):
        _refuse_stray_pairs(table, recipient)
        tokens = open_tokenizer(path, item, recipient)
    rows = _Rows(table, plan, recipient)
    cases = batched_cases(rows.examples(), recipient.inputs, tokens)
    required = [name for name, port in recipient.ports.items() if port.required]
    for case in cases:
        lacking = [name for name in required if name not in case.feed] if table.delimiter else []
        told = f" {path} has no column for {list_names(lacking)}, so that was invented."
        yield replace(case, note=(rows.note + told * bool(lacking)).strip())


def _refuse_stray_pairs(table: Table, recipient: Recipient) -> None:
    if table.path.suffix.lower() == ".txt" and not table.delimiter and judges_pairs(recipient):
        rows = zip(table.lines, table.columns[0].cells, strict=True)
        if line := next((line for line, text in rows if "\t" in text), None):
            raise InputError(
                f"{table.path}, line {line} holds a tab, as a pair of texts does, but most lines "
                "hold none; give only pairs or only single texts"
            )


class _Rows:
    def __init__(self, table: Table, plan: Plan, recipient: Recipient) -> None:
        self._table, self._plan = table, plan
        self._items = items = {item.name: item for item in recipient.inputs}
        self._images = {
            column: ImageReader(table.path, len(table.lines), items[name], recipient)
            for name, column in plan.images.items()
        }
        self._texts = [plan.texts] if plan.are_pairs else [[each] for each in plan.texts] or [[]]
        numeric = {
            name: own
            for name, own in plan.arrays.items()
            if not holds_strings(items[name]) and (own[1:] or own[0].kind != "list")
        }
        marks = {column: decimal_mark(column.cells) for own in numeric.values() for column in own}
        usual = next(filter(None, marks.values()), None)
        self._numbers = {
            name: np.stack([self._read_numbers(c, items[name], marks[c] or usual) for c in own], 1)
            for name, own in numeric.items()
        }
        self._kept = [
            (row, texts)
            for row in range(len(table.lines))
            for texts in self._texts
            if all(column.cells[row] not in ("", None) for column in (*texts, *self._images))
        ]
        if not self._kept:
            raise InputError(f"{table.path} has no row in which every text and image is given")
        self.note = self._note()

    def _note(self) -> str:
        """Says how the columns were taken, where there was a choice."""
        table, plan = self._table, self._plan
        uses = [
            f"{list_names([column.name for column in own])} for {name}"
            for name, own in plan.columns.items()
            if [column.name for column in own] != [name]
        ]
        if len(plan.texts) > 1:
            uses[-1] += ", as pairs" if plan.are_pairs else ", as single texts"
        told = [f"The columns read from {table.path} are {'; '.join(uses)}."]
        empty = len(table.lines) * len(self._texts) - len(self._kept)
        skipped = [f"{table.path} has {plural(empty, 'example')} with an empty cell, left out."]
        return " ".join(told * bool(uses and table.columns[1:]) + skipped * bool(empty))

    def examples(self) -> Iterator[Example]:
        plan = self._plan
        for row, columns in self._kept:
            arrays = {n: self._array(self._items[n], own, row) for n, own in plan.arrays.items()}
            for column, reader in self._images.items():
                arrays |= reader.arrays(self._read(column, row, self._find_image))
            texts = tuple(self._read(column, row, _as_text) for column in columns)
            if plan.text_input and holds_strings(plan.text_input):
                arrays[plan.text_input.name] = _shaped(np.array(texts, object), plan.text_input)
            yield Example(str(self._table.path), arrays, self._table.lines[row], texts)

    def _read(self, column: Column, row: int, convert: Callable[[Any], Any]) -> Any:
        try:
            return convert(cell := column.cells[row])
        except ValueError as error:
            shown = text if len(text := repr(cell)) <= _SHOWN else f"{text[:_SHOWN]}..."
            place = f"{self._table.path}, line {self._table.lines[row]}, column {column.name}"
            raise InputError(f"{place}: {shown} {error}") from error

    def _find_image(self, cell: Any) -> Path:
        names = dict.fromkeys((str(cell), str(cell).replace("\\", "/")))
        for path in (home / name for home in (self._table.path.parent, Path()) for name in names):
            try:
                if path.is_file():
                    return path
            except OSError as error:
                raise ValueError(f"cannot be opened: {error.strerror}") from error
        raise ValueError("is no file, from the table's folder or from the current one")

    def _array(self, item: Input, columns: Sequence[Column], row: int) -> Array:
        if item.name in self._numbers:
            return _shaped(self._numbers[item.name][row], item)
        if len(columns) == 1 and columns[0].kind == "list":
            found: Array = self._read(columns[0], row, lambda cell: _from_list(cell, item))
            return found
        return _shaped(np.array([self._read(c, row, _as_text) for c in columns], object), item)

    def _read_numbers(self, column: Column, item: Input, mark: str | None) -> Array:
        # Where semicolons part the cells, a point may just as well group thousands.
        usual = mark or ("." if self._table.delimiter != ";" else None)
        if usual == ".":
            # Plain numbers are read at once. Only other spellings and faults need a look at each.
            with suppress(ValueError, TypeError, OverflowError):
                plain = np.array(column.cells, float)
                if plain.ndim == 1 and not (np.abs(plain) >= _EXACT_BELOW).any():
                    return _as_type(plain, item)

        def read(cell: Any) -> Array:
            number = read_number(cell, mark if "," in str(cell) else usual)
            is_whole = number.is_finite() and number == number.to_integral_value()
            return _as_type(np.array(int(number) if is_whole else float(number)), item)

        return np.array([self._read(column, row, read) for row in range(len(column.cells))])


def _as_text(cell: Any) -> str:
    if isinstance(cell, list | dict):
        raise ValueError("is not a text")
    return "" if cell is None else str(cell)


def _from_list(cell: Any, item: Input) -> Array:
    if (values := as_list(cell)) is None:
        raise ValueError("is not a list")
    try:
        array = np.array(values, str if holds_strings(item) else None)
        array = (
            array.astype(object if holds_strings(item) else float)
            if array.dtype.kind in "OU"
            else array
        )
    except (ValueError, TypeError, OverflowError) as error:
        raise ValueError("is not an array of numbers with rows of one length") from error
    shape = row_shape(item)
    if shape is not None and array.ndim == len(shape) + 1 and len(array) == 1:
        array = array[0, ...]  # It was saved with its batch.
    if shape is not None and array.ndim != len(shape) and array.ndim == 1:
        array = _shaped(array, item)
    if shape is not None and not replace(item.port, shape=shape).fits(array.shape):
        raise ValueError(f"has the shape {list(array.shape)}, and {item.name} is {item.port}")
    return array if holds_strings(item) else _as_type(array, item)


def _as_type(array: Array, item: Input) -> Array:
    dtype = np.dtype(item.port.dtype or np.float32)
    try:
        with np.errstate(all="ignore"):
            cast, wide = array.astype(dtype), array.astype(float)
        kept = np.isfinite(cast) == np.isfinite(wide) if is_float(dtype) else cast == array
    except OverflowError:
        kept = np.False_
    if not np.all(kept):
        raise ValueError(f"does not fit {item.name}, which is {dtype_name(dtype)}")
    return cast


def _shaped(cells: Array, item: Input) -> Array:
    if (shape := row_shape(item)) is None:
        return cells[0, ...] if holds_strings(item) and len(cells) == 1 else cells
    try:
        return cells.reshape([-1 if size is None else size for size in shape])
    except ValueError as error:
        raise ValueError(f"has {len(cells)} values, and {item.name} is {item.port}") from error
