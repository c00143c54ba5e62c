"""Adapts arrays as people save them to a model: their names, their types and their rows.

What fits already is left as it is. So is what cannot be made to fit, for the check to refuse.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from onnxfuse.data.case import Case
from onnxfuse.data.files.arrays import UNNAMED
from onnxfuse.data.files.common import MOST_EXAMPLES
from onnxfuse.errors import InputError
from onnxfuse.graph.interface import Port, dtype_name, list_names
from onnxfuse.run.values import Array, is_float
from onnxfuse.signature.inputs import Input


def adapted(case: Case, inputs: Sequence[Input]) -> Iterator[Case]:
    items = {item.name: item for item in inputs}
    case = _without_extras(_named(case, items), items)
    feed, ports = dict(case.feed), dict[str, Port]()
    for name, value in case.feed.items():
        item = items.get(name)
        if item and isinstance(value, np.ndarray | np.generic) and not item.port.containers:
            ports[name] = _sized(item)
            feed[name] = _with_batch_axis(_retyped(value, item, case.label), ports[name])
    if all(port.fits(feed[name].shape) for name, port in ports.items()):
        yield replace(case, feed=feed)
    else:
        yield from _in_parts(replace(case, feed=feed), ports) or [case]


def _sized(item: Input) -> Port:
    """As declared, and with the batch that `--fix-dim` gives."""
    declared, own = item.port.shape, item.shape
    return replace(item.port, shape=(own[0], *declared[1:])) if declared and own else item.port


def _named(case: Case, items: Mapping[str, Input]) -> Case:
    """An array without a name is for the only input, or for the only one that it fits."""
    if list(case.feed) != [UNNAMED] or UNNAMED in items:
        return case
    value, names = case.feed[UNNAMED], [name for name, i in items.items() if i.port.required]

    def fits(item: Input) -> bool:
        (own, *_) = adapted(replace(case, feed={item.name: value}), [item])
        array = np.asarray(own.feed[item.name])
        return array.dtype == item.port.dtype and item.port.fits(array.shape)

    if len(names) > 1:
        names = [name for name in names if not items[name].is_mask and fits(items[name])]
    if len(names) != 1:
        raise InputError(
            f"{case.label} holds one array without a name; give it as NAME={case.label}, where "
            f"NAME is one of {list_names(names or list(items))}"
        )
    return replace(case, feed={names[0]: value})


def _without_extras(case: Case, items: Mapping[str, Input]) -> Case:
    """Only beside all that the model needs: otherwise an unknown name may be a misspelt one."""
    extras = tuple(name for name in case.feed if name not in items)
    kept = {name: value for name, value in case.feed.items() if name in items}
    if extras and kept and all(name in kept for name, i in items.items() if i.port.required):
        return replace(case, feed=kept, unused=(*case.unused, *extras))
    return case


def _retyped(value: Any, item: Input, label: str) -> Any:
    """Floats take the model's width, and whole numbers any type of theirs that holds them.

    Whole numbers do not become floats, since they may be pixels or samples that lack their scaling.
    """
    wanted, own = item.port.dtype, value.dtype
    if wanted is None or own == wanted or not (is_float(own) or own.kind in "biu"):
        return value
    if not (wanted.kind in "biu" or (is_float(wanted) and (is_float(own) or item.is_mask))):
        return value
    with np.errstate(all="ignore"):
        cast = value.astype(wanted)
    if not is_float(wanted):
        return cast if np.array_equal(cast, value) else value
    if (lost := np.isfinite(value) & ~np.isfinite(cast)).any():
        raise InputError(
            f"{label}: {item.name} holds {float(np.asarray(value)[lost][0]):g}, which is too large "
            f"for the model's {dtype_name(wanted)}"
        )
    return cast


def _with_batch_axis(value: Any, port: Port) -> Any:
    """One row gets a first axis, and a column of numbers its last."""
    if port.shape is None or value.ndim != len(port.shape) - 1:
        return value
    rows = replace(port, shape=(None, *port.shape[1:]))
    if rows.fits((1, *value.shape)):
        return value[None]
    return value[:, None] if port.shape[1:] == (1,) else value


def _in_parts(case: Case, ports: Mapping[str, Port]) -> list[Case]:
    """Several feeds from arrays that stack them, or that have more rows than a fixed batch."""
    shapes = {name: case.feed[name].shape for name in ports}
    misfits = [name for name, port in ports.items() if not port.fits(shapes[name])]
    counts = {shapes[name][:1] for name in misfits}
    if len(counts) > 1 or not (count := sum(counts.pop())):
        return []
    is_stacked = all(ports[name].fits(shapes[name][1:]) for name in misfits)
    sizes = {_fixed_batch(ports[name], shapes[name]) for name in misfits}
    size = 1 if is_stacked else sizes.pop() if len(sizes) == 1 else None
    if not size:
        return []
    if count > MOST_EXAMPLES:
        raise InputError(f"{case.label} is over the limit of {MOST_EXAMPLES:,} rows; give a sample")
    # An input with an open batch goes along with those that have a fixed one.
    is_open = {n: not isinstance((p.shape or (None,))[0], int) for n, p in ports.items()}
    along = [n for n in ports if n not in misfits and is_open[n] and shapes[n][:1] == (count,)]

    def part(rows: Array) -> Case:
        filled = np.resize(rows, size)
        feed = {name: case.feed[name][filled] for name in (*misfits, *along)}
        feed |= {name: feed[name][0, ...] for name in misfits if is_stacked}
        origins = tuple(f"{case.label}, row {row}" for row in rows)
        label = f"{case.label}, rows {rows[0]} to {rows[-1]}" if origins[1:] else origins[0]
        origins = () if is_stacked else origins  # A stacked feed may have several rows.
        return replace(case, label=label, feed={**case.feed, **feed}, origins=origins)

    return [part(np.arange(at, min(at + size, count))) for at in range(0, count, size)]


def _fixed_batch(port: Port, shape: tuple[int, ...]) -> int | None:
    """The first axis, if it alone does not fit, and is unlikely to hold features or channels."""
    size, *rest = port.shape or (None,)
    if not isinstance(size, int) or not port.fits((size, *shape[1:])):
        return None
    is_image = len(rest) == 2 and size in (3, 4)
    return size if size == 1 or (rest and not is_image) else None
