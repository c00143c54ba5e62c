"""Models with a cache: `--last-token`, globs, generating in parity, and advice."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import onnxfuse
from tests.rules.skip.test_padding import encoder, masked_mean
from tests.support.graphs import Graph
from tests.support.networks import parse

MODELS = Path(__file__).parents[1] / "models"
DECODER = MODELS / "tiny_decoder.onnx"
RANDOM = np.random.default_rng(0)
TABLE, HEAD = RANDOM.standard_normal((40, 32)), RANDOM.standard_normal((32, 40))
BRANCH = """{0} () => (float[] {0}_logits, float[] {0}_cache) {{
    {0}_cache = {1}  {0}_mean = ReduceMean<axes = [1]>({0}_cache)  {0}_h = Add(e, {0}_mean)
    {0}_logits = MatMul({0}_h, head) }}"""


def merged(step="Concat<axis = 1>(past, e)", names=("past", "present"), opset=17):
    """A decoder whose flag picks between a prompt and a step."""
    text = f"""(int64[B, S] ids, float[B, P, 32] past, bool[1] flag)
        => (float[B, S, 40] logits, float[B, T, 32] present) {{
        e = Gather(table, ids)
        logits, present = If<then_branch = {BRANCH.format("a", step)},
            else_branch = {BRANCH.format("b", "Identity(e)")}>(flag) }}"""
    text = text.replace("past", names[0]).replace("present", names[1])
    return parse(text, opset, table=TABLE, head=HEAD, drift=np.array(1.004))


def run(model, feed):
    return ort.InferenceSession(model.SerializeToString()).run(None, feed)


@pytest.mark.parametrize("length", [1, 6])
def test_last_token_gives_the_last_position_and_the_whole_cache(length):
    ids = RANDOM.integers(256, size=(2, length))
    feed = {"input_ids": ids, "attention_mask": np.ones((2, length + 3), int)}
    feed["position_ids"] = np.tile(np.arange(3, 3 + length), (2, 1))
    for value in (original := onnx.load(DECODER)).graph.input[3:]:
        feed[value.name] = RANDOM.standard_normal((2, 2, 3, 16), np.float32)
    result, report = onnxfuse.optimize(original, last_token=True, verify=False)
    (logits, *cache), (last, *own_cache) = run(original, feed), run(result, feed)
    np.testing.assert_allclose(last, logits[:, -1:], atol=1e-4)
    np.testing.assert_allclose(own_cache, cache, atol=1e-4)
    assert last.shape == (2, 1, 256) and report.fusions["unread-rows"] == 1


@pytest.mark.parametrize("opset", [9, 17])
def test_last_token_prunes_in_both_branches(opset):
    report = onnxfuse.optimize(merged(opset=opset), last_token=True).report
    assert (report.fusions["unread-rows"], report.parity.status) == (2, "passed")


def test_verify_takes_last_token_and_a_second_run_keeps_the_model():
    result = onnxfuse.optimize(merged(), last_token=True).model
    assert onnxfuse.verify(merged(), result).status == "failed"
    assert onnxfuse.verify(merged(), result, last_token=True).status == "passed"
    assert onnxfuse.verify(merged(), merged(), last_token=True).status == "failed"
    assert onnxfuse.optimize(result, last_token=True).model == result


@pytest.mark.parametrize("name", ["tiny_bert", "tiny_classifier"])
def test_last_token_needs_logits_for_each_position(name):
    with pytest.raises(onnxfuse.InputError, match="--last-token: no output holds logits"):
        onnxfuse.optimize(MODELS / f"{name}.onnx", last_token=True)


def test_outputs_takes_globs():
    result = onnxfuse.optimize(DECODER, outputs=["present.?.k*", "logits"], verify=False).model
    assert [v.name for v in result.graph.output] == ["logits", "present.0.key", "present.1.key"]
    with pytest.raises(onnxfuse.InputError, match=r"no output 'past\*'"):
        onnxfuse.optimize(DECODER, outputs="past*")


@pytest.mark.parametrize("names", [("past", "present"), ("memory_in", "memory_out")])
def test_parity_generates_through_both_branches(names):
    parity = onnxfuse.verify(merged(names=names), merged(names=names))
    assert (parity.generated.steps, parity.generated.agreeing) == (8, parity.generated.tokens)
    assert parity.coverage.branches_taken == 2


def test_an_error_that_grows_in_the_cache_misses_the_budget():
    drifting = merged("Concat<axis = 1>(grown, e)")
    drifting.graph.node.insert(0, onnx.helper.make_node("Mul", ["past", "drift"], ["grown"]))
    parity = onnxfuse.verify(merged(), drifting, max_error=0.01)
    assert parity.status == "failed" and "of generating" in parity.failing_case


def test_a_model_without_a_cache_does_not_generate():
    assert onnxfuse.optimize(MODELS / "tiny_classifier.onnx").report.parity.generated is None


def test_a_budget_is_judged_on_generating_and_the_branches_are_watched():
    loud = merged()
    table = TABLE * np.where(np.arange(32) == 3, 300, 1)
    loud.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.float32(table), "table"))
    head = np.float32(HEAD / np.where(np.arange(32) == 3, 300, 1)[:, None])
    loud.graph.initializer[1].CopyFrom(onnx.numpy_helper.from_array(head, "head"))
    report = onnxfuse.optimize(loud, precision="int8-dynamic", max_error=0.05).report
    assert report.parity.generated.steps == 8 and "of generating" in report.shrink.timed_on
    assert "head" not in report.shrink.kept_wide  # Without smoothing, its error is near 1.


def test_a_decoder_is_told_of_last_token_until_it_has_it():
    def advice(**options):
        return " ".join(onnxfuse.optimize(DECODER, verify=False, **options).report.suggestions)

    assert "--last-token" in advice() and "--last-token" not in advice(last_token=True)


def test_the_advice_on_outputs_can_be_pasted():
    x, mask = encoder(g := Graph())
    model = g.model(x, masked_mean(g, x, mask))
    flag, name, *_ = onnxfuse.optimize(model, verify=False).report.suggestions[0].split()
    assert flag == "--outputs" and onnxfuse.optimize(model, outputs=name).report.fusions["padding"]


@pytest.mark.parametrize(("width", "is_told"), [(64, False), (1024, True)])
def test_auto_is_named_where_products_take_the_time(width, is_told):
    text = f"(float[N, {width}] x) => (float[N, {width}] y) {{ y = MatMul(x, w) }}"
    model = parse(text, w=RANDOM.standard_normal((width, width)))
    suggestions = onnxfuse.optimize(model, verify=False).report.suggestions
    assert any(each.startswith("--precision auto") for each in suggestions) == is_told


@pytest.mark.parametrize(
    ("output", "is_cut"),
    [
        ("float[B, S, 40] y", True),
        ("float[B, S, 32] logits", True),
        ("float[B, S, 32] encoder_out", False),
        ("float[B, S, 40] present_key", False),
    ],
)
def test_only_logits_are_cut(output, is_cut):
    name, head = output.split()[-1], HEAD[:, : 40 if "40" in output else 32]
    text = f"(int64[B, S] ids) => ({output}) {{ e = Gather(table, ids)  {name} = MatMul(e, head) }}"
    model = parse(text, table=TABLE, head=head)
    if is_cut:
        notes = onnxfuse.optimize(model, last_token=True).report.notes
        assert f"{name} has only the last position along 'S'; pad on the left." in notes
    else:
        with pytest.raises(onnxfuse.InputError, match="no output holds logits"):
            onnxfuse.optimize(model, last_token=True)


@pytest.mark.parametrize("fixed", [{"sequence": 8}, {"sequence": 1, "past": 15, "total": 16}])
def test_fixed_lengths_rule_out_generating_and_the_summary_says_so(fixed):
    parity = onnxfuse.optimize(DECODER, fix_dims=fixed).report.parity
    assert parity.status == "passed" and "did not generate" in " ".join(parity.notes)


def test_expected_logits_of_every_position_are_cut_too():
    feed = {"ids": np.array([[1, 2, 3]]), "past": np.zeros((1, 0, 32), np.float32)}
    feed["flag"] = np.array([False])
    expect = dict(zip(("logits", "present"), run(merged(), feed), strict=True))
    report = onnxfuse.optimize(merged(), last_token=True, inputs=feed, expect=expect).report
    assert report.expected.status == "passed"


@pytest.mark.parametrize(("keys", "scale"), [("past", 1), ("own", 0.5)])
def test_a_query_is_scaled_beforehand_where_the_keys_are_fed(keys, scale):
    text = f"""(float[B, S, 8] x, float[B, 2, P, 4] past) => (float[B, 2, S, 4] y) {{
        p = MatMul(x, w)  r = Reshape(p, heads)  q = Transpose<perm = [0, 2, 1, 3]>(r)
        own = Tanh(past)  k = Transpose<perm = [0, 1, 3, 2]>({keys})
        s = MatMul(q, k)  t = Mul(s, half)  a = Softmax<axis = -1>(t)  y = MatMul(a, {keys}) }}"""
    model = parse(text, w=HEAD[:8, :8], heads=np.array([0, 0, 2, 4]), half=np.array(0.5))
    result = onnxfuse.optimize(model, target="ort").model
    (kernel,) = (node for node in result.graph.node if node.op_type == "MultiHeadAttention")
    assert onnx.helper.get_node_attr_value(kernel, "scale") == scale
    assert onnxfuse.optimize(result, target="ort").model == result


def recurrent(ids, logits, steps="l = MatMul(h, head)", last="Identity(l)", axis=0):
    """Each position reads those before it along `axis` of the tokens."""
    text = f"""(int64[{ids}] ids) => (float[{logits}] logits) {{
        e = Gather(table, ids)  c = CumSum(e, axis)  h = Tanh(c)  {steps}  logits = {last} }}"""
    return parse(
        text, table=TABLE / 4, head=HEAD, axis=np.array(axis), joined=np.array([1, -1, 40])
    )


SWAP = "Transpose<perm = [1, 0, 2]>(l)"
JOINED = "Reshape(l, joined)"
QUANTIZED = "q, s, z = DynamicQuantizeLinear(h)  d = DequantizeLinear(q, s, z)  l = MatMul(d, head)"


@pytest.mark.parametrize(
    ("model", "shape", "axis"),
    [
        (recurrent("A, C", "A, C, 40"), (5, 2), 0),
        (recurrent("A, C", "A, C, 40", axis=1), (2, 5), 1),
        (recurrent("batch, seq", "batch, seq, 40"), (5, 2), 0),  # The names are wrong.
        (recurrent("?, ?", "?, ?, 40", last=SWAP, axis=1), (2, 5), 0),
        (recurrent("A, 1", "A, 1, 40"), (5, 1), 0),
        (recurrent("5, 2", "5, 2, 40"), (5, 2), 0),
        (recurrent("A, C", "A, C, 40", QUANTIZED), (5, 2), 0),
    ],
)
def test_the_axis_of_the_positions_is_found_by_experiment(model, shape, axis):
    feed = {"ids": RANDOM.integers(40, size=shape)}
    result = onnxfuse.optimize(model, last_token=True).model
    np.testing.assert_allclose(
        run(result, feed)[0], run(model, feed)[0].take([-1], axis), atol=1e-4
    )
    assert onnxfuse.optimize(result, last_token=True).model == result


def test_verify_does_not_take_the_last_row_for_the_last_position():
    model = recurrent("A, C", "A, C, 40")
    text = """(int64[A, C] ids) => (float[?, ?, 40] logits) { e = Gather(table, ids)
        c = CumSum(e, axis)  h = Tanh(c)  l = MatMul(h, head)
        logits = Gather<axis = %d>(l, end) }"""
    weights = {"table": TABLE / 4, "head": HEAD, "axis": np.array(0), "end": np.array([-1])}
    right, wrong = (parse(text % axis, **weights) for axis in (0, 1))
    assert onnxfuse.verify(model, right, last_token=True).status == "passed"
    assert onnxfuse.verify(model, wrong, last_token=True).status == "failed"


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (recurrent("A, C", "A, C, 40", "l = MatMul(e, head)"), "nor do their names"),
        (recurrent("A, C", "A, C, 40", last="Softmax<axis = 1>(l)"), "does not show which axis"),
        (recurrent("B, S", "1, ?, 40", last=JOINED, axis=1), "all rows on one axis"),
        (recurrent("B, S", "B, 40, S", last="Transpose<perm = [0, 2, 1]>(l)", axis=1), "last, and"),
    ],
)
def test_logits_whose_positions_do_not_show_are_refused(model, message):
    with pytest.raises(onnxfuse.InputError, match=message):
        onnxfuse.optimize(model, last_token=True)
    with pytest.raises(onnxfuse.InputError, match=message):
        onnxfuse.verify(model, model, last_token=True)
