"""Batches that the original broadcasts, and empty ones."""

from contextlib import suppress
from itertools import product

import numpy as np
import pytest

import onnxfuse
from tests.support import runtime
from tests.support.blocks import (
    HEADS_FIRST,
    added_padding,
    cases,
    dense,
    encoder_layer,
    every_target,
    scores_of,
)
from tests.support.check import op_counts
from tests.support.graphs import Graph
from tests.support.judge import NEWEST, Original

USUAL = {"B": 2, "S": 4, "L": 5, "P": 3}


def ids(g, *shape):
    return g.input(*shape, dtype=np.int64, fill=lambda rng, sizes: rng.integers(0, 12, sizes))


def embedded(g, tokens=None):
    return g.Gather(g.weight(12, 8, spread=1), tokens or ids(g, "B", "S"))


def heads(g, x):
    return g.transpose(g.reshape(x, 0, 0, 2, 4), *HEADS_FIRST)


def attended(g, x, key, value, bias=None):
    scores = scores_of(g, heads(g, dense(g, x)), key)
    y = g.Softmax(scores if bias is None else scores + bias) @ value
    return x + dense(g, g.reshape(g.transpose(y, *HEADS_FIRST), 0, 0, 8))


def encoded(g, x, bias):
    for _ in range(2):
        x = encoder_layer(g, x, lambda scores: scores + bias)
    return x


def encoder(g):
    return [encoded(g, embedded(g) + embedded(g), added_padding(g, g.mask("B", "S")))]


def classifier(g):
    return [g.Gather(encoder(g)[0], 0, axis=1)]


def pooled_under_another_mask(g):
    x = encoded(g, embedded(g), added_padding(g, mask := g.mask("B", "S")))
    return [g.reduce("Sum", x * g.unsqueeze(g.cast(mask), 2), 1)]


def pooled_by_a_mask_that_is_looked_up(g):
    tokens, mask = ids(g, "B", "S"), g.mask("B", "S")
    own_rows = g.Gather(mask, g.Range(0, g.size(tokens, 0), 1))
    x = encoded(g, embedded(g, tokens), added_padding(g, own_rows))
    return [g.reduce("Sum", x * g.unsqueeze(g.cast(mask), 2), 1)]


def over_encoder_states(g):
    x, states = embedded(g), g.input("B", "L", 8)
    bias = added_padding(g, g.mask("B", "L"))
    for _ in range(2):
        x = attended(g, x, heads(g, dense(g, states)), heads(g, dense(g, states)), bias)
    return [x]


def with_a_bias_for_each_head(g):
    x, states = embedded(g), g.input("B", "L", 8)
    key, value = (heads(g, dense(g, states)) for _ in range(2))
    return [attended(g, x, key, value, g.input("B", 2, "S", "L"))]


def of_queries_keys_and_values(g):
    query, key, value = (g.input("B", 2, "S", 4) for _ in range(3))
    return [g.Softmax(scores_of(g, g.Softmax(scores_of(g, query, key)) @ value, key)) @ value]


def of_one_tensor(g):
    x = heads(g, g.input("B", "S", 8))
    y = g.Softmax(scores_of(g, x, x) + g.input("B", 1, 1, "S")) @ x
    return [g.reshape(g.transpose(y, *HEADS_FIRST), 0, 0, 8)]


def over_states_named_alike(g):
    x, states = g.input("B", "S", 8), g.input("B", "S", 8)
    key, value = dense(g, states), dense(g, states)
    return [g.Softmax(dense(g, x) @ g.transpose(key, 0, 2, 1)) @ value]


def regrouped_by_another_input(g):
    """Each label has several sentences, and the file calls both counts a batch."""
    labels, x = g.input("B"), encoded(g, embedded(g), 0.0)
    return [g.reduce("Sum", g.reshape(x, g.size(labels, 0), -1, 8), 1)]


def feeds_that_run(g, model, name, lengths):
    """Each input has its own length for the axes of this name."""
    rng, feeds = np.random.default_rng(0), []
    for choice in product(lengths, repeat=len(g.inputs)):
        feed = {
            each: np.asarray(fill(rng, [(USUAL | {name: n}).get(d, d) for d in shape]), dtype)
            for n, (each, (shape, dtype, fill)) in zip(choice, g.inputs.items(), strict=True)
        }
        with suppress(Exception):
            runtime.run(model, [feed])
            feeds.append(feed)
    return feeds


MODELS = {
    each.__name__: each
    for each in (
        encoder,
        classifier,
        pooled_under_another_mask,
        pooled_by_a_mask_that_is_looked_up,
        over_encoder_states,
        with_a_bias_for_each_head,
        of_queries_keys_and_values,
        of_one_tensor,
        over_states_named_alike,
        regrouped_by_another_input,
    )
}


@pytest.mark.parametrize(
    "options",
    [{}, {"target": "ort", "runtimes": NEWEST}, {"target": "onnx"}],
    ids=["default", "newest", "onnx"],
)
@cases(**MODELS)
def test_whatever_the_original_broadcasts_or_takes_empty(case, options):
    g = Graph()
    model = g.model(*case(g), sizes=[USUAL])
    uneven = feeds_that_run(g, model, "B", (1, 3))
    assert len(uneven) > 2
    others = feeds_that_run(g, model, "S", (1, 4)), feeds_that_run(g, model, "B", (0, 1))
    empty = (feeds_that_run(g, model, name, (0,)) for name in "SL")
    feeds = [feed for each in (uneven, *others, *empty) for feed in each]
    result, _ = Original(model, feeds).optimize(**options)
    assert op_counts(result)["Softmax"] == 0


@cases(
    classifier=classifier,
    pooled=pooled_under_another_mask,
    looked_up=pooled_by_a_mask_that_is_looked_up,
)
def test_every_product_still_skips_padding(case):
    g = Graph()
    model, report = onnxfuse.optimize(g.model(*case(g), sizes=[USUAL]), target="ort", verify=False)
    ranks = {each.name: len(each.type.tensor_type.shape.dim) for each in model.graph.value_info}
    first_layer = [node for node in model.graph.node if node.op_type in ("MatMul", "Gemm")][:6]
    assert report.fusions["padding"] and {ranks[node.input[0]] for node in first_layer} == {2}


@every_target
def test_beams_share_a_cache_that_is_not_copied(target):
    g = Graph()
    key, value = (g.input("B", 2, "L", 4) for _ in range(2))
    model = g.model(attended(g, embedded(g), key, value), sizes=[USUAL])
    feeds = feeds_that_run(g, model, "B", (0, 1, 3))
    feeds = [each for each in feeds if each[key.name].shape == each[value.name].shape]
    assert len(feeds) > 4
    result, _ = Original(model, feeds).optimize(target=target)
    reshaped = {n.output[0] for n in result.graph.node if key.name in n.input[:1]} | {key.name}
    copies = ("Expand", "Pad", "Transpose")
    assert not [n for n in result.graph.node if n.op_type in copies and n.input[0] in reshaped]


@every_target
def test_a_cache_may_come_in_empty_with_a_batch_of_one(target):
    g = Graph()
    x = embedded(g)
    cache = [g.Concat(g.input("B", 2, "P", 4), heads(g, dense(g, x)), axis=2) for _ in range(2)]
    model = g.model(attended(g, x, *cache), *cache, sizes=[USUAL])
    (prompt,) = g.feeds([USUAL | {"B": 3, "P": 0}])
    prompt |= {name: past[:1] for name, past in prompt.items() if past.ndim == 4}
    feeds = [prompt, *g.feeds([USUAL, USUAL | {"B": 0}])]
    Original(model, feeds).optimize(target=target)


def test_nothing_is_stretched_that_the_original_refuses_to_stretch():
    g = Graph()
    tokens = ids(g, "B", "S")
    x = embedded(g, tokens) + embedded(g)
    for _ in range(2):
        split = g.reshape(x, g.size(tokens, 0), g.size(tokens, 1), -1, 4)
        query = g.transpose(split, *HEADS_FIRST)
        y = g.transpose(g.Softmax(scores_of(g, query, query)) @ query, *HEADS_FIRST)
        x = dense(g, g.reshape(y, g.size(tokens, 0), g.size(tokens, 1), -1))
    model = g.model(x, sizes=[USUAL])
    result, _ = Original(model, feeds_that_run(g, model, "B", (1, 3))).optimize(runtimes=NEWEST)
    assert op_counts(result)["Expand"] == op_counts(result)["Shape"] == 0


def test_several_unmasked_layers_of_a_fixed_length_are_padded_once_each():
    g = Graph()
    x = g.input("B", 6, 8)
    for _ in range(3):
        y = attended(g, x, heads(g, dense(g, g.Tanh(x))), heads(g, dense(g, x)))
        x = x + g.Reshape(y, g.sizes(-1, 6, 8), allowzero=1)
    result, _ = Original(g.model(x), g.feeds([{"B": 2}, {"B": 0}])).optimize()
    assert (op_counts(result)["Pad"], op_counts(result)["ms.FusedAttention"]) == (3, 3)


def test_attention_at_opset_8_is_no_function():
    g = Graph(8)
    x = g.input(2, 3, 8)
    y = g.Softmax(dense(g, x) @ g.transpose(x, 0, 2, 1), axis=2) @ x
    result, _ = Original(g.model(y), g.feeds()).optimize(opset=8)
    assert op_counts(result)["ms.MultiHeadAttention"] == 1


def test_an_earlier_output_can_still_have_its_padding_skipped():
    g = Graph()
    first = onnxfuse.optimize(g.model(*encoder(g), sizes=[USUAL]), verify=False).model
    assert onnxfuse.optimize(first, skip_padding=True).report.fusions["padding"] == 1
    assert op_counts(onnxfuse.optimize(first, runtimes=NEWEST).model)["Min"] == 0
