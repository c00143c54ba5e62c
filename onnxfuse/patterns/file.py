"""Reads a patterns file, and names the line of any fault in it."""

from __future__ import annotations

import os
import tomllib
from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

from onnxfuse.errors import InputError
from onnxfuse.options import StrPath
from onnxfuse.patterns.custom_op import CustomOp
from onnxfuse.patterns.declaration import DeclarationError, guess
from onnxfuse.patterns.fusion import FusionPattern

_TABLES: dict[str, type[FusionPattern | CustomOp]] = {"pattern": FusionPattern, "op": CustomOp}


def read_patterns(path: StrPath, add: Callable[[FusionPattern | CustomOp], None]) -> None:
    """Pass each declaration to `add`. A DeclarationError from there gets its line too."""
    label = os.fspath(path)
    source, document = _parse(label)

    def fault(cause: object, *keys: str | int, entry: str = "") -> InputError:
        return InputError(f"{label}, line {_line_of(source, keys, entry)}: {cause}")

    for table, entries in document.items():
        if table not in _TABLES:
            advice = guess(table, _TABLES) or "; the file holds [[pattern]] and [[op]] tables"
            raise fault(f"unknown key '{table}'{advice}", table)
        if not isinstance(entries, list) or not all(isinstance(each, dict) for each in entries):
            raise fault(f"write each {table} under [[{table}]], with two brackets", table)
        for index, settings in enumerate(entries):
            try:
                add(_declare(table, settings))
            except DeclarationError as error:
                key = [error.field] if error.field else []
                raise fault(error, table, index, *key, entry=error.entry) from error
    if not any(document.values()):
        raise InputError(f"{label}: the file has no [[pattern]] and no [[op]]")


def _parse(label: str) -> tuple[str, dict[str, Any]]:
    try:
        source = Path(label).read_text(encoding="utf-8-sig")
        return source, tomllib.loads(source)
    except OSError as error:
        raise InputError(f"{label}: cannot read the patterns file: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{label}, line {line}: this is not UTF-8; save it as UTF-8") from error
    except tomllib.TOMLDecodeError as error:
        last = f"at line {source.rstrip().count(chr(10)) + 1}, the end of the file"
        cause = str(error).replace("at end of document", last)
        raise InputError(f"{label}: this is not valid TOML: {cause}") from error


def _declare(table: str, settings: dict[str, Any]) -> FusionPattern | CustomOp:
    keys = [each.name for each in fields(_TABLES[table])]
    for key in settings:
        if key not in keys:
            advice = guess(key, keys) or f"; it takes {', '.join(keys)}"
            raise DeclarationError(f"[[{table}]] has no key '{key}'{advice}", key)
    for key in keys:
        if key not in settings:
            raise DeclarationError(f"this [[{table}]] lacks '{key}'")
    return _TABLES[table](**settings)


def _line_of(source: str, keys: Sequence[str | int], entry: str) -> int:
    """tomllib keeps no positions, so find the shortest start of the file that holds `keys`."""
    lines, start = source.split("\n"), 0
    for end in range(1, len(lines) + 1):
        try:
            reduce(getitem, keys, tomllib.loads("\n".join(lines[:end])))  # type: ignore[arg-type]
        except tomllib.TOMLDecodeError:
            continue  # The cut is within a value of several lines.
        except LookupError:
            start = end
            continue
        quoted = (f'"{entry}"', f"'{entry}'")
        holders = (i for i in range(start, end) if any(each in lines[i] for each in quoted))
        return next(holders, start) + 1
    return len(lines)
