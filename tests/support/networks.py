"""Small models with the structure of real ones, and ways to damage or respell them."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime as ort
from onnx import numpy_helper

from onnxfuse.options import RunOptions
from onnxfuse.parity.reference import Reference

HIDDEN, HEADS, VOCABULARY = 32, 4, 500
WORDS = {"[UNK]": 0, "red": 1, "fox": 2, "café": 3}
TOKENIZER = {
    "version": "1.0",
    "added_tokens": [],
    "pre_tokenizer": {"type": "Whitespace"},
    "model": {"type": "WordLevel", "vocab": WORDS, "unk_token": "[UNK]"},
}


def parse(text, opset=17, imports="", ir_version=8, **weights):
    """A model from ONNX's text syntax. Each node is named after its first output."""
    header = f'<ir_version: {ir_version}, opset_import: ["" : {opset}{imports}]>'
    model = onnx.parser.parse_model(f"{header} graph {text}")
    for name, array in weights.items():
        array = np.asarray(array)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    for node in all_nodes(model.graph):
        node.name = node.output[0]
    return model


def all_nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from all_nodes(attribute.g)


def save(model, folder, name="model"):
    path = folder / f"{name}.onnx"
    onnx.save(model, path)
    return path


def invented_cases(model, folder, **options):
    with Reference(save(model, folder), RunOptions(**options), home=folder) as reference:
        return reference.cases


class Net:
    """Collects lines of text and the weights that they read."""

    def __init__(self):
        self.lines, self.weights, self.rng = [], {}, np.random.default_rng(0)

    def add(self, text):
        self.lines.append(text)

    def weight(self, name, *shape, scale=1.0, mean=0.0):
        self.weights[name] = self.rng.normal(mean, scale, shape)
        return name

    def linear(self, y, x, rows=HIDDEN, columns=HIDDEN):
        self.add(f"""
            {y}_product = MatMul({x}, {self.weight(f"{y}_w", rows, columns, scale=rows**-0.5)})
            {y} = Add({y}_product, {self.weight(f"{y}_b", columns, scale=0.1)})""")

    def norm(self, y, x):
        self.add(f"""
            {y}_mean = ReduceMean<axes=[-1]>({x})
            {y}_centred = Sub({x}, {y}_mean)
            {y}_square = Pow({y}_centred, two)
            {y}_variance = ReduceMean<axes=[-1]>({y}_square)
            {y}_safe = Add({y}_variance, epsilon)
            {y}_deviation = Sqrt({y}_safe)
            {y}_unit = Div({y}_centred, {y}_deviation)
            {y}_scaled = Mul({y}_unit, {self.weight(f"{y}_g", HIDDEN, scale=0.2, mean=1)})
            {y} = Add({y}_scaled, {self.weight(f"{y}_b", HIDDEN, scale=0.1)})""")

    def block(self, y, x, cached=False):
        for part in "qkv":
            self.linear(f"{y}_{part}", x)
            self.add(f"""
                {y}_{part}_split = Reshape({y}_{part}, by_head)
                {y}_{part}_heads = Transpose<perm=[0,2,1,3]>({y}_{part}_split)""")
        keys, values = f"{y}_k_heads", f"{y}_v_heads"
        if cached:
            self.add(f"keys = Concat<axis=2>(old_keys, {keys})")
            self.add(f"values = Concat<axis=2>(old_values, {values})")
            keys, values = "keys", "values"
        self.add(f"""
            {y}_kt = Transpose<perm=[0,1,3,2]>({keys})
            {y}_dots = MatMul({y}_q_heads, {y}_kt)
            {y}_scores = Div({y}_dots, root_size)
            {y}_masked = Add({y}_scores, bias)
            {y}_weights = Softmax<axis=-1>({y}_masked)
            {y}_context = MatMul({y}_weights, {values})
            {y}_tokens = Transpose<perm=[0,2,1,3]>({y}_context)
            {y}_merged = Reshape({y}_tokens, by_token)""")
        self.linear(f"{y}_out", f"{y}_merged")
        self.add(f"{y}_sum = Add({y}_out, {x})")
        self.norm(f"{y}_mid", f"{y}_sum")
        self.linear(f"{y}_up", f"{y}_mid", columns=64)
        self.add(f"""
            {y}_arg = Div({y}_up, root_two)
            {y}_erf = Erf({y}_arg)
            {y}_gate = Add({y}_erf, one)
            {y}_gated = Mul({y}_up, {y}_gate)
            {y}_gelu = Mul({y}_gated, half)""")
        self.linear(f"{y}_down", f"{y}_gelu", rows=64)
        self.add(f"{y}_total = Add({y}_down, {y}_mid)")
        self.norm(y, f"{y}_total")

    def embed(self, positions):
        self.add(f"""
            words = Gather({self.weight("word_table", VOCABULARY, HIDDEN)}, a)
            places = Gather({self.weight("place_table", 64, HIDDEN)}, {positions})
            embedded = Add(words, places)
            wide = Unsqueeze(b, middle_axes)
            keep = Cast<to=1>(wide)
            drop = Sub(one, keep)
            bias = Mul(drop, very_negative)""")
        self.weights |= {
            "one": 1.0,
            "two": 2.0,
            "half": 0.5,
            "epsilon": 1e-5,
            "root_two": 2**0.5,
            "root_size": (HIDDEN / HEADS) ** 0.5,
            "very_negative": -1e4,
            "middle_axes": [1, 2],
            "by_head": [0, 0, HEADS, HIDDEN // HEADS],
            "by_token": [0, 0, HIDDEN],
        }

    def model(self, signature):
        return parse(f"{signature} {{ {' '.join(self.lines)} }}", **self.weights)


def encoder():
    """Two transformer layers. The inputs' names say nothing: a holds token ids, b their mask."""
    net = Net()
    net.weights |= {"first": 0, "step": 1}
    net.add("dims = Shape(a) length = Gather(dims, step) order = Range(first, length, step)")
    net.embed("order")
    net.block("l0", "embedded")
    net.block("l1", "l0")
    return net.model("(int64[batch,seq] a, int64[batch,seq] b) => (float[batch,seq,32] l1)")


def decoder(batch="batch", new="new", old="old", both="both"):
    """One layer with a cache of keys and values."""
    net = Net()
    net.embed("position_ids")
    net.block("l0", "embedded", cached=True)
    cache = f"float[{batch},4,{old},8]"
    return net.model(
        f"(int64[{batch},{new}] a, int64[{batch},{both}] b, int64[{batch},{new}] position_ids, "
        f"{cache} old_keys, {cache} old_values) "
        "=> (float[?,?,32] l0, float[?,4,?,8] keys, float[?,4,?,8] values)"
    )


def convnet():
    """Downsamples and upsamples, so height and width must be multiples of 4."""
    net = Net()
    for name, mean in (("gamma", 1), ("beta", 0), ("mean", 0), ("variance", 1)):
        net.weight(name, 8, scale=0.2, mean=mean)
    net.weights["factors"] = [1.0, 1.0, 4.0, 4.0]
    net.add(f"""
        stem = Conv<pads=[1,1,1,1]>(image, {net.weight("stem_w", 8, 3, 3, 3, scale=0.2)})
        normed = BatchNormalization(stem, gamma, beta, mean, variance)
        active = Relu(normed)
        pooled = MaxPool<kernel_shape=[2,2], strides=[2,2]>(active)
        deep = Conv<pads=[1,1,1,1], strides=[2,2]>(pooled, {net.weight("deep_w", 8, 8, 3, 3)})
        leaky = LeakyRelu<alpha=0.1>(deep)
        grown = Resize(leaky, , factors)
        joined = Add(grown, active)
        y = Conv(joined, {net.weight("head_w", 2, 8, 1, 1)})""")
    return net.model("(float[N,C,H,W] image) => (float[N,2,H,W] y)")


def gated():
    """Its then branch is out of reach of standard normal inputs."""
    net = Net()
    net.weights["limit"] = 2.0
    net.add(f"""
        level = ReduceMean<keepdims=0>(x)
        loud = Greater(level, limit)
        picked = If(loud) <
          then_branch = rare () => (float[N,16] soft) {{
            mixed = MatMul(x, {net.weight("rare_w", 16, 16, scale=0.1)})
            shifted = Add(mixed, {net.weight("rare_b", 16)})
            soft = Tanh(shifted)
          }},
          else_branch = usual () => (float[N,16] plain) {{ plain = Relu(x) }}
        >
        y = MatMul(picked, {net.weight("head_w", 16, 4)})""")
    return net.model("(float[N,16] x) => (float[N,4] y)")


def recurrent():
    net = Net()
    w, r = net.weight("w", 1, 32, 6, scale=0.4), net.weight("r", 1, 32, 8, scale=0.4)
    net.add(f"""
        steps, state, cell = LSTM<hidden_size=8>(x, {w}, {r}, , n, h, c)
        y = MatMul(steps, {net.weight("head_w", 8, 3)})""")
    return net.model(
        "(float[T,B,6] x, int32[B] n, float[1,B,8] h, float[1,B,8] c) "
        "=> (float[T,1,B,3] y, float[1,B,8] state, float[1,B,8] cell)"
    )


def node_named(model, name):
    return next(node for node in all_nodes(model.graph) if node.name == name)


def change_weight(model, name, change):
    tensor = next(tensor for tensor in model.graph.initializer if tensor.name == name)
    array = numpy_helper.to_array(tensor)
    tensor.CopyFrom(numpy_helper.from_array(np.asarray(change(array.copy()), array.dtype), name))
    return model


def rewrite(model, name, text, **weights):
    """Put the nodes of `text` in the place of the main graph's node `name`."""
    patch = parse(f"() => () {{ {text} }}", **weights).graph
    nodes = [
        new for node in model.graph.node for new in (patch.node if node.name == name else [node])
    ]
    copy = onnx.GraphProto(node=nodes)
    del model.graph.node[:]
    model.graph.node.extend(copy.node)
    model.graph.initializer.extend(patch.initializer)
    return model


def fused(model, folder):
    """The model with onnxruntime's fusions applied, and with none of its inner names."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(folder / "fused.onnx")
    options.log_severity_level = 4
    ort.InferenceSession(model.SerializeToString(), options)
    result = onnx.load(options.optimized_model_filepath)
    del result.graph.value_info[:]
    kept = {value.name for value in result.graph.output}
    for node in result.graph.node:
        kept |= {name for a in node.attribute for inner in all_nodes(a.g) for name in inner.input}
    inner = [name for node in result.graph.node for name in node.output if name not in kept]
    names = {name: f"value{number}" for number, name in enumerate(inner) if name}
    for number, node in enumerate(result.graph.node):
        node.name = f"node{number}"
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
    return result
