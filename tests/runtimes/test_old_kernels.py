"""Inputs that the kernels of old onnxruntimes get wrong or die on, and that the originals run."""

import numpy as np
import onnx
import pytest

import onnxfuse
from scripts.matrix.environments import Python
from tests.rules.attention import test_batches, test_missing_values
from tests.rules.skip import test_row_attention
from tests.runtimes.forms import FORMS
from tests.runtimes.test_claims import OLD
from tests.support import encoders
from tests.support.blocks import added_padding, cases, layer_norm, normalised, scores_of
from tests.support.check import op_counts
from tests.support.graphs import Graph


@pytest.fixture(scope="module", params=OLD)
def there(request):
    python = Python(request.param)
    yield python
    python.close()


@pytest.fixture(scope="module")
def here():
    """Over no keys, the MatMul of an old release returns whatever its memory held."""
    python = Python(optimize=False)
    yield python
    python.close()


def corrected(wanted, right):
    """The right values, unless the release has its own shape: 1.16 keeps an empty axis in a sum."""
    return {
        name: right[name] if right[name].shape == array.shape else array
        for name, array in wanted.items()
    }


def outcomes(g, outputs, sizes, feeds, there, folder, judge=None, **options):
    """The results of the original and of its output, for each feed that the original runs."""
    onnx.save(g.model(*outputs, sizes=[sizes]), source := folder / "in.onnx")
    release = {"runtimes": f"onnxruntime:{there.version}"} if there.version < "1.18" else {}
    onnxfuse.optimize(source, result := folder / "out.onnx", verify=False, **release | options)
    runs = [(feed, there.run(source, feed), there.run(result, feed)) for feed in feeds]
    return [
        (corrected(wanted, judge.run(source, feed)) if judge else wanted, found)
        for feed, wanted, found in runs
        if not isinstance(wanted, str)
    ]


def assert_alike(pairs, atol):
    for wanted, found in pairs:
        assert not isinstance(found, str), found
        for name, array in wanted.items():
            np.testing.assert_allclose(found[name], array, atol=atol, strict=True)


def tiled(g):
    x = g.input("B", 6, 8)
    return [test_batches.attended(g, x, *(test_missing_values.projected(g, x) for _ in "kv"))]


def with_wider_values(g):
    scores = scores_of(g, g.input("B", 2, "S", 4), g.input("B", 2, "L", 4))
    return [g.Softmax(scores) @ g.input("B", 2, "L", 6)]


ATTENTIONS = {
    name: each for name, each in FORMS.items() if "attention" in name or "encoder" in name
}
ATTENTIONS |= test_batches.MODELS | {"tiled": tiled, "with_wider_values": with_wider_values}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_empty_batches_and_sequences(name, here, there, tmp_path):
    g, usual = Graph(), test_batches.USUAL
    outputs = ATTENTIONS[name](g)
    # The usual feed leaves numbers in the memory that the next ones get.
    feeds = g.feeds([usual, *(usual | {axis: 0} for axis in "LSB")])
    pairs = outcomes(g, outputs, usual, feeds, there, tmp_path, judge=here)
    assert pairs
    assert_alike(pairs, 1e-4)


@pytest.mark.parametrize("options", [{}, {"strip": True}], ids=["default", "stripped"])
@pytest.mark.parametrize("name", ["encoder", "over_encoder_states", "over_states_named_alike"])
def test_axes_of_one_name_may_differ(name, options, there, tmp_path):
    g = Graph()
    outputs = test_batches.MODELS[name](g)
    model = g.model(*outputs, sizes=[test_batches.USUAL])
    feeds = [each for axis in "BS" for each in test_batches.feeds_that_run(g, model, axis, (1, 3))]
    pairs = outcomes(g, outputs, test_batches.USUAL, feeds, there, tmp_path, **options)
    assert len(pairs) >= 4
    assert_alike(pairs, 1e-4)


@pytest.mark.parametrize("opset", [11, 13])
def test_an_empty_batch_under_a_low_opset(opset, there, tmp_path):
    g, usual = Graph(opset), test_batches.USUAL
    outputs = test_batches.encoder(g)
    feeds = g.feeds([usual, usual | {"B": 0}])
    pairs = outcomes(g, outputs, usual, feeds, there, tmp_path, opset=opset)
    assert len(pairs) == op_counts(onnx.load(tmp_path / "out.onnx"))["ms.FusedAttention"] == 2
    assert_alike(pairs, 1e-4)


@pytest.mark.parametrize("bias_of", [added_padding, encoders.causal])
def test_attention_row_by_row(bias_of, here, there, tmp_path):
    g, usual = Graph(), test_batches.USUAL
    outputs, masks = [encoders.encoder(g, bias_of)], test_row_attention.MASKS.values()
    feeds = test_row_attention.feeds_for(g.model(*outputs), [*masks, np.ones((2, 0))])
    named = f"onnxruntime:{there.version}"
    pairs = outcomes(g, outputs, usual, feeds, there, tmp_path, judge=here, runtimes=named)
    assert op_counts(onnx.load(tmp_path / "out.onnx"))["ConcatFromSequence"] == 2
    assert len(pairs) >= len(masks) - 2  # An old release may refuse an empty batch.
    assert_alike(pairs, 1e-4)


def test_a_guard_clears_what_it_cleared(there, tmp_path):
    g, sizes = Graph(), test_missing_values.SIZES[0]
    x = g.input("B", 6, 8, fill=test_missing_values.spoiled(np.nan))
    states = g.input("B", 7, 8)
    query, key, value = (test_missing_values.projected(g, each) for each in (x, states, states))
    outputs = [test_missing_values.guarded(g, scores_of(g, query, key)) @ value]
    (pair,) = outcomes(g, outputs, sizes, g.feeds([sizes]), there, tmp_path)
    assert np.isfinite(*pair[0].values()).all()
    assert_alike([pair], 1e-4)


def affine(g, y, *shape):
    return y * g.weight(*shape, 64, mean=1) + g.weight(*shape, 64)


def by_hand(g, x):
    centred = x - g.mean(x)
    return affine(g, centred * g.Reciprocal(g.Sqrt(g.mean(centred * centred) + 1e-5)))


def with_dropped_axes(g, x):
    centred = x - g.unsqueeze(g.mean(x, keepdims=0), 2)
    return affine(g, centred / g.Sqrt(g.mean(centred**2.0) + 1e-5))


def read_twice(g, x):
    y = normalised(g, x)
    return affine(g, y) + y


NORMS = {
    "by_hand": by_hand,
    "no_parameters": normalised,
    "no_bias": lambda g, x: normalised(g, x) * g.weight(64),
    "padded_parameters": lambda g, x: affine(g, normalised(g, x), 1, 1),
    "two_axes": lambda g, x: affine(g, normalised(g, x, 1, 2), 4),
    "first_axis": lambda g, x: normalised(g, x, 0),
    "dropped_axes": with_dropped_axes,
    "read_twice": read_twice,
    "after_a_cast": lambda g, x: layer_norm(g, g.cast(g.cast(x, np.float16)), 64),
    "whole_exponent": lambda g, x: affine(g, (d := x - g.mean(x)) / g.Sqrt(g.mean(d**2) + 1e-5)),
}


def air_pressures(rng, shape):
    return 1013 + rng.standard_normal(shape)


@pytest.mark.parametrize("name", [*NORMS, "float16"])
def test_a_norm_keeps_its_digits_on_rows_far_from_zero(name, there, tmp_path):
    if name == "after_a_cast" and there.version < "1.18":
        pytest.skip("This release cannot load the original.")
    g, sizes = Graph(14, np.float16 if name == "float16" else np.float32), {"B": 32}
    y = NORMS.get(name, by_hand)(g, g.input("B", 4, 64, fill=air_pressures))
    (pair,) = outcomes(g, [y], sizes, g.feeds([sizes]), there, tmp_path)
    assert op_counts(onnx.load(tmp_path / "out.onnx"))["ms.LayerNormalization"] == 1
    assert_alike([pair], 0.02)


def through_a_reshape(g, x):
    centred = g.reshape(x - g.mean(x), 0, 4, 64)
    return affine(g, centred / g.Sqrt(g.mean(centred**2.0) + 1e-5))


@cases(
    standard_ops=(by_hand, {"target": "onnx"}),
    in_its_parts=(through_a_reshape, {"target": "onnx", "opset": 16}),
    switched_off=(through_a_reshape, {"disable": "layernorm"}),
    of_unknown_rank=(lambda g, x: by_hand(g, g.Squeeze(x)), {}),
    twice=(lambda g, x: layer_norm(g, x, 64) + layer_norm(g, x, 64), {}),
)
def test_a_norm_keeps_its_digits_however_it_is_written_out(case, there, tmp_path):
    (build, options), g, sizes = case, Graph(14), {"B": 32}
    y = build(g, g.input("B", 4, 64, fill=air_pressures))
    (pair,) = outcomes(g, [y], sizes, g.feeds([sizes]), there, tmp_path, **options)
    assert_alike([pair], 0.02)


@pytest.mark.parametrize("opset", [11, 18])
def test_a_norm_that_the_runtime_joins_itself_is_not_centred(opset, there, tmp_path):
    g, sizes = Graph(opset), {"B": 32}
    y = layer_norm(g, g.input("B", 4, 64, fill=air_pressures), 64)
    pairs = outcomes(g, [y], sizes, g.feeds([sizes]), there, tmp_path)
    assert op_counts(onnx.load(tmp_path / "out.onnx")) == {"ms.LayerNormalization": 1}
    assert_alike(pairs, 1e-5)
