"""Loading and saving models. See docs/files.md for the behaviour and the limits."""

from onnxfuse.files.load import LoadedModel, load_model, read_proto, runnable
from onnxfuse.files.staging import (
    Staged,
    check_destination,
    stage_model,
    to_bytes,
    write_atomically,
)
from onnxfuse.files.stats import model_stats
from onnxfuse.files.tensors import FileTensor, tensor_head

__all__ = [
    "FileTensor",
    "LoadedModel",
    "Staged",
    "check_destination",
    "load_model",
    "model_stats",
    "read_proto",
    "runnable",
    "stage_model",
    "tensor_head",
    "to_bytes",
    "write_atomically",
]
