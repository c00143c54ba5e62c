"""Each fact about inputs and outputs needs evidence, and says which."""

import json

import numpy as np
import pytest

from onnxfuse import InputError, verify
from onnxfuse.options import RunOptions
from onnxfuse.parity.reference import Reference
from tests.support.networks import TOKENIZER, parse, save

RNG = np.random.default_rng(0)


@pytest.fixture
def signature_of(tmp_path):
    def find(model, config=None, **options):
        if config:
            (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8")
        with Reference(save(model, tmp_path), RunOptions(**options), home=tmp_path) as reference:
            return reference.original.confirmed

    return find


def head(last, name="y", width=20):
    text = f"(float[N,8] x) => (float[] {name}) {{ h = MatMul(x, w) {name} = {last} }}"
    return parse(text, w=RNG.normal(size=(8, width)), gain=np.ones(width))


LABELS = {"id2label": {str(n): f"class {n}" for n in range(20)}}


@pytest.mark.parametrize(
    ("model", "config", "kind", "source"),
    [
        (head("Softmax(h)"), None, "classes", "experiment"),
        (head("LogSoftmax(h)"), None, "classes", "experiment"),
        (head("Sigmoid(h)"), None, "thresholds", "experiment"),
        (head("LayerNormalization(h, gain)"), None, "embedding", "graph"),
        (head("Identity(h)", width=1), None, "score", "experiment"),
        (head("Identity(h)"), None, "numbers", "guess"),
        (head("Identity(h)", "logits"), None, "classes", "guess"),
        (head("Identity(h)"), LABELS, "classes", "config"),
        (head("Identity(h)"), LABELS | {"problem_type": "regression"}, "numbers", "config"),
        (head("Identity(h)", width=3), LABELS, "numbers", "guess"),
        (
            head("Identity(h)", width=2),
            {"id2label": {0: "LABEL_0", 1: "LABEL_1"}},
            "numbers",
            "guess",
        ),
        (
            head("Identity(h)"),
            LABELS | {"problem_type": "multi_label_classification"},
            "thresholds",
            "config",
        ),
    ],
)
def test_the_kind_of_an_output(model, config, kind, source, signature_of):
    (known,) = signature_of(model, config).kinds.values()
    assert (known.value.kind, known.source) == (kind, source)


def test_the_user_has_the_last_word(signature_of):
    known = signature_of(head("Softmax(h)"), output_kinds={"y": "numbers"}).kinds["y"]
    assert (known.value.kind, known.source) == ("numbers", "user")


@pytest.mark.parametrize(
    ("stated", "cause"),
    [
        ({"z": "classes"}, "no output 'z'"),
        ({"y": "logits"}, "the kinds are"),
        ({"y": "classes:last"}, "take a value"),
        ({"y": "score:1"}, "take a value"),
        ({"y": "classes:5"}, "none is number 5"),
        ({"y": "classes:0"}, "in each example"),
        ({"y": "score"}, "more than one number"),
    ],
)
def test_a_bad_kind_names_its_cause(stated, cause):
    model = head("Identity(h)")
    with pytest.raises(InputError, match=cause):
        verify(model, model, output_kinds=stated, max_error=0.1)


@pytest.mark.parametrize(
    ("declared", "body", "shape", "axes"),
    [
        ("N,4", "y = Tanh(x)", (5, 4), (0, 0)),
        ("5,4", "y = Tanh(x)", (5, 4), (0, 0)),
        ("N,4", "y = Transpose(x)", (4, 4), (0, 1)),
        ("T,N,4", "y = CumSum(x, zero)", (5, 3, 4), (1, 1)),
        ("5,N,4", "y = Tanh(x)", (5, 3, 4), (1, 1)),
        ("5,time,4", "y = Tanh(x)", (5, 3, 4), (0, 0)),
        ("1,N,4", "y = Tanh(x)", (1, 3, 4), None),
        ("N,2,4", "y = Flatten<axis = 2>(x)", (5, 2, 4), (0, 0)),
        ("N", "y = CumSum(x, zero)", (5,), None),
    ],
)
def test_rows_are_examples_if_their_results_follow_them(declared, body, shape, axes, signature_of):
    model = parse(f"(float[{declared}] x) => (float[] y) {{ {body} }}", zero=0)
    batch = signature_of(model, inputs={"x": RNG.normal(size=shape).astype("f")}).batch
    assert (batch and (batch.inputs["x"], batch.outputs["y"])) == axes


def pooler(mask, seen, table, dtype="int64"):
    text = f"""(int64[N,T] ids, {dtype}[N,T] {mask}) => (float[N,16] pooled) {{
        e = Gather(table, ids) f = Cast<to = 1>({mask}) s = {seen} m = Unsqueeze(s, two)
        k = Mul(e, m) pooled = ReduceSum<keepdims = 0>(k, one) }}"""
    return parse(text, table=table, one=[1], two=[2], unit=1.0)


TABLE = RNG.normal(size=(4, 16))
POLARITIES = pytest.mark.parametrize(("seen", "hides"), [("Identity(f)", 0), ("Sub(unit, f)", 1)])


@POLARITIES
@pytest.mark.parametrize(("name", "dtype"), [("padding_mask", "bool"), ("attention_mask", "int64")])
def test_text_is_masked_as_the_model_wants_whatever_the_name(name, dtype, seen, hides, tmp_path):
    (tmp_path / "tokenizer.json").write_text(json.dumps(TOKENIZER), encoding="utf-8")
    (lines := tmp_path / "lines.txt").write_text("red fox red\nfox\nred fox\n", encoding="utf-8")
    original = save(pooler(name, seen, TABLE, dtype), tmp_path)

    def status(row):
        other = pooler(name, seen, TABLE + np.eye(4)[row][:, None], dtype)
        return verify(original, other, inputs=lines, max_error=0.01)

    assert status(0).status == "passed"  # Only padding reads that row.
    assert "lines.txt, line 2" in status(2).message
    with Reference(original, RunOptions(), home=tmp_path) as reference:
        assert reference.original.confirmed.masks[0].shown.hides == hides


def test_a_mask_that_hides_nothing_hides_nothing_from_the_check(signature_of):
    text = "(int64[N,T] ids, int64[N,T] mask) => (float[N,T,16] y) { y = Gather(table, ids) }"
    assert signature_of(parse(text, table=TABLE)).masks[0].shown is None
    feed = {"ids": np.array([[1, 2, 0], [2, 3, 1]]), "mask": np.array([[1, 1, 0], [1, 1, 1]])}
    models = (parse(text, table=TABLE + bias * np.eye(4)[0][:, None]) for bias in (0, 1))
    assert verify(*models, inputs=feed, max_error=0.01).status == "failed"
