"""A record as strict JSON."""

from __future__ import annotations

import json
from typing import Any


def to_json(fields: dict[str, Any]) -> str:
    # JSON has no NaN or infinity, and most parsers refuse Python's spelling of them.
    text = json.dumps(fields, default=lambda scalar_of_numpy: scalar_of_numpy.item())
    finite = json.loads(text, parse_constant=lambda _spelling: None)
    return json.dumps(finite, indent=2, allow_nan=False) + "\n"
