"""Loading and saving models. See docs/files.md for the behaviour and the limits."""

from onnxfuse.files.destination import SideFile, check_destination
from onnxfuse.files.folders import Folder, read_folder
from onnxfuse.files.guard import Guard
from onnxfuse.files.links import is_same
from onnxfuse.files.load import LoadedModel, SourceFiles, load_model, source_files
from onnxfuse.files.mirror import Mirror, Published, stage_folder
from onnxfuse.files.names import reads_names
from onnxfuse.files.opening import read_proto
from onnxfuse.files.original import runnable
from onnxfuse.files.readers import head_of
from onnxfuse.files.scratch import remove_leftovers
from onnxfuse.files.staging import Staged, stage_model
from onnxfuse.files.stats import model_stats
from onnxfuse.files.tensors import FileTensor, tensor_head
from onnxfuse.files.validity import full_check, relax_interface
from onnxfuse.files.write import to_bytes

__all__ = [
    "FileTensor",
    "Folder",
    "Guard",
    "LoadedModel",
    "Mirror",
    "Published",
    "SideFile",
    "SourceFiles",
    "Staged",
    "check_destination",
    "full_check",
    "head_of",
    "is_same",
    "load_model",
    "model_stats",
    "read_folder",
    "read_proto",
    "reads_names",
    "relax_interface",
    "remove_leftovers",
    "runnable",
    "source_files",
    "stage_folder",
    "stage_model",
    "tensor_head",
    "to_bytes",
]
