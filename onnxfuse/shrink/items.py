"""What a precision can narrow, and to which forms."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir


@dataclass(frozen=True)
class Form:
    """One way to hold a weight or to run a node."""

    name: str
    gain: float  # over the wide form, in the mode's own unit
    noise: float = 1.0  # the error that it causes, over that of the form that is probed


@dataclass(frozen=True, eq=False)
class Item:
    """A weight or a node that can be narrowed."""

    name: str
    forms: tuple[Form, ...]  # each narrower than the one before
    readers: tuple[ir.Node, ...]  # the nodes whose results it changes first
    wide: str = "float32"
    # Its own squared error. Items that are measured together share the blame in this ratio.
    estimate: float = 1.0


# The form of each item that is narrowed.
Selection = Mapping[Item, Form]


# For each node of the wide model, the same node in a fork of it.
Copies = Mapping[ir.Node, ir.Node]
