"""Models that quantize their activations hide faults in their own noise."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest

from onnxfuse import optimize, verify
from onnxfuse.parity.variants.unrounded import unround
from tests.support.networks import parse

RNG = np.random.default_rng(0)
WEIGHT = RNG.integers(-60, 60, (32, 32)).astype(np.int8)
STEP = np.float32(1 / 130)
CONSTANTS = {
    "w": WEIGHT,
    "step": STEP,
    "coarse": 0.05,
    "middle": np.uint8(128),
    "kernel": (WEIGHT.T[:, :, None].astype(int) + 128).astype(np.uint8),
    "nibbles": RNG.integers(0, 256, (32, 1, 16)).astype(np.uint8),
    "steps": np.full(32, 0.06),
}
LAYERS = {
    "MatMulInteger": """q#, s#, z# = DynamicQuantizeLinear(x#)
        i# = MatMulInteger(q#, w, z#) f# = Cast <to = 1> (i#)
        t# = Mul(s#, step) p# = Mul(f#, t#)""",
    "ConvInteger": """c# = Transpose <perm = [0, 2, 1]> (x#) q#, s#, z# = DynamicQuantizeLinear(c#)
        i# = ConvInteger(q#, kernel, z#, middle) j# = Transpose <perm = [0, 2, 1]> (i#)
        f# = Cast <to = 1> (j#) t# = Mul(s#, step) p# = Mul(f#, t#)""",
    "DynamicQuantizeMatMul": "p# = com.microsoft.DynamicQuantizeMatMul(x#, w, step)",
    "MatMulIntegerToFloat": """q#, s#, z# = DynamicQuantizeLinear(x#)
        p# = com.microsoft.MatMulIntegerToFloat(q#, w, s#, step, z#)""",
    "QDQ": """q# = QuantizeLinear(x#, coarse, middle) d# = DequantizeLinear(q#, coarse, middle)
        v# = DequantizeLinear(w, step) p# = MatMul(d#, v#)""",
    "MatMulNBits": """p# = com.microsoft.MatMulNBits
        <K = 32, N = 32, bits = 4, block_size = 32, accuracy_level = 4> (x#, nibbles, steps)""",
}


def stack(layer, depth=6, gain=1.0, start="x0 = Identity(x)"):
    lines = [f"{layer} x{n + 1} = Tanh(p#)".replace("#", str(n)) for n in range(depth)]
    return parse(
        f"""(float[B,T,32] x) => (float[B,T,32] y) {{
            {start} {" ".join(lines)} y = Mul(x{depth}, gain) }}""",
        imports=', "com.microsoft" : 1',
        gain=gain,
        **CONSTANTS,
    )


def run(model, x):
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(model.SerializeToString(), options).run(None, {"x": x})[0]


@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_an_unrounded_layer_computes_the_same_without_steps(layer):
    original = stack(layer, depth=1)
    model = ir.from_proto(onnx.ModelProto.FromString(original.SerializeToString()))
    assert unround(model)
    x, unrounded = RNG.normal(size=(4, 50, 32)).astype(np.float32), ir.to_proto(model)
    assert 1e-3 < np.abs(run(unrounded, x) - run(original, x)).max() < 0.15
    assert np.abs(run(unrounded, x + np.float32(1e-4)) - run(unrounded, x)).max() < 1e-3


@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_a_fault_below_the_noise_is_caught(layer):
    parity = verify(stack(layer), stack(layer, gain=1.001))
    assert parity.status == "failed"
    assert parity.divergence.op_type == "Mul"


@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_another_rounding_before_the_quantizers_is_no_fault(layer):
    respelled = stack(layer, start="a = Mul(x, coarse) x0 = Div(a, coarse)")
    parity = verify(stack(layer), respelled, dims={"T": 2000})
    assert parity.status == "passed", parity.message


def test_a_model_with_rounding_that_cannot_be_removed_is_left_to_the_allowance():
    layer = """q# = QuantizeLinear(x#, coarse, middle)
        r# = com.microsoft.QLinearSigmoid(q#, coarse, middle, coarse, middle)
        p# = DequantizeLinear(r#, coarse, middle)"""
    assert not unround(ir.from_proto(stack(layer)))


def test_a_scale_for_each_row_stays_with_its_row():
    weights = RNG.normal(size=(64, 64))
    exact = parse("(float[N,64] x) => (float[N,64] y) { y = MatMul(x, w) }", w=weights)
    narrow = optimize(exact, precision="int8-dynamic", verify=False).model
    model = ir.from_proto(onnx.ModelProto.FromString(narrow.SerializeToString()))
    assert unround(model)
    # As many rows as columns, so that the scales would also fit the wrong axis.
    sizes = np.logspace(-2, 2, 64)[:, None]
    x = (RNG.normal(size=(64, 64)) * sizes).astype(np.float32)
    assert 1e-3 < np.abs((run(ir.to_proto(model), x) - run(narrow, x)) / sizes).max() < 0.5
