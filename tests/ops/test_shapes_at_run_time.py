"""Whatever inference claims holds in onnxruntime, on every small input that it accepts."""

import itertools
import re

import numpy as np
import onnx_ir as ir
import pytest

from onnxfuse.graph.facts import Facts, constant_tensor
from onnxfuse.graph.schemas import first_opset
from onnxfuse.ops import OPS, control, einsum, layout, windows
from onnxfuse.ops.inference import infer_model
from onnxfuse.ops.onnx_inference import DISPUTED, TRUSTED
from tests.ops.edge_sizes import parse, session

X, IMAGE, LINE = "float[A,B,C] x", "float[A,4,B,C] x", "float[A,2,B] x"
SIZES = "s = Shape (x) a = Gather (s, [0]) b = Gather (s, [1]) c = Gather (s, [2])"
SCALARS = "s = Shape (x) a = Gather (s, {0}) b = Gather (s, {1})"
WINDOW = [
    f"kernel_shape = [3], strides = [{stride}], dilations = [{dilation}], {padding}"
    for stride in (1, 2, 3)
    for dilation in (1, 2)
    for padding in (
        "pads = [0, 0]",
        "pads = [1, 2]",
        'auto_pad = "SAME_UPPER"',
        'auto_pad = "VALID"',
    )
]
QUANTIZED = "q, k, z = DynamicQuantizeLinear (x) u = QuantizeLinear (w, k, z)"
CASES = [
    *(
        (LINE, f"y = {op} <{window}, ceil_mode = {ceil}> (x)")
        for op in ("MaxPool", "AveragePool", "LpPool")
        for window in WINDOW
        for ceil in (0, 1)
    ),
    *(
        (f"{LINE}, float[2,2,3] w", f"y = {op} <{window}> (x, w)")
        for op in ("Conv", "ConvTranspose")
        for window in WINDOW
        if op != "Conv" or "SAME" not in window or "dilations = [1]" in window
    ),
    *(
        ("float[A,B] x, float[C,D] z", f'y = Einsum <equation = "{equation}"> (x, z)')
        for equation in (
            "bk,bk->b",
            "ij,jk",
            "...k,...k->...",
            "ij,ij->ji",
            "i...,j...",
            "ii,jk->ik",
        )
    ),
    *(
        (
            X,
            f"{SIZES} m = Mul (a, b) n = Mul (b, c) d = Sub (a, b) "
            f"t = Concat <axis = 0> ({target}) "
            f"y = Reshape <allowzero = {literal}> (x, t)",
        )
        for target in (
            "[-1], n",
            "m, c",
            "c, b, a",
            "[-1], c",
            "a, [-1]",
            "d, c",
            "[0], n",
            "b, [-1], a",
        )
        for literal in (0, 1)
    ),
    *(
        (X, f"{SIZES} d = Sub (a, c) y = Slice (x, {start}, {end}, [1], [{step}])")
        for start, end in (
            ("[0]", "a"),
            ("a", "c"),
            ("[1]", "[-1]"),
            ("d", "b"),
            ("[-2]", "[-9]"),
            ("a", "[9223372036854775807]"),
        )
        for step in (1, 2, -1)
    ),
    *(
        (X, f"{SCALARS} y = Range ({bounds})")
        for bounds in ("a, b, {1}", "{0}, a, {2}", "a, b, {-1}")
    ),
    *(
        (X, f"{SIZES} {body}")
        for body in (
            "t = Concat <axis = 0> (a, [2], c) y = Tile (x, t)",
            "t = Concat <axis = 0> (c, [1], a) y = Expand (x, t) z = ConstantOfShape (t)",
            "t = Concat <axis = 0> (a, [-1]) y = Pad (x, t, , [1])",
            "t = Concat <axis = 0> (a, c) y, z = Split <axis = 1> (x, t)",
            "d = Sub (a, b) e = Div (a, [2]) f = Max (d, c) g = Min (a, b) h = ReduceProd (s)",
            "y = Resize <axes = [1]> (x, , , c)",
        )
    ),
    *(
        (X, body)
        for body in (
            "y, z, w = Split <axis = 1, num_outputs = 3> (x)",
            "y = Size (x) z = Flatten <axis = -1> (x) w = Transpose (x) v = Unsqueeze (x, [-1, 0])",
            "y = Squeeze (x, [1])",
            "y = Squeeze (x)",
            "y = Trilu (x) z = Gather <axis = 1> (x, [0, 0])",
            "y = ArgMax (x) z = ArgMin <keepdims = 0> (x)",
            "y, z = TopK (x, [1])",
            "y = Hardmax (x) z = LpNormalization (x)",
            "y = NonZero (x) z = CastLike (y, x) w, m = Dropout (x) v = Bernoulli (x)",
            "y = RandomNormalLike (x) z = RandomUniformLike (x)",
            "y = RandomNormal <shape = [2, 0]> () z = RandomUniform <shape = [1]> ()",
            "y = Resize (x, , [1.0, 1.0, 0.7])",
            "y = Resize (x, , [1.5, 0.6, 1.0])",
            "y = Resize (x, , , [2, 3, 1])",
            'y = Resize <keep_aspect_ratio_policy = "not_larger"> (x, , , [2, 3, 1])',
            "q, k, z = DynamicQuantizeLinear (x) y = DequantizeLinear (q, k, z)",
        )
    ),
    *(
        (IMAGE, body)
        for body in (
            "y = DepthToSpace <blocksize = 2> (x)",
            "y = SpaceToDepth <blocksize = 2> (x)",
            "y = GlobalAveragePool (x) z = GlobalMaxPool (x)",
            "y = LRN <size = 3> (x)",
            "y = MeanVarianceNormalization (x)",
        )
    ),
    (X, "y = GlobalLpPool (x)", 17),
    (X, "y = Upsample (x, [1.0, 1.0, 1.5])", 9),
    (f"{IMAGE}, float[4] w", "y = BatchNormalization (x, w, w, w, w)"),
    (f"{IMAGE}, float[4] w", "y = GroupNormalization <num_groups = 2> (x, w, w)"),
    (f"{IMAGE}, float[D,2,1,2] g", "y = GridSample (x, g)"),
    ("float[1,2,3,3] x, float[A,4] r, int64[B] i", "y = RoiAlign (x, r, i)", 16),
    ("float[1,A,4] x, float[1,B,C] s", "y = NonMaxSuppression (x, s, [2])"),
    (f"{LINE}, float[3,2,2] w", f"{QUANTIZED} y = ConvInteger <strides = [2]> (q, u)"),
    (f"{LINE}, float[3,2,2] w", f"{QUANTIZED} y = QLinearConv (q, k, z, u, k, z, k, z)"),
    (f"{X}, float[D,2] w", f"{QUANTIZED} y = QLinearMatMul (q, k, z, u, k, z, k, z)"),
    ("float[A,B,1] x", "y = DFT (x)"),
    ("float[A,B,1] x", "y = STFT (x, {1}, , {2})"),
    ("float[A,B,1] x", "y = STFT (x, {2}, [0.5, 1.0, 0.5])"),
    ("float[A,B,2] x", "y = STFT <onesided = 0> (x, {3}, [0.5, 1.0], {2})"),
    ("float[A,B] x", "y = EyeLike (x)"),
    ("float[A,B] x, bool[C] k", "y = Compress <axis = 1> (x, k)"),
    ("int64[A,B] x", "y = OneHot (x, {3}, [0.0, 1.0])"),
    (f"{X}, int64[D] n", "y = ReverseSequence (x, n)"),
    ("float[A,B] x, float[C,D] z", "y = Concat <axis = 0> (x, z)"),
    ("float[A,B] x, float[A,B] z", "y = Concat <axis = 0> (x, z)"),
    ("float[A,B] x, float[B,A] z", "y = MatMul (x, z)"),
    ("float[A,B] x, float[A,B] z", "y = Add (x, z) s = Shape (y) t = Shape (z)"),
    ("float[A,B] x, int64[C,D] i", "y = GatherElements (x, i)"),
    ("float[A,B] x, int64[C,1] i", "y = GatherND (x, i)"),
    ("float[A,B] x, int64[C,1] i, float[C,B] u", "y = ScatterND (x, i, u)"),
    ("float[A,B] x, int64[C,1] i, float[C,1] u", "y = ScatterElements (x, i, u)"),
    *(
        (
            f"float[A,B,2] x, float[1,{n},2] w, float[1,{n},1] r",
            f"y, h = {op} <hidden_size = 1> (x, w, r)",
        )
        for op, n in (("RNN", 1), ("GRU", 3), ("LSTM", 4))
    ),
    (
        f"{X}, bool k",
        """y = If <then_branch = t () => (float[P,Q,R] p) { p = Neg (x) },
        else_branch = e () => (float[P,Q,R] q) { q = Transpose (x) }> (k)""",
    ),
    (
        "float[A,B] x",
        """s = Shape (x) n = Gather (s, {1}) y, z = Loop <body = b (int64 i, bool k, float[P,Q] v)
        => (bool l, float[R,Q] w, int64 j) { l = Identity (k) w = Concat <axis = 0> (v, v)
        j = Identity (i) }> (n, , x)""",
    ),
    (
        "float[B] v, float[A,B] x",
        """y, z = Scan <num_scan_inputs = 1, body = b (float[P] a, float[Q] r)
        => (float[P] c, float[Q] d) { c = Neg (a) d = Neg (r) }> (v, x)""",
    ),
]
# onnxruntime crashes on these with an empty input.
NEVER_EMPTY = re.compile("RNN|GRU|LSTM|DFT|STFT|GridSample|Einsum|QLinear|ConvInteger")


def with_constants(body):
    """An operand in brackets is a 1-D constant, and one in braces a scalar."""
    made = []

    def constant(match):
        name = f"value_{'float' if '.' in match[2] else 'int'}{'s' * (match[1] == '[')}"
        value = f"[{match[2]}]" if match[1] == "[" else match[2]
        made.append(f"k{len(made)} = Constant <{name} = {value}> ()")
        return f"k{len(made) - 1}"

    body = re.sub(r"(?:(?<=\()|(?<=, ))([\[{])([-\d., ]+)[\]}]", constant, body)
    return " ".join([*made, body])


def inferred(proto, shapes):
    graph = ir.serde.deserialize_model(proto).graph
    for value in graph.inputs if shapes else ():
        value.shape = ir.Shape(shapes[value.name])
    for node in graph:
        node.outputs[0].const_value = constant_tensor(node)
    facts = Facts(proto.opset_import[0].version)
    infer_model(graph, facts)
    return graph, facts


def assert_claims(graph, facts, arrays):
    sizes = {name: arrays[v.name].shape[axis] for name, (v, axis) in facts.sources.items()}

    def holds(dim, actual):
        try:
            return facts.symbols.evaluate(dim, sizes) == actual
        except KeyError:  # A size that is not known must at least be one size.
            return (
                not re.fullmatch(r"#\d+", str(dim)) or sizes.setdefault(str(dim), actual) == actual
            )

    for value in (*graph.inputs, *graph.outputs):
        fact, array = facts[value], arrays[value.name]
        story = f"{value.name}: {fact} on { {k: v.shape for k, v in arrays.items()} }"
        assert fact.dtype is None or fact.dtype.numpy() == array.dtype, story
        assert fact.shape is None or len(fact.shape) == array.ndim, story
        assert all(map(holds, fact.shape or (), array.shape)), story
        assert all(map(holds, facts.dims(value) or (), array.flat)), story


@pytest.mark.parametrize("case", CASES, ids=lambda case: " ".join(case[1].split())[-90:])
def test_claims_hold(case):
    inputs, body, opset = (*case, 21)[:3]
    proto = parse(inputs, with_constants(body), opset)
    run, (graph, facts) = session(proto), inferred(proto, None)
    count = sum(not isinstance(dim, int) for value in graph.inputs for dim in value.shape)
    choices = range(bool(NEVER_EMPTY.search(body)), 8 if count < 3 else 4 if count == 3 else 3)
    for turn, sizes in enumerate(itertools.product(choices, repeat=count)):
        free = iter(sizes)
        shapes = {
            v.name: [d if isinstance(d, int) else next(free) for d in v.shape] for v in graph.inputs
        }
        feed = {v.name: np.zeros(shapes[v.name], v.dtype.numpy()) for v in graph.inputs}
        if (results := run(feed)) is not None:
            assert_claims(graph, facts, feed | results)
            if count > 2 or turn < 16:
                assert_claims(*inferred(proto, shapes), feed | results)


def test_every_op_whose_shape_is_claimed_has_a_case():
    """The other families are tested with their expansions."""
    modules = {module.__name__ for module in (control, einsum, layout, windows)}
    own = {name for name, op in OPS.items() if op.shape and op.shape.__module__ in modules}
    tested = set(re.findall(r"= ([A-Z]\w+)", " ".join(with_constants(case[1]) for case in CASES)))
    assert {op for op in own | TRUSTED | DISPUTED if first_opset(op, 1)} <= tested
