"""What the name of an axis is taken to suggest."""

import pytest

from onnxfuse.signature.axis_names import names_a_batch, names_a_length, names_positions


@pytest.mark.parametrize("name", ["b", "BS", "batch_size", "DynamicBatch", "num_seqs"])
def test_a_batch(name):
    assert names_a_batch(name)


@pytest.mark.parametrize("name", ["T", "s", "sequence_length", "num_frames", "positions"])
def test_positions_are_a_length_too(name):
    assert names_positions(name) and names_a_length(name) and not names_a_batch(name)


@pytest.mark.parametrize("name", ["H", "c", "image_width", "num_channels"])
def test_a_length_that_counts_no_positions(name):
    assert names_a_length(name) and not names_positions(name) and not names_a_batch(name)


@pytest.mark.parametrize("name", ["N", "rows", "samples", "", 3, None])
def test_a_name_that_says_nothing(name):
    assert not (names_a_batch(name) or names_a_length(name))
