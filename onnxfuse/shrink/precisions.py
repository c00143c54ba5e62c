"""Each value of `--precision`: what it needs of the target, and the mode that carries it out."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnxfuse.engine.workspace import Workspace
from onnxfuse.errors import InputError
from onnxfuse.ops.definition import KNOWN_OPSETS
from onnxfuse.runtimes.features import Feature
from onnxfuse.runtimes.integers import IntegerForm
from onnxfuse.runtimes.provider import provider_named
from onnxfuse.runtimes.target import Target
from onnxfuse.shrink import integer
from onnxfuse.shrink.float16 import MixedHalf
from onnxfuse.shrink.mode import Mode
from onnxfuse.shrink.observe import Observer
from onnxfuse.shrink.storage.mode import Storage
from onnxfuse.targets import opset
from onnxfuse.targets.finish import reopen

_DYNAMIC_OPS = ("DynamicQuantizeLinear", "QuantizeLinear", "MatMulInteger")


@dataclass(frozen=True)
class Precision:
    name: str
    make: Callable[[Workspace, Observer | None], Mode]
    # Broadcasting came with opset 7, DynamicQuantizeLinear with 11, a step per channel with 13.
    first_opset: int
    # The budget where none is given. Without one here, the outputs' kind decides.
    max_error: float | None = None
    ops: tuple[str, ...] = ()
    is_for_speed: bool = False
    is_calibrated: bool = False
    # What takes its place where only calibrated integers are fast.
    calibrated: Precision | None = None

    def open(self, model: ir.Model, target: Target, observer: Observer | None) -> Mode:
        """The mode, on a copy of a finished model."""
        takes_calibrated = not target.slow_at(IntegerForm.CALIBRATED)
        if self.calibrated and takes_calibrated and target.slow_at(IntegerForm.RUN_TIME_SCALES):
            return self.calibrated.open(model, target, observer)
        if self.is_for_speed:
            if not (target.on_cpu or (self.is_calibrated and takes_calibrated)):
                title = provider_named(target.provider).title
                raise InputError(
                    f"--precision {self.name} is for the CPU provider, and not for {title}; "
                    "on a GPU use mixed-fp16"
                )
            asked = tuple(each for each in target.profiles if each.on_cpu or each.is_named_provider)
            target = replace(target, profiles=asked)
        self._require_ops(target)
        wide = reopen(model.clone(), target)
        self._make_room(wide)
        return self.make(wide, observer)

    def _require_ops(self, target: Target) -> None:
        for profile in target.profiles:
            lacking = [op for op in self.ops if not profile.runs(op, self.first_opset, None)]
            if not profile.has(Feature.COMPUTED_WEIGHTS):
                lacking.append(Feature.COMPUTED_WEIGHTS.value)
            if lacking:
                what = lacking[0].removeprefix("ms.")
                raise InputError(f"--precision {self.name} needs {what}, which {profile} lacks")
        for op in (op for op in self.ops if op.startswith("ms.")):
            if obstacle := target.obstacle(op, ir.DataType.FLOAT):
                raise InputError(f"--precision {self.name} cannot be written, since {obstacle}")

    def _make_room(self, wide: Workspace) -> None:
        target, first = wide.target, self.first_opset
        if (own := wide.model.opset_imports.get("", first)) >= first:
            return
        if own not in KNOWN_OPSETS or target.ceiling < first:
            held = f"{target.ceiling_cause} holds it at" if own in KNOWN_OPSETS else "the model has"
            raise InputError(f"--precision {self.name} needs opset {first}, and {held} {own}")
        opset.raise_to(wide, first, f"--precision {self.name}")


def integer_precision(
    name: str, recipe: integer.Recipe, first_opset: int, ops: tuple[str, ...], error: float | None
) -> Precision:
    def make(wide: Workspace, observer: Observer | None) -> Mode:
        return integer.Quantized(wide, recipe.suited_to(wide.target), observer)

    return Precision(name, make, first_opset, error, ops, True, recipe is integer.STATIC)


def _auto(recipe: integer.Recipe, first_opset: int, calibrated: integer.Recipe) -> Precision:
    usual = integer_precision("auto", recipe, first_opset, _DYNAMIC_OPS, None)
    other = integer_precision("auto", calibrated, 13, ("QuantizeLinear",), None)
    return replace(usual, calibrated=other)


_ALL = (
    Precision("fp16", lambda wide, _observer: Storage(wide, int8=False), 7, 0.005),
    Precision("int8", lambda wide, _observer: Storage(wide, int8=True), 7, 0.05),
    Precision("mixed-fp16", MixedHalf, 9, 0.01),
    integer_precision("int8-dynamic", integer.DYNAMIC, 11, _DYNAMIC_OPS, 0.05),
    integer_precision("int8-static", integer.STATIC, 13, ("QuantizeLinear",), None),
    integer_precision("int4", integer.FOUR_BITS, 11, ("ms.MatMulNBits", *_DYNAMIC_OPS), None),
    _auto(integer.FASTEST, 13, integer.FASTEST_CALIBRATED),
)
BY_NAME = {each.name: each for each in _ALL}
# What `auto` tries where calibrated convolutions are out of reach, or may be the slower choice.
PRODUCTS_ONLY = _auto(integer.FASTEST_PRODUCTS, 11, integer.FASTEST_PRODUCTS)
