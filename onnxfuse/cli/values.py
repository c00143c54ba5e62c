"""The text of a flag as the value that the library takes. Each raises ValueError with the cause."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Sequence
from decimal import Decimal

SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def amount(text: str) -> float:
    number = _number(text)
    if number < 0:
        raise ValueError(f"{text!r} is negative")
    return number


def positive(text: str) -> float:
    number = _number(text)
    if number <= 0:
        raise ValueError(f"{text!r} is not above zero")
    return number


def byte_count(text: str) -> int:
    match = SIZE.fullmatch(text.strip())
    if not match:
        raise ValueError(f"{text!r} is not a size such as 50MB, 1.5GB or 512KiB")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(Decimal(number) * (1024 if binary else 1000) ** power)


def names(texts: Sequence[str]) -> list[str]:
    found = [name.strip() for text in texts for name in text.split(",")]
    if "" in found:
        raise ValueError("a name is empty")
    return list(dict.fromkeys(found))


def columns(texts: Sequence[str]) -> list[str | dict[str, list[str]]]:
    found: list[str | dict[str, list[str]]] = []
    for name, _, listed in (text.rpartition("=") for text in texts):
        found += [{name.strip(): names([listed])}] if name else names([listed])
    return found


def fraction(text: str) -> float:
    above, *below = text.split("/", 1)
    return positive(above) / math.prod(map(positive, below))


def numbers(text: str) -> list[float]:
    return [_number(each) for each in text.split(",")]


def sides(text: str) -> list[int]:
    found = [_count(each) for each in re.split("[x,]", text.lower())]
    if len(found) > 2 or 0 in found:
        raise ValueError(f"{text!r} is not a size such as 224 or 48x320")
    return found


def lengths(texts: Sequence[str]) -> dict[str, int]:
    return {name: _count(value) for name, value in (_pair(text, "NAME=N") for text in texts)}


def shapes(texts: Sequence[str]) -> dict[str, list[int | str]]:
    found = {}
    for name, value in _table(texts, "NAME=1,3,320,320").items():
        value = value.removeprefix("[").removesuffix("]")
        dims = value.split("x" if re.fullmatch(r"[-\dx]+", value) and value != "x" else ",")
        found[name] = [int(d) if re.fullmatch(r"\s*-?\d+\s*", d) else d.strip() for d in dims]
    return found


def renames(texts: Sequence[str]) -> dict[str, str]:
    return _table(texts, "OLD=NEW")


def types(texts: Sequence[str]) -> dict[str, str]:
    return {name: value.lower() for name, value in _table(texts, "NAME=TYPE").items()}


def kinds(texts: Sequence[str]) -> dict[str, str]:
    return _table(texts, "NAME=KIND")


def _table(texts: Sequence[str], form: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for name, value in (map(str.strip, _pair(text, form)) for text in texts):
        if found.setdefault(name, value) != value:
            raise ValueError(f"{name!r} is given both {found[name]!r} and {value!r}")
    return found


def requirements(texts: Sequence[str]) -> dict[str, int]:
    return lengths([text if "=" in text else f"{text}=1" for text in texts])


def ranges(texts: Sequence[str]) -> dict[str, tuple[float, float]]:
    found = {}
    for text in texts:
        name, value = _pair(text, "NAME=LO:HI")
        if value.count(":") != 1:
            raise ValueError(f"{text!r} is not of the form NAME=LO:HI")
        low, high = map(_number, value.split(":"))
        if low > high:
            raise ValueError(f"{text!r} ends below its start")
        found[name] = (low, high)
    return found


def tolerances(texts: Sequence[str]) -> float | dict[str, float] | None:
    pairs = [_pair(text, "NAME=X") if "=" in text else ("*", text) for text in texts]
    found = {name: amount(value) for name, value in pairs}
    return found if found.keys() - {"*"} else found.get("*")


def _pair(text: str, form: str) -> tuple[str, str]:
    name, _, value = text.rpartition("=")  # a name may hold "=", and a number cannot
    if not name:
        raise ValueError(f"{text!r} is not of the form {form}")
    return name, value


def _number(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"{text!r} is not a finite number")
    return number


def _count(text: str) -> int:
    if not text.strip().isdecimal():
        raise ValueError(f"{text!r} is not a whole number of 0 or more")
    return int(text)


def is_folder(name: str) -> bool:
    return os.path.isdir(name)  # noqa: PTH112  Path.is_dir raises on a name that is too long.
