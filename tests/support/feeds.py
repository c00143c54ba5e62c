"""What `--inputs` gives a model, without running it."""

from pathlib import Path

from onnxfuse.data.given import given_cases
from onnxfuse.files import load_model
from onnxfuse.graph.interface import read_interface
from onnxfuse.options import RunOptions
from onnxfuse.signature.signature import read_signature


def read_cases(proto, *sources, **options):
    """The model counts as kept in the current folder."""
    model = load_model(proto).model
    signature = read_signature(model, read_interface(model))
    return list(given_cases(RunOptions(inputs=sources, **options), signature, {}, Path.cwd()))


def read_feeds(proto, *sources, **options):
    return [case.feed for case in read_cases(proto, *sources, **options)]
