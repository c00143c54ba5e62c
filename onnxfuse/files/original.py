"""Gives the unchanged source as a file that stock onnxruntime loads."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import onnx

from onnxfuse.files import protos
from onnxfuse.files.links import real_path
from onnxfuse.files.names import rename_equal_nodes
from onnxfuse.files.opening import OpenedModel, open_source
from onnxfuse.files.parse import is_text
from onnxfuse.files.scratch import scratch_folder, writing
from onnxfuse.files.weights import is_external
from onnxfuse.files.write import belongs_outside, write_with_external_data
from onnxfuse.options import StrPath


@contextmanager
def runnable(source: StrPath | onnx.ModelProto) -> Iterator[Path]:
    """The source's own path where onnxruntime takes it, and otherwise a scratch copy.

    The copy does not pass through onnx_ir, so a fault in loading or saving cannot reach both
    sides of a comparison.
    """
    with ExitStack() as stack:
        with open_source(source) as opened:
            bodies = protos.bodies(protos.roots_of(opened.proto))
            renamed = [rename_equal_nodes(body.node) for body in bodies]
            path = None if any(renamed) else _own_path(opened)
            if path is None:
                path = stack.enter_context(scratch_folder(None)) / "original.onnx"
                with writing(f"a copy to {path.parent.parent}"):
                    write_with_external_data(opened.proto, _weights(opened), path, path.name)
        del opened, bodies
        yield path


def _own_path(source: OpenedModel) -> Path | None:
    if source.file is None:
        return None
    # onnxruntime looks for weights beside the path that it is given, and goes by its extension.
    for path in source.file.path, real_path(source.file.path):
        finds_weights = source.weights.folders_used <= {real_path(path.parent)}
        if finds_weights and not is_text(source.file.path) and path.suffix.lower() != ".ort":
            return path
    return None


def _weights(source: OpenedModel) -> Iterator[tuple[onnx.TensorProto, Iterator[memoryview]]]:
    for tensor in source.tensors():
        if is_external(tensor):
            span = source.weights.span(tensor)
            if belongs_outside(tensor, span.length):
                yield tensor, span.chunks()
            else:
                source.weights.bring_inline(tensor)
        elif belongs_outside(tensor, len(data := tensor.raw_data)):
            yield tensor, iter([memoryview(data)])
