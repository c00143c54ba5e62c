"""Reads the files in profiles/."""

from __future__ import annotations

import tomllib
from collections.abc import Mapping
from importlib.resources import files
from importlib.resources.abc import Traversable
from typing import Any, TypeAlias

import onnx_ir as ir

from onnxfuse.runtimes.releases import ALWAYS, Release, parse_release

# For each type that has a kernel, its first release. None stands for any of them.
Kernels: TypeAlias = dict[ir.DataType | None, Release]


def profile_file(name: str) -> Traversable:
    return files(__package__).joinpath("profiles", *f"{name}.toml".split("/"))


def read_profile(name: str) -> dict[str, Any]:
    data = tomllib.loads(profile_file(name).read_text(encoding="utf-8"))
    return _overlaid(read_profile(data["extends"]), data) if "extends" in data else data


def _overlaid(base: dict[str, Any], top: dict[str, Any]) -> dict[str, Any]:
    both = (key for key in top if isinstance(base.get(key), dict) and isinstance(top[key], dict))
    return base | top | {key: _overlaid(base[key], top[key]) for key in both}


def kernels_in(row: str | Mapping[str, Mapping[str, str]], opset: int) -> Kernels:
    """A row gives types by opset and release, or just the types that it always had."""
    if isinstance(row, str):
        arrivals = {ALWAYS: row}
    else:
        version = max((each for each in row if int(each) <= opset), key=int, default="")
        arrivals = {parse_release(at): types for at, types in row.get(version, {}).items()}
    found: Kernels = {}
    for release, types in arrivals.items():
        for dtype in (None, *map(ir.DataType.from_short_name, types.split())):
            found.setdefault(dtype, release)
    return found
