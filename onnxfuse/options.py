"""What a caller can ask for. Field names are the library's keywords and the command's flags."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

StrPath = str | os.PathLike[str]
Progress = Callable[[str], None]

TARGETS = ("fused", "ort", "onnx")
RUNTIMES = ("onnxruntime", "onnxruntime-web", "openvino", "opencv", "nxrt", "tensorrt")
CPU = "cpu"
# Those that have a profile, so that a file can be written for them where they are not installed.
PROVIDERS = (CPU, "cuda", "tensorrt", "dml", "openvino", "coreml", "webgpu")
IO_TYPES = ("float16", "float32", "float64", "int32", "int64", "uint8")
PRECISIONS = ("auto", "fp16", "int8", "int8-dynamic", "int8-static", "int4", "mixed-fp16")


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """How models are fed, run and compared."""

    # Each is a feed, FILE.npz, NAME=FILE.npy, a test_data_set folder, FILE.txt or images.
    inputs: Sequence[StrPath | Mapping[str, Any]] = ()
    # Without these, the files beside the model or one folder up are used.
    tokenizer: StrPath | None = None
    preprocessor: StrPath | None = None
    # The outputs for each of the inputs, in the same forms; or a function from a feed to outputs.
    expect: Sequence[StrPath | Mapping[str, Any]] | Callable[[dict[str, Any]], Any] = ()
    dims: Mapping[str, int] = field(default_factory=dict)
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    seed: int = 0
    # One number, or one for each named output; the key "*" stands for all the others.
    rtol: float | Mapping[str, float] | None = None
    atol: float | Mapping[str, float] | None = None
    provider: str = CPU
    custom_op_libraries: Sequence[StrPath] = ()
    # The interpreters of deployment environments, in which the models are run too.
    runtime_pythons: Sequence[StrPath] = ()
    timeout: float = 300.0
    save_failing: StrPath | None = None
    progress: Progress = lambda _step: None

    def __post_init__(self) -> None:
        # One name, path or feed needs no list around it.
        lists = """inputs expect custom_op_libraries runtime_pythons runtimes disable patterns
            outputs start_at"""
        for name in lists.split():
            given = getattr(self, name, ())
            if isinstance(given, str | os.PathLike | Mapping):
                object.__setattr__(self, name, (given,))


@dataclass(frozen=True, kw_only=True)
class VerifyOptions(RunOptions):
    """Everything that `verify` takes. Each limit that is given holds, in place of tolerances."""

    last_token: bool = False
    max_error: float | None = None
    min_top1: float | None = None
    min_cosine: float | None = None


@dataclass(frozen=True, kw_only=True)
class Options(RunOptions):
    """Everything that `optimize` takes."""

    # Without one, it is "fused" wherever the runtimes can run that.
    target: str | None = None
    # Each is NAME or NAME:VERSION.
    runtimes: Sequence[str] = ()
    opset: int | None = None
    disable: Sequence[str] = ()
    # Each is a FusionPattern, a CustomOp or the path of a patterns file.
    patterns: Sequence[Any] = ()
    outputs: Sequence[str] = ()
    start_at: Sequence[str] = ()
    # A name in place of a size makes an axis dynamic.
    input_shapes: Mapping[str, Sequence[int | str]] = field(default_factory=dict)
    renames: Mapping[str, str] = field(default_factory=dict)
    io_types: Mapping[str, str] = field(default_factory=dict)
    fix_dims: Mapping[str, int] = field(default_factory=dict)
    freeze_initializers: bool = False
    skip_padding: bool = False
    last_token: bool = False
    tune: bool = False
    strip: bool = False
    precision: str | None = None
    max_error: float | None = None
    min_top1: float | None = None
    min_cosine: float | None = None
    external_data: bool = False
    verify: bool = True
    require: Mapping[str, int] = field(default_factory=dict)
    max_size: int | None = None
    min_speedup: float | None = None
    dry_run: bool = False


def provider_name(given: str) -> str:
    """As in PROVIDERS, for "DirectML", "DmlExecutionProvider" and so on."""
    name = given.strip().lower().removesuffix("executionprovider")
    return {"directml": "dml", "trt": "tensorrt", "onednn": "dnnl"}.get(name, name)


def about(name: StrPath, options: RunOptions) -> Progress:
    """Progress on one model of a folder."""
    return lambda step: options.progress(f"{name}: {step}")
