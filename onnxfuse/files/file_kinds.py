"""Says what a file seems to be, when it is not what its name promises."""

from __future__ import annotations

import re

HEAD_BYTES = 1024

_EXPORT = "export the model to ONNX first"
_UNPACK = "unpack it and give the .onnx file"
_DOWNLOAD = "the download failed or fetched the page about the file; download the raw file"
_LFS = (
    rb"version https://(git-lfs|hawser)\.github\.com/spec",
    "a Git LFS pointer, not the file itself; run `git lfs pull`",
)
_HTML = (
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html|head|body|!--|\?xml|error)",
    f"an HTML or XML page; {_DOWNLOAD}",
)
# The first that matches the start of the file wins.
_SIGNATURES = [
    _LFS,
    _HTML,
    (
        rb"PK\x03\x04.*(\.pkl|/byteorder|/\.data/|/archive_format)",
        f"a PyTorch checkpoint; {_EXPORT}",
    ),
    (rb"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19", f"a PyTorch checkpoint; {_EXPORT}"),
    (rb"\x80[\x02-\x05]", f"a Python pickle, such as a PyTorch checkpoint; {_EXPORT}"),
    (rb'.{4}\0{4}\{\s*"', f"a safetensors file, which holds weights but no graph; {_EXPORT}"),
    (rb".{4}ORTM", "an onnxruntime .ort file; give the .onnx file that it was made from"),
    (rb".{4}TFL3", f"a TensorFlow Lite model; {_EXPORT}"),
    (rb"GGUF", f"a GGUF file; {_EXPORT}"),
    (rb"\x89HDF", f"an HDF5 file, such as a Keras model; {_EXPORT}"),
    (rb"\x93NUMPY|PK\x03\x04.{26}[^\0]*\.npy", "a NumPy file, which holds arrays but no graph"),
    (rb"PK\x03\x04", f"a zip archive; {_UNPACK}"),
    (rb"\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd|.{257}ustar", f"an archive; {_UNPACK}"),
    (rb"(\xef\xbb\xbf)?\s*<\s*ir_version", "ONNX text; give it the extension .onnxtxt"),
    (rb'(\xef\xbb\xbf)?\s*[\[{]\s*["{]', "JSON"),
    (rb"\0+\Z", "filled with zeros, as an unfinished download is"),
    (rb"[\t\r\n -~]+\Z", "text"),
]


def identify(head: bytes, signatures: list[tuple[bytes, str]] = _SIGNATURES) -> str | None:
    """What a file that starts with `head` seems to be, if it is of a known kind."""
    return next((kind for pattern, kind in signatures if re.match(pattern, head, re.DOTALL)), None)


def identify_failed_download(head: bytes) -> str | None:
    """As `identify`, for weights, which may start with any other bytes by chance."""
    return identify(head, [_LFS, _HTML])
