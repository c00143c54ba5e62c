"""What a caller can ask for. Field names are the library's keywords and the command's flags.

There is a class for each reader. `Options` and `VerifyOptions` only join them.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

StrPath = str | os.PathLike[str]
Progress = Callable[[str], None]

TARGETS = ("fused", "ort", "onnx")
RUNTIMES = ("onnxruntime", "onnxruntime-web", "openvino", "opencv", "nxrt", "tensorrt")
CPU = "cpu"
# Those that have a profile, so that a file can be written for them where they are not installed.
PROVIDERS = (CPU, "cuda", "tensorrt", "dml", "openvino", "coreml", "webgpu")
IO_TYPES = ("float16", "float32", "float64", "int32", "int64", "uint8")
CHANNEL_ORDERS = ("rgb", "bgr")
PRECISIONS = ("auto", "fp16", "int8", "int8-dynamic", "int8-static", "int4", "mixed-fp16")


@dataclass(frozen=True, kw_only=True)
class _Part:
    def __post_init__(self) -> None:
        # One name, path or feed needs no list around it.
        for each in fields(self):
            given = getattr(self, each.name)
            if each.default == () and isinstance(given, str | os.PathLike | Mapping):
                object.__setattr__(self, each.name, (given,))

    @classmethod
    def given_in(cls, options: _Part) -> list[str]:
        """The names of the fields of this part that differ from their defaults."""
        return [name for name, usual in vars(cls()).items() if vars(options)[name] != usual]


@dataclass(frozen=True, kw_only=True)
class RuntimeOptions(_Part):
    """Where models are run."""

    provider: str = CPU
    custom_op_libraries: Sequence[StrPath] = ()
    # The interpreters of deployment environments, in which the models are run too.
    runtime_pythons: Sequence[StrPath] = ()
    timeout: float = 300.0
    progress: Progress = lambda _step: None

    # Whether it is an error that the provider does not run here.
    needs_provider: ClassVar[bool] = True

    @property
    def named_runtimes(self) -> Sequence[str]:
        """Those that are meant, where an environment has several."""
        return ()


@dataclass(frozen=True, kw_only=True)
class ImageOptions(_Part):
    """How images are prepared. Each takes the place of that setting of a configuration."""

    image_size: int | Sequence[int] | None = None  # one side, or the height and the width
    image_scale: float | None = None  # what values from 0 to 255 are multiplied by
    # After the scale: one number, or one for each channel in the model's order.
    image_mean: float | Sequence[float] | None = None
    image_std: float | Sequence[float] | None = None
    channel_order: str | None = None


@dataclass(frozen=True, kw_only=True)
class ExampleOptions(ImageOptions):
    """What models are fed."""

    # Each is a feed, NAME=FILE.npy, or a file or folder of arrays, rows, texts or images.
    inputs: Sequence[StrPath | Mapping[str, Any]] = ()
    # Of a table: each is a column's name, or a mapping from inputs to their columns.
    columns: Sequence[str | Mapping[str, str | Sequence[str]]] = ()
    # Without these, the files beside the model or one folder up are used.
    tokenizer: StrPath | None = None
    preprocessor: StrPath | None = None
    # The outputs for each of the inputs, in the same forms; or a function from a feed to outputs.
    expect: Sequence[StrPath | Mapping[str, Any]] | Callable[[dict[str, Any]], Any] = ()
    dims: Mapping[str, int] = field(default_factory=dict)
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    seed: int = 0


@dataclass(frozen=True, kw_only=True)
class ComparisonOptions(_Part):
    """How outputs are compared without a budget, and what is kept of a miss."""

    # One number, or one for each named output; the key "*" stands for all the others.
    rtol: float | Mapping[str, float] | None = None
    atol: float | Mapping[str, float] | None = None
    # A decoder's scores count at the last position only, so `optimize` keeps no other.
    last_token: bool = False
    # What outputs hold, where the model does not show it: "classes:1", "thresholds:0.4" and so on.
    output_kinds: Mapping[str, str] = field(default_factory=dict)
    save_failing: StrPath | None = None


@dataclass(frozen=True, kw_only=True)
class ProgramOptions(_Part):
    """The user's own program, which supplies inputs and judges."""

    # A command, or its words. {model} in it stands for the path of the model or the folder.
    run: str | Sequence[StrPath] | None = None
    # Or a function from that path to a score, or to a list of answers.
    evaluate: Callable[[str], Any] | None = None
    save_inputs: StrPath | None = None


@dataclass(frozen=True, kw_only=True)
class RunOptions(RuntimeOptions, ExampleOptions, ProgramOptions, ComparisonOptions):
    """What every check needs: how models are fed, run and compared."""


@dataclass(frozen=True, kw_only=True)
class BudgetOptions(_Part):
    """How much worse a model may be. Each limit that is given holds, in place of tolerances."""

    max_error: float | None = None
    min_top1: float | None = None
    min_cosine: float | None = None
    min_order: float | None = None


@dataclass(frozen=True, kw_only=True)
class ProgramBudget(_Part):
    """How much what the program prints may change."""

    min_same: float | None = None
    max_drop: float | None = None
    max_rise: float | None = None


@dataclass(frozen=True, kw_only=True)
class DeploymentOptions(RuntimeOptions):
    """What the result must run on. It need not be installed."""

    # Without one, it is "fused" wherever the runtimes can run that.
    target: str | None = None
    # Each is NAME or NAME:VERSION.
    runtimes: Sequence[str] = ()
    opset: int | None = None

    needs_provider: ClassVar[bool] = False

    @property
    def named_runtimes(self) -> Sequence[str]:
        return self.runtimes


@dataclass(frozen=True, kw_only=True)
class RewriteOptions(_Part):
    """Which rules run."""

    disable: Sequence[str] = ()
    # Each is a FusionPattern, a CustomOp or the path of a patterns file.
    patterns: Sequence[Any] = ()
    skip_padding: bool = False
    tune: bool = False


@dataclass(frozen=True, kw_only=True)
class InterfaceOptions(_Part):
    """The edits to a model's inputs and outputs."""

    outputs: Sequence[str] = ()
    start_at: Sequence[str] = ()
    # A name in place of a size makes an axis dynamic.
    input_shapes: Mapping[str, Sequence[int | str]] = field(default_factory=dict)
    renames: Mapping[str, str] = field(default_factory=dict)
    io_types: Mapping[str, str] = field(default_factory=dict)
    fix_dims: Mapping[str, int] = field(default_factory=dict)
    freeze_initializers: bool = False


@dataclass(frozen=True, kw_only=True)
class CheckOptions(RunOptions):
    """Whether and how a result is checked."""

    verify: bool = True


@dataclass(frozen=True, kw_only=True)
class ShrinkOptions(CheckOptions, BudgetOptions):
    """The trade of accuracy for speed or size."""

    precision: str | None = None
    # Patterns for the names of nodes, ops, results or weights that no precision touches.
    keep_float: Sequence[str] = ()
    prune: bool = False

    @property
    def is_lossy(self) -> bool:
        return self.precision is not None or self.prune


@dataclass(frozen=True, kw_only=True)
class GateOptions(RunOptions):
    """What a result that is right must also meet."""

    require: Mapping[str, int] = field(default_factory=dict)
    max_size: int | None = None
    min_speedup: float | None = None


@dataclass(frozen=True, kw_only=True)
class SaveOptions(_Part):
    """How the result is written."""

    strip: bool = False
    external_data: bool = False
    dry_run: bool = False


@dataclass(frozen=True, kw_only=True)
class VerifyOptions(RunOptions, BudgetOptions, ProgramBudget):
    """Everything that `verify` takes."""


@dataclass(frozen=True, kw_only=True)
class Options(
    DeploymentOptions,
    RewriteOptions,
    InterfaceOptions,
    ShrinkOptions,
    GateOptions,
    SaveOptions,
    VerifyOptions,
):
    """Everything that `optimize` takes."""


def provider_name(given: str) -> str:
    """As in PROVIDERS, for "DirectML", "DmlExecutionProvider" and so on."""
    name = given.strip().lower().removesuffix("executionprovider")
    return {"directml": "dml", "trt": "tensorrt", "onednn": "dnnl"}.get(name, name)


def about(name: StrPath, options: RuntimeOptions) -> Progress:
    """Progress on one model of a folder."""
    return lambda step: options.progress(f"{name}: {step}")
