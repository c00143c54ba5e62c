import pytest

from onnxfuse.options import RunOptions
from onnxfuse.verify import Reference
from tests.verify import models


@pytest.fixture(scope="module")
def reference_of(tmp_path_factory):
    """One Reference for each model builder, shared by a module's tests."""
    references = {}

    def get(build):
        if build not in references:
            path = models.save(build(), tmp_path_factory.mktemp("original"))
            references[build] = Reference(path, RunOptions())
        return references[build]

    yield get
    for reference in references.values():
        reference.__exit__()
