"""Asks the installed onnxruntime for its version and its providers."""

from __future__ import annotations

from onnxfuse.errors import InputError

CPU = "CPUExecutionProvider"
_ALIASES = {"directml": "dml", "trt": "tensorrt", "onednn": "dnnl"}
_PACKAGES = {
    "cuda": "onnxruntime-gpu",
    "tensorrt": "onnxruntime-gpu",
    "dml": "onnxruntime-directml",
    "openvino": "onnxruntime-openvino",
}


def installed_version() -> str:
    import onnxruntime

    return str(onnxruntime.__version__)


def resolve_provider(name: str) -> str:
    """onnxruntime's name for "cpu", "cuda", "CUDAExecutionProvider" and so on, if installed."""
    wanted = _ALIASES.get(_short(name), _short(name))
    if wanted == "cpu":
        return CPU  # every build has it, which saves the import
    import onnxruntime

    installed = {_short(full): str(full) for full in onnxruntime.get_available_providers()}
    if wanted in installed:
        return installed[wanted]
    known = wanted in map(_short, onnxruntime.get_all_providers())
    message = f"provider {name!r} is {'not installed' if known else 'unknown'}"
    message += f"; this onnxruntime has {', '.join(sorted(installed))}"
    if wanted in _PACKAGES:
        message += f" (install {_PACKAGES[wanted]} in its place)"
    raise InputError(message)


def _short(name: str) -> str:
    return name.lower().removesuffix("executionprovider")
