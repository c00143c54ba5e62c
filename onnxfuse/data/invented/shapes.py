"""Chooses a size for every dynamic axis, so that the inputs agree with each other."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from onnxfuse.data.case import Recipe
from onnxfuse.graph.interface import Dim, axis_key
from onnxfuse.run.values import is_float
from onnxfuse.signature.axis_names import has_length_word
from onnxfuse.signature.inputs import Input

Meaning = Literal["batch", "length", "past", "total"]
# Which dimensions get the same size: only those of one name; all of one meaning; or all.
Ties = Literal["name", "meaning", "all"]

TIES: tuple[Ties, ...] = ("name", "meaning", "all")
# What exporters call a dimension -> what configurations call it
_SETTINGS = {
    **dict.fromkeys(["kv_cache_dim", "head_dim", "head_size"], ("head_dim", "head_size", "d_kv")),
    "feature_size": ("num_mel_bins", "feature_size"),
    "hidden_size": ("hidden_size", "d_model", "n_embd"),
    "num_heads": ("num_key_value_heads", "num_attention_heads"),
}
_GUESSED_RANK: dict[Ties, int] = {"name": 2, "meaning": 1, "all": 3}


@dataclass(frozen=True)
class Shapes:
    of: dict[str, tuple[int, ...]]
    dims: dict[str, int]  # by the names that the model declares
    length: int  # of the new tokens or frames
    past: int
    free: dict[str, int]  # the batches and lengths that were ours to choose


@dataclass(frozen=True)
class Fit:
    """What a model is found to accept for one dimension."""

    unit: int = 1
    most: int = 1 << 62

    def nearest(self, size: int) -> int:
        return max(min(-(-size // self.unit), self.most // self.unit), 1) * self.unit


def choose_shapes(
    inputs: list[Input],
    recipe: Recipe,
    ties: Ties,
    size: int | None,
    pinned: Mapping[str, int],
    fits: Mapping[str, Fit],
) -> Shapes:
    """`size` replaces the recipe's short lengths, for a model that needs long or exact ones."""
    axes = {item.name: list(_symbols(item, inputs, ties, pinned)) for item in inputs}
    meanings = _meanings(inputs, axes)
    sizes = dict(pinned)
    counts, free = {"batch": 0, "length": 0}, {}
    for symbol, meaning in meanings.items():
        if meaning in counts and _terms(symbol, meanings) is None:
            if symbol not in sizes:
                wanted = _size(meaning, counts[meaning], recipe, ties, size)
                if long := _long_size(meaning, counts[meaning], recipe, ties):
                    wanted = Fit(size or 1).nearest(long)
                sizes[symbol] = free[symbol] = fits.get(symbol, Fit()).nearest(wanted)
            counts[meaning] += 1
    length = _new_length(inputs, axes, meanings, sizes)
    own_past = _long_size("past", 0, recipe, ties) or recipe.past
    past = _past(meanings, pinned, length, 0 if ties == "all" else own_past)
    for symbol, meaning in meanings.items():
        if meaning in ("past", "total"):
            sizes.setdefault(symbol, past + (length if meaning == "total" else 0))
    for symbol in meanings:
        terms = _terms(symbol, meanings) or []
        sizes.setdefault(symbol, max(sum(n * sizes.get(name, 1) for n, name in terms), 0))
    shapes = {
        name: tuple(dim if isinstance(dim, int) else sizes[dim] for dim in dims)
        for name, dims in axes.items()
    }
    declared = {dim for item in inputs for dim in item.port.shape or ()}
    dims = {name: sizes[name] for name in meanings if name in declared}
    return Shapes(shapes, dims, length, past, free)


def unequal_shapes(
    inputs: list[Input], shapes: Shapes, pinned: Mapping[str, int], step: int | None
) -> Iterator[Shapes]:
    """For each name that axes share, the same shapes with its later axes longer.

    They are longer by `step`, or else twice as long.
    """
    places: dict[str, list[tuple[str, int]]] = {}
    for item in inputs:
        for axis, dim in enumerate(item.port.shape or ()):
            if isinstance(dim, str) and not {dim, axis_key(item.name, axis)} & pinned.keys():
                places.setdefault(dim, []).append((item.name, axis))
    for dim, ((first, first_axis), *later) in places.items():
        size = shapes.of[first][first_axis]
        changed = {name: list(shape) for name, shape in shapes.of.items()}
        for name, axis in later:
            changed[name][axis] = size + (step or size)
        if later:
            yield replace(
                shapes, of={name: tuple(s) for name, s in changed.items()}, dims={dim: size}
            )


def _symbols(
    item: Input, inputs: list[Input], ties: Ties, pinned: Mapping[str, int]
) -> Iterator[int | str]:
    shape: tuple[Dim, ...] = item.shape if item.shape is not None else (None,) * _GUESSED_RANK[ties]
    for axis, dim in enumerate(shape):
        # What the first weights ask for may hold in one branch only, so a size that is set wins.
        declared = item.port.shape[axis] if item.port.shape else None
        if axis_key(item.name, axis) in pinned and not isinstance(declared, int):
            yield pinned[axis_key(item.name, axis)]
        elif isinstance(dim, int):
            yield pinned.get(declared, dim) if isinstance(declared, str) else dim
        elif axis == item.cache_axis:
            yield dim if dim and not _also_sizes_tokens(dim, inputs) else "(past)"
        elif _spans_the_cache(item, axis, inputs):
            yield dim if dim and not _also_sizes_tokens(dim, inputs) else "(total)"
        else:
            yield dim or f"(axis {axis})"


def _also_sizes_tokens(dim: str, inputs: list[Input]) -> bool:
    """Loose exports give one name to the new tokens, the cache, and the mask over both."""
    return any(item.role.kind == "index" and dim in (item.shape or ()) for item in inputs)


def _spans_the_cache(item: Input, axis: int, inputs: list[Input]) -> bool:
    if not (item.is_mask and item.shape and axis == len(item.shape) - 1 and axis > 0):
        return False
    if not any(other.cache_axis for other in inputs):
        return False
    # A mask over an encoder's states shares its length with them.
    return item.shape[axis] is None or not any(
        item.shape[axis] in (other.shape or ())
        for other in inputs
        if other.port.dtype is not None and is_float(other.port.dtype)
        if not other.is_mask and not other.cache_axis
    )


def _meanings(inputs: list[Input], axes: Mapping[str, list[int | str]]) -> dict[str, Meaning]:
    meanings: dict[str, Meaning] = {}
    # The batch need not come first: a recurrent layer reads [time, batch, features].
    batches = {dim for dims in axes.values() for dim in dims if "batch" in str(dim).lower()}
    batches.update(dim for i in inputs if i.role.kind == "length" for dim in axes[i.name][:1])
    for item in inputs:
        batch_is_first = not any(isinstance(d, str) and d in batches for d in axes[item.name])
        for axis, symbol in enumerate(axes[item.name]):
            if isinstance(symbol, int) or symbol in meanings:
                continue
            name = symbol.lower()
            if _spans_the_cache(item, axis, inputs):
                meanings[symbol] = "total"
            elif axis == item.cache_axis or ("past" in name and "+" not in name):
                meanings[symbol] = "past"
            elif symbol in batches or (
                axis == 0 and batch_is_first and not (has_length_word(name) or "sample" in name)
            ):
                meanings[symbol] = "batch"
            else:
                meanings[symbol] = "length"
    return meanings


def _size(meaning: str, earlier: int, recipe: Recipe, ties: Ties, size: int | None) -> int:
    """The size of a dimension, when `earlier` others of its meaning already have one."""
    if ties == "all":
        return size or recipe.length
    distinct = earlier if ties == "name" else 0
    if meaning == "batch":
        return recipe.batch + distinct % 3
    if size is None:
        return recipe.length + 2 * (distinct % 4)
    # Whole multiples keep the divisibility that made the model accept `size`.
    return size * (1 + (distinct + recipe.turn) % 2) if ties == "name" else size


def _long_size(meaning: str, earlier: int, recipe: Recipe, ties: Ties) -> int | None:
    if recipe.long is None:
        return None
    which, size = recipe.long
    if isinstance(which, str):
        return size if meaning == which else None
    is_tied = ties == "all" or (ties == "meaning" and meaning == "length")
    return size if is_tied or (meaning, earlier) == ("length", which) else None


def _terms(symbol: str, meanings: Mapping[str, Meaning]) -> list[tuple[int, str]] | None:
    """A name such as "2*n + 1" as (factor, dimension) pairs, if it is a sum of known ones."""
    terms = []
    for term in symbol.replace(" ", "").replace("-", "+-").split("+"):
        parts = re.fullmatch(r"(-?)(\d*)\*?([A-Za-z_]\w*)?", term)
        if not parts or parts[3] == symbol or (parts[3] and parts[3] not in meanings):
            return None
        terms.append((int(parts[1] + (parts[2] or "1")), parts[3] or ""))
    return terms


def _new_length(
    inputs: list[Input],
    axes: Mapping[str, list[int | str]],
    meanings: Mapping[str, Meaning],
    sizes: Mapping[str, int],
) -> int:
    """The length of the main input: the token ids if there are any, or else the first signal."""
    plain = [item for item in inputs if not item.cache_axis and len(axes[item.name]) >= 2]
    plain.sort(key=lambda item: (item.is_mask, item.role.kind != "index"))
    if not plain:
        return 1
    dims = axes[plain[0].name]
    for dim in dims:
        if isinstance(dim, str) and meanings[dim] == "length" and dim in sizes:
            return sizes[dim]
    return next((dim for dim in (dims[1], dims[0]) if isinstance(dim, int)), 1)


def _past(meanings: Mapping[str, Meaning], pinned: Mapping[str, int], length: int, own: int) -> int:
    if "past" not in meanings.values():
        return 0
    given = {meaning: pinned[symbol] for symbol, meaning in meanings.items() if symbol in pinned}
    return given.get("past", max(given["total"] - length, 0) if "total" in given else own)


def configured_dims(settings: dict[str, int], inputs: list[Input]) -> dict[str, int]:
    """Sizes for the dimensions that the graph leaves open, and the configuration does not."""
    dims = {}
    for item in inputs:
        for axis, dim in enumerate(item.shape or ()):
            if isinstance(dim, int) or axis == item.cache_axis:
                continue
            is_head = item.cache_axis and axis == len(item.shape or ()) - 1 == 3
            name = "head_dim" if is_head else dim or ""
            is_length = "length" in name or "batch" in name
            for key in () if is_length else _SETTINGS.get(name, (name,)):
                if key in settings:
                    dims[dim or axis_key(item.name, axis)] = settings[key]
                    break
    return dims
