"""Checks what a user declares, and says which field is wrong."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from difflib import get_close_matches
from functools import cache

from onnx import defs

from onnxfuse.errors import InputError
from onnxfuse.graph.nodes import MICROSOFT, PRIVATE

STANDARD_DOMAINS = ("", "ai.onnx.ml", "ai.onnx.preview", "ai.onnx.preview.training")

_OP_ID = re.compile(r"(?:(?P<domain>\w[\w.-]*)::)?(?P<op_type>[A-Za-z_]\w*)")


class DeclarationError(InputError):
    """A field cannot be used. `entry` is the part of it that is at fault."""

    def __init__(self, message: str, field: str = "", entry: str = "") -> None:
        super().__init__(message)
        self.field, self.entry = field, entry


def guess(word: str, known: Collection[str]) -> str:
    """The end of a message about a word that may be misspelt."""
    by_lower = {each.lower(): each for each in known}
    found = get_close_matches(word.lower(), by_lower, 1)
    return f"; did you mean '{by_lower[found[0]]}'?" if found else ""


def text(field: str, value: object) -> str:
    if not isinstance(value, str):
        raise DeclarationError(f"'{field}' must be a string, not {value!r}", field)
    return value


def texts(field: str, value: object) -> tuple[str, ...]:
    is_list = isinstance(value, Sequence) and not isinstance(value, str)
    if not (isinstance(value, Sequence) and is_list and all(isinstance(v, str) for v in value)):
        raise DeclarationError(f"'{field}' must be a list of strings, not {value!r}", field)
    return tuple(value)


def split_id(field: str, op: str, default_domain: str = "") -> tuple[str, str]:
    """The domain and the op type in "Op" or "domain::Op"."""
    found = _OP_ID.fullmatch(op)
    if found is None:
        raise DeclarationError(f"'{op}' must be written as Op or domain::Op", field, op)
    domain = found["domain"] or default_domain
    if domain == PRIVATE:
        raise DeclarationError(f"the domain {PRIVATE} is reserved", field, op)
    return "" if domain == "ai.onnx" else domain, found["op_type"]


def require_known(field: str, op: str) -> None:
    """Refuse an op that its domain lacks. Only the user knows the ops of a custom domain."""
    domain, op_type = split_id(field, op)
    if domain not in (*STANDARD_DOMAINS, MICROSOFT) or defs.has(op_type, domain=domain):
        return
    known = _runtime_ops()
    if (domain, op_type) not in known:
        spelled = [f"{home}::{name}" if home else name for home, name in known]
        elsewhere = [each for each in spelled if each.endswith(f"::{op_type}")]
        advice = f"; did you mean '{elsewhere[0]}'?" if elsewhere else guess(op, spelled)
        advice = advice or "; a custom op is written as domain::Op"
        raise DeclarationError(f"there is no op type '{op}'{advice}", field, op)


@cache
def _runtime_ops() -> list[tuple[str, str]]:
    from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

    ops = {(schema.domain, schema.name) for schema in get_all_operator_schema()}
    return sorted(op for op in ops if op[0] in (*STANDARD_DOMAINS, MICROSOFT))
