"""The ways to run a layer on integers. A runtime may run one, and still be slower than in float."""

from __future__ import annotations

from collections.abc import Mapping
from enum import Enum
from typing import Any


class IntegerForm(Enum):
    """A profile lists the fast ones in lower case, as `fast_integers`."""

    CALIBRATED = "calibrated QuantizeLinear and DequantizeLinear"
    RUN_TIME_SCALES = "integer products with a scale that is found at run time"
    BLOCKS = "integer weights in blocks"
    FEW_ROWS = "integer products of a few rows"


def fast_integers_in(profile: Mapping[str, Any]) -> frozenset[IntegerForm]:
    return frozenset(IntegerForm[each.upper()] for each in profile.get("fast_integers", "").split())
