"""Loading and saving models. See docs/files.md for the behaviour and the limits."""

from onnxfuse.files.destination import check_destination, write_atomically
from onnxfuse.files.folders import Folder, read_folder
from onnxfuse.files.load import LoadedModel, SourceFiles, load_model, source_files
from onnxfuse.files.names import reads_names
from onnxfuse.files.opening import read_proto
from onnxfuse.files.original import runnable
from onnxfuse.files.staging import Staged, stage_model
from onnxfuse.files.stats import model_stats
from onnxfuse.files.tensors import FileTensor, tensor_head
from onnxfuse.files.tree import StagedTree, stage_tree
from onnxfuse.files.validity import full_check, relax_interface
from onnxfuse.files.weights import real_path
from onnxfuse.files.write import to_bytes

__all__ = [
    "FileTensor",
    "Folder",
    "LoadedModel",
    "SourceFiles",
    "Staged",
    "StagedTree",
    "check_destination",
    "full_check",
    "load_model",
    "model_stats",
    "read_folder",
    "read_proto",
    "reads_names",
    "real_path",
    "relax_interface",
    "runnable",
    "source_files",
    "stage_model",
    "stage_tree",
    "tensor_head",
    "to_bytes",
    "write_atomically",
]
