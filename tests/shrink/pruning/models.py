"""Small models in which some units are dead, and some repeat others."""

import numpy as np

from tests.shrink.models import parse

WIDTH, HEAD = 32, 8


class Weights(dict):
    def __init__(self):
        self._random = np.random.default_rng(0)

    def add(self, name, *shape, fan=None, scale=1.0):
        size = scale / (fan or shape[0]) ** 0.5
        self[name] = (self._random.standard_normal(shape) * size).astype(np.float32)
        return self[name]

    def layer(self, name, inputs, results):
        self.add(name, inputs, results)
        self.add(f"{name}_b", results, fan=1, scale=0.1)

    def conv(self, name, results, inputs, side):
        self.add(name, results, inputs, side, side, fan=inputs * side * side)
        self.add(f"{name}_b", results, fan=1, scale=0.1)

    def repeat(self, names, pairs, size=1):
        """In each of these layers, the first unit of a pair becomes a copy of the second."""
        for array in (self[each] for name in names for each in (name, f"{name}_b")):
            by_result = array if array.ndim == 4 else array.T
            for copy, source in pairs:
                by_result[copy * size : (copy + 1) * size] = by_result[
                    source * size : (source + 1) * size
                ]

    def kill(self, name, units):
        """Behind a Relu or a GELU, these never fire."""
        self[f"{name}_b"][units] = -50


def feeds(*shape, count=12, seed=1):
    random = np.random.default_rng(seed)
    return [{"x": random.standard_normal(shape).astype(np.float32)} for _ in range(count)]


def linear(name, x, y):
    return f"{y}_m = MatMul({x}, {name}) {y} = Add({y}_m, {name}_b) "


def feed_forward(activation="a = Relu(h)", *, more="", outputs="", gemm=False, **constants):
    """Of 48 channels, 5 are dead and 4 are copies."""
    w = Weights()
    w.layer("up", WIDTH, 48), w.layer("down", 48, WIDTH)
    w.kill("up", [1, 7, 20, 21, 47])
    w.repeat(["up"], [(3, 2), (30, 2), (10, 40), (11, 41)])
    up, down = linear("up", "x", "h"), linear("down", "a", "d")
    if gemm:
        w["up"], w["down"] = w["up"].T.copy(), w["down"].T.copy()
        up, down = "h = Gemm<transB=1>(x, up, up_b)", "d = Gemm<transB=1>(a, down, down_b)"
    text = f"g (float[n,32] x) => (float[n,32] y{outputs})"
    return parse(f"{text} {{ {up} {activation} {down} y = Add(x, d) {more} }}", **w, **constants)


def gated(*, packed):
    """Of 24 channels, 3 are copies."""
    w = Weights()
    w.layer("gate", WIDTH, 24), w.layer("up", WIDTH, 24), w.layer("down", 24, WIDTH)
    w.repeat(["gate", "up"], [(0, 5), (9, 23), (14, 13)])
    first = linear("gate", "x", "g") + linear("up", "x", "u")
    if packed:
        for end in ("", "_b"):
            w[f"both{end}"] = np.concatenate([w.pop(f"gate{end}"), w.pop(f"up{end}")], -1)
        w["halves"] = np.array([24, 24])
        first = linear("both", "x", "p") + "g, u = Split<axis=-1>(p, halves)"
    body = f"{first} s = Sigmoid(g) t = Mul(g, s) a = Mul(t, u) {linear('down', 'a', 'y')}"
    return parse(f"g (float[b,s,32] x) => (float[b,s,32] y) {{ {body} }}", **w)


def attention(*, packed=False, shared=False, biased=False, cached=False):
    """Of 6 heads, one has no values and one is a copy. With `shared`, a head has two queries."""
    w, queries = Weights(), 12 if shared else 6
    w.layer("q", WIDTH, queries * HEAD), w.layer("o", queries * HEAD, WIDTH)
    w.layer("k", WIDTH, 6 * HEAD), w.layer("v", WIDTH, 6 * HEAD)
    w["v"][:, HEAD : 2 * HEAD] = 0
    w.repeat(["k", "v"], [(4, 0)], HEAD)
    w.repeat(["q"], [(4, 0)], HEAD * queries // 6)
    w["heads"], w["merged"] = np.array([0, 0, -1, HEAD]), np.array([0, 0, queries * HEAD])
    w["scale"] = np.float32(0.5)
    text = "".join(linear(name, "x", f"{name}0") for name in "qkv")
    if packed:
        for end in ("", "_b"):
            w[f"qkv{end}"] = np.concatenate([w.pop(name + end) for name in "qkv"], -1)
        text = linear("qkv", "x", "p")
        for number, name in enumerate("qkv"):
            w[f"from{number}"], w[f"to{number}"] = np.array([[48 * number], [48 * number + 48]])
            text += f"{name}0 = Slice(p, from{number}, to{number}, last) "
        w["last"] = np.array([2])
    for name in "qkv":
        text += f"{name}1 = Reshape({name}0, heads) "
        text += f"{name}2 = Transpose<perm=[0,2,1,3]>({name}1) "
    k, v = "k2", "v2"
    if shared:
        w["third"], w["twice"] = np.array([2]), np.array([1, 1, 2, 1, 1])
        w["all"], (k, v) = np.array([0, 12, -1, HEAD]), ("k5", "v5")
        for name in "kv":
            text += f"{name}3 = Unsqueeze({name}2, third) {name}4 = Expand({name}3, twice) "
            text += f"{name}5 = Reshape({name}4, all) "
    text += f"kt = Transpose<perm=[0,1,3,2]>({k}) s0 = MatMul(q2, kt) s1 = Mul(s0, scale) "
    if biased:
        w["slopes"] = np.reshape(np.float32([1, 2, 3, 4, 1, 6]), (1, 6, 1, 1))
        w["first"] = np.array([1, 2])
        text += "m = ReduceMean<axes=[2],keepdims=0>(x) keys = Unsqueeze(m, first) "
        text += "bias = Mul(slopes, keys) s2 = Add(s1, bias) "
    text += f"p0 = Softmax<axis=-1>({'s2' if biased else 's1'}) c0 = MatMul(p0, {v}) "
    text += "c1 = Transpose<perm=[0,2,1,3]>(c0) c2 = Reshape(c1, merged) "
    text += linear("o", "c2", "d") + "y = Add(d, x)"
    cache = ", float[b,6,s,8] k2" if cached else ""
    return parse(f"g (float[b,s,32] x) => (float[b,s,32] y{cache}) {{ {text} }}", **w)


def bottleneck(window="pads=[1,1,1,1]", between="b = Identity(f)", **constants):
    """Of 12 and 10 channels, 3 and 2 can go."""
    w = Weights()
    w.conv("first", 12, 16, 1), w.conv("middle", 10, 12, 3), w.conv("last", 16, 10, 1)
    w.kill("first", [0, 5]), w.repeat(["first"], [(7, 8)])
    w.kill("middle", [9]), w.repeat(["middle"], [(1, 2)])
    text = f"""g (float[n,16,h,w] x) => (float[n,16,r,c] y) {{
        a = Conv(x, first, first_b) f = Relu(a) {between} d = Conv<{window}>(b, middle, middle_b)
        e = Relu(d) y = Conv(e, last, last_b) }}"""
    return parse(text, **w, **constants)


def inverted_block():
    """With a depthwise convolution and squeeze-and-excitation. Of 24 channels, 4 can go."""
    w = Weights()
    w.conv("wide", 24, 16, 1), w.conv("each", 24, 1, 3), w.conv("narrow", 16, 24, 1)
    w.conv("squeeze", 4, 24, 1), w.conv("excite", 24, 4, 1)
    w.kill("each", [2, 3]), w.repeat(["wide", "each", "excite"], [(10, 0), (11, 1)])
    text = """g (float[n,16,h,w] x) => (float[n,16,h,w] y) {
        a = Conv(x, wide, wide_b) b = HardSwish(a)
        c = Conv<group=24, pads=[1,1,1,1]>(b, each, each_b) d = Relu(c)
        p = GlobalAveragePool(d) q = Conv(p, squeeze, squeeze_b) r = Tanh(q)
        s = Conv(r, excite, excite_b) t = Sigmoid(s) e = Mul(d, t)
        f = Conv(e, narrow, narrow_b) y = Add(f, x) }"""
    return parse(text, **w)


def two_blocks(second=1.0, classes=None):
    """Nothing is planted, but the second block may add next to nothing."""
    w, text = Weights(), ""
    for number, (x, y) in enumerate([("x", "z"), ("z", "last" if classes else "y")]):
        w.layer(f"up{number}", WIDTH, 64), w.layer(f"down{number}", 64, WIDTH)
        w[f"down{number}"] *= np.geomspace(1, 0.01, 64, dtype=np.float32)[:, None]
        text += linear(f"up{number}", x, f"h{number}") + f"a{number} = Relu(h{number}) "
        text += linear(f"down{number}", f"a{number}", f"d{number}") + f"{y} = Add({x}, d{number}) "
    w["down1"] *= second
    if classes:
        w.layer("head", WIDTH, classes)
        text += linear("head", "last", "y")
    return parse(f"g (float[n,32] x) => (float[n,{classes or 32}] y) {{ {text} }}", **w)
