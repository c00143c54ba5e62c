"""One-line models, and onnxruntime's answer for them."""

import onnx
import onnxruntime as ort


def parse(inputs, body, opset):
    """Every value that `body` computes is an output."""
    text = f'<ir_version: 10, opset_import: ["" : {opset}]> g ({inputs}) => () {{ {body} }}'
    proto = onnx.parser.parse_model(text)
    names = (name for node in proto.graph.node for name in node.output)
    proto.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    return proto


def session(proto):
    """A function from a feed to the outputs by name, or to None if the feed is refused."""
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    loaded = ort.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])
    names = [value.name for value in proto.graph.output]

    def run(feed):
        try:
            return dict(zip(names, loaded.run(names, feed), strict=True))
        except Exception:  # onnxruntime's errors share no base class
            return None

    return run
