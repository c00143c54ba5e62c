import onnx.parser
import onnx_ir as ir

from onnxfuse.graph.inlining import inline_calls

CALLS = 50


class CountingName(str):
    """Counts how often another name is made from it."""

    made = 0

    def __format__(self, spec):
        CountingName.made += 1
        return super().__format__(spec)


def test_each_copy_of_a_body_gets_its_names_at_the_first_try():
    calls = " ".join(f"x{n + 1} = local.Twice(x{n})" for n in range(CALLS))
    model = ir.from_proto(
        onnx.parser.parse_model(f"""
            <ir_version: 8, opset_import: ["" : 17, "local" : 1]>
            g (float[2] x0) => (float[2] x{CALLS}) {{ {calls} }}
            <domain: "local", opset_import: ["" : 17]> Twice (a) => (c) {{ b = Sin(a) c = Sin(b) }}
        """)
    )
    (function,) = model.functions.values()
    function[0].name = CountingName("first")
    inline_calls(model, list(model.functions))
    assert not model.functions
    assert len({node.outputs[0].name for node in model.graph}) == len(model.graph) == 2 * CALLS
    assert 0 < CountingName.made <= CALLS
