"""onnxruntime's execution providers: their names, and how to start each for a check."""

from __future__ import annotations

from difflib import get_close_matches

from onnxfuse.errors import InputError
from onnxfuse.options import PROVIDERS, provider_name

_PACKAGES = {
    "cuda": "onnxruntime-gpu",
    "tensorrt": "onnxruntime-gpu",
    "dml": "onnxruntime-directml",
    "openvino": "onnxruntime-openvino",
    "webgpu": "onnxruntime-webgpu",
}
# TF32 rounds products to 10 bits, which would hide faults and raise false alarms.
_EXACT = {"cuda": {"use_tf32": "0"}}
# What a provider leaves goes to these, before the CPU.
_BEHIND = {"tensorrt": ("cuda",)}


def installed_version() -> str:
    import onnxruntime

    return str(onnxruntime.__version__)


def known_provider(given: str) -> str:
    """The short name for "CUDA", "CUDAExecutionProvider" and so on, installed or not."""
    if (name := provider_name(given)) in PROVIDERS:
        return name
    import onnxruntime

    known = [*PROVIDERS, *map(provider_name, onnxruntime.get_all_providers())]
    if name not in known:
        guess = "".join(f"did you mean {each}? " for each in get_close_matches(name, known, 1))
        raise InputError(
            f"provider {given!r} is unknown; {guess}onnxfuse has profiles of {', '.join(PROVIDERS)}"
        )
    return name


def session_providers(name: str, *, exact: bool) -> list[tuple[str, dict[str, str]]]:
    """Each with its options, in the order in which a session asks them."""
    return [(n, _EXACT.get(n, {}) if exact else {}) for n in (name, *_BEHIND.get(name, ()))]


def how_to_install(name: str) -> str:
    return f" (install {_PACKAGES[name]} in its place)" if name in _PACKAGES else ""
