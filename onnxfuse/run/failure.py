"""Why onnxruntime gave no result, in words that a user can act on."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Literal

Stage = Literal["load", "run"]
Cause = Literal["error", "crash", "timeout"]

MESSAGE_LENGTH = 300
_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : "
    r"|Load model from .*? failed:"
    r"|Non-zero status code returned while running "
    r"|Status Message: "
    # A place in onnxruntime's source, with the C++ signature after it.
    r"|\S+\.(?:cc|h|cpp|cu):\d+ "
    r"(?:[^()]*\((?:[^()]|\([^()]*\))*\)(?: const)?(?: \[with [^]]*\])? )?"
)
_NODE = re.compile(r"(\w+) node\. Name:'([^']*)'")
_UNKNOWN_OP = re.compile(r"(\S+?)\(-?\d+\) is not a registered function/op")
_NEW_IR = re.compile(r"IR version: (\d+), max supported IR version: (\d+)")
_NEW_OPSET = re.compile(r"Opset (\d+) is under development.*domain (\S*) is till opset (\d+)", re.S)


@dataclass(frozen=True)
class Failure:
    stage: Stage
    cause: Cause
    detail: str  # as onnxruntime or the operating system put it

    @property
    def text(self) -> str:
        """The detail on one line, without onnxruntime's codes and source locations."""
        return " ".join(_NOISE.sub("", self.detail).split())

    @property
    def message(self) -> str:
        text = self.text
        return text if len(text) <= MESSAGE_LENGTH else text[: MESSAGE_LENGTH - 3] + "..."

    @property
    def node(self) -> tuple[str, str] | None:
        """The op type and name of the innermost node that raised the error."""
        found = _NODE.findall(self.detail)
        return found[-1] if found else None

    @property
    def unknown_op(self) -> str | None:
        found = _UNKNOWN_OP.search(self.detail)
        return found[1] if found else None

    @property
    def lacks_kernel(self) -> bool:
        return bool(self.unknown_op) or "Could not find an implementation" in self.detail

    @property
    def is_shared_buffer(self) -> bool:
        return "attempting to re-use buffer" in self.detail

    def too_new(self, runtime_version: str) -> str | None:
        """Both versions, if the cause is a model that is newer than the runtime."""
        runtime = f"onnxruntime {runtime_version}"
        if found := _NEW_IR.search(self.detail):
            return f"has IR version {found[1]}, and {runtime} reads up to {found[2]}"
        if found := _NEW_OPSET.search(self.detail):
            return f"uses {found[2]} opset {found[1]}, and {runtime} runs up to {found[3]}"
        return None


def explain_unrunnable(who: str, failure: Failure, runtime_version: str) -> str:
    """One line with the cause and the way out."""
    skip = "or skip the check with --no-verify"
    if versions := failure.too_new(runtime_version):
        return f"{who} {versions}; upgrade onnxruntime, export at an older version, {skip}"
    if failure.unknown_op:
        return (
            f"{who} uses {failure.unknown_op}, which onnxruntime does not have; "
            f"give its library with --custom-op-library, {skip}"
        )
    if failure.cause == "timeout":
        return (
            f"{who} {failure.message}, as an endless Loop would; "
            f"raise --timeout, give other inputs with --inputs, {skip}"
        )
    if failure.stage == "load":
        return f"onnxruntime cannot load {who}: {failure.message}; mend the model, {skip}"
    return (
        f"{who} ran on none of the inputs: {failure.message}; "
        f"say what it accepts with --inputs, --dim or --range, {skip}"
    )
