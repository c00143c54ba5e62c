import numpy as np
import pytest

from onnxfuse.data.case import Case
from onnxfuse.data.examples import Examples
from onnxfuse.signature.batch import BatchAxes


def examples(batches, *, is_fixed=False):
    parts = enumerate(np.array_split(np.arange(36), batches))
    cases = [Case(f"file {n}", {"x": rows, "shared": np.zeros(2)}) for n, rows in parts]
    return Examples.of(cases, BatchAxes({"x": 0}, is_fixed))


def rows(some):
    return [int(row) for case in some.batches() for row in case.feed["x"]]


@pytest.mark.parametrize("batches", [1, 2, 5, 12, 36])
def test_a_third_is_held_out_however_they_are_batched(batches):
    fitted, judged = examples(batches).split()
    assert (len(fitted), len(judged)) == (24, 12)
    assert sorted(rows(fitted) + rows(judged)) == list(range(36))


def test_a_fixed_batch_is_filled_with_its_own_part():
    fitted, judged = examples(1, is_fixed=True).split()
    assert len(rows(fitted)) == 36
    assert not set(rows(fitted)) & set(rows(judged))


def test_rows_that_only_fill_a_batch_are_no_examples():
    case = Case("lines 1 to 2", {"x": np.array([7, 8, 7, 8])}, origins=("line 1", "line 2"))
    found = Examples.of([case], BatchAxes({"x": 0}, is_fixed=True))
    assert (len(found), found.origin(case, 1)) == (2, "line 2")
