"""A small graph builder: `g.Relu(x @ g.weight(8, 4) + 1.0)`, at any opset and float type."""

from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.support import runtime

END = 2**63 - 1
_DOMAINS = {"": "", "ms": "com.microsoft", "opaque": runtime.OPAQUE}
# Size 1 throughout, sizes that all differ, and size 1 beside larger ones.
_SIZES = ((2, 5, 3, 7), (1, 1, 1, 1), (3, 1, 4, 2), (1, 4, 1, 3))


def _operator(op, *, reflected=False):
    return lambda a, b: a.graph.op(op, *((b, a) if reflected else (a, b)))


@dataclass(frozen=True, eq=False)
class Value:
    graph: "Graph"
    name: str

    __array_ufunc__ = None
    __add__, __radd__ = _operator("Add"), _operator("Add", reflected=True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", reflected=True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", reflected=True)
    __matmul__, __pow__ = _operator("MatMul"), _operator("Pow")

    def __neg__(self):
        return self.graph.op("Neg", self)


def element_type(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def padding_mask(rng, shape):
    """Ones and zeros. The first row is padded on the left, and a second row is all padding."""
    mask = rng.integers(0, 2, shape)
    if not mask.size:
        return mask
    rows = mask.reshape(-1, shape[-1])
    rows[:1] = np.arange(shape[-1]) >= shape[-1] // 2
    rows[1:2] = 0
    return mask


class Graph:
    """Python floats become constants of the graph's float type, and integers become int64."""

    lowest_ir_version = 4

    def __init__(self, opset=17, dtype=np.float32, seed=0):
        self.opset, self.dtype, self.rng = opset, np.dtype(dtype), np.random.default_rng(seed)
        self.nodes, self.initializers, self.functions = [], [], []
        self.inputs = {}
        self._numbers = count()

    def __getattr__(self, op):
        if not op[0].isupper():
            raise AttributeError(op)
        return partial(self.op, op)

    def fresh(self, stem):
        return Value(self, f"{stem}{next(self._numbers)}")

    def input(self, *shape, dtype=None, fill=None):
        """A dimension is a number or a name. `fill(rng, shape)` makes the data."""
        value = self.fresh("x")
        fill = fill or (lambda rng, sizes: rng.standard_normal(sizes))
        self.inputs[value.name] = shape, np.dtype(dtype or self.dtype), fill
        return value

    def mask(self, *shape, dtype=np.int64):
        return self.input(*shape, dtype=dtype, fill=padding_mask)

    def const(self, data, dtype=None):
        array = np.asarray(data)
        dtype = dtype or (self.dtype if array.dtype == np.float64 else array.dtype)
        value = self.fresh("c")
        self.initializers.append(numpy_helper.from_array(array.astype(dtype), value.name))
        return value

    def weight(self, *shape, mean=0.0, spread=0.4):
        return self.const(mean + spread * self.rng.standard_normal(shape))

    def overridable(self, data):
        """An initializer that is also an input, and that the feeds do override."""
        value, data = self.const(data), np.asarray(data)
        self.inputs[value.name] = data.shape, self.dtype, lambda rng, shape: rng.random(shape) + 1
        return value

    def op(self, op, *inputs, outputs=1, **attributes):
        """`op` is a standard op, or starts with `ms.`, `opaque.` or a function's domain."""
        prefix, _, op_type = op.rpartition(".")
        values = [x if x is None or isinstance(x, Value) else self.const(x) for x in inputs]
        results = [self.fresh(op_type.lower()) for _ in range(outputs)]
        node = helper.make_node(
            op_type,
            [x.name if x else "" for x in values],
            [x.name for x in results],
            name=f"{results[0].name}_node",
            domain=_DOMAINS.get(prefix, prefix),
            **attributes,
        )
        self.nodes.append(node)
        return results[0] if outputs == 1 else results

    def _moved(self, op, x, since, settings, **attributes):
        """An op whose `settings` are attributes before opset `since`, and inputs from then on."""
        if self.opset < since:
            return self.op(op, x, **settings, **attributes)
        return self.op(op, x, *settings.values(), **attributes)

    def reduce(self, op, x, *axes, keepdims=1):
        since = 13 if op == "Sum" else 18
        return self._moved(f"Reduce{op}", x, since, {"axes": axes}, keepdims=keepdims)

    def mean(self, x, *axes, keepdims=1):
        return self.reduce("Mean", x, *(axes or [-1]), keepdims=keepdims)

    def unsqueeze(self, x, *axes):
        return self._moved("Unsqueeze", x, 13, {"axes": axes})

    def squeeze(self, x, *axes):
        return self._moved("Squeeze", x, 13, {"axes": axes})

    def split(self, x, axis, *sizes):
        return self._moved("Split", x, 13, {"split": sizes}, axis=axis, outputs=len(sizes))

    def clip(self, x, low, high):
        return self._moved("Clip", x, 11, {"min": low, "max": high})

    def pad(self, x, pads, value=0.0, mode="constant"):
        return self._moved("Pad", x, 11, {"pads": pads, "value": value}, mode=mode)

    def slice(self, x, axis, start, end, step=1):
        start, end = (each if isinstance(each, Value) else [each] for each in (start, end))
        settings = {"starts": start, "ends": end, "axes": [axis]}
        return self._moved("Slice", x, 10, settings | ({"steps": [step]} if step != 1 else {}))

    def transpose(self, x, *order):
        return self.Transpose(x, perm=order)

    def cast(self, x, dtype=None):
        return self.Cast(x, to=element_type(dtype or self.dtype))

    def size(self, x, axis):
        """The size of one axis, as a scalar."""
        return self.Gather(self.Shape(x), axis)

    def sizes(self, *dims):
        """A shape tensor of numbers and scalars."""
        if not any(isinstance(dim, Value) for dim in dims):
            return self.const(dims, np.int64)
        parts = (self.unsqueeze(dim, 0) if isinstance(dim, Value) else [dim] for dim in dims)
        return self.Concat(*parts, axis=0)

    def reshape(self, x, *dims):
        return self.Reshape(x, self.sizes(*dims))

    @contextmanager
    def _scope(self):
        outer, self.nodes = self.nodes, []
        yield self.nodes
        self.nodes = outer

    def body(self, build, *signature):
        """A subgraph. `signature` has a type and a shape for each argument of `build`."""
        arguments = [self.fresh("argument") for _ in signature]
        with self._scope() as nodes:
            results = build(*arguments)
            results = [
                self.Identity(x) for x in ([results] if isinstance(results, Value) else results)
            ]
        inputs = [
            helper.make_tensor_value_info(value.name, element_type(dtype), shape)
            for value, (dtype, shape) in zip(arguments, signature, strict=True)
        ]
        outputs = [onnx.ValueInfoProto(name=x.name) for x in results]
        return helper.make_graph(nodes, self.fresh("body").name, inputs, outputs)

    def branch(self, condition, then, otherwise):
        return self.If(condition, then_branch=self.body(then), else_branch=self.body(otherwise))

    def loop(self, trips, x, shape, step):
        signature = (np.int64, ()), (bool, ()), (self.dtype, shape)
        body = self.body(lambda _, going, state: (going, step(state)), *signature)
        return self.Loop(trips, np.array(True), x, body=body)

    def scan(self, x, shape, step):
        """Apply `step` to each slice of `x`, whose shape is `shape`, along the first axis."""
        body = self.body(step, (self.dtype, shape))
        body.output[0].type.CopyFrom(body.input[0].type)
        return self.Scan(x, body=body, num_scan_inputs=1)

    def feeds(self, sizes=None):
        """One feed for each mapping of dimension names to sizes."""
        dims = (dim for shape, _, _ in self.inputs.values() for dim in shape)
        names = list(dict.fromkeys(dim for dim in dims if isinstance(dim, str)))
        usual = [dict(zip(names, row * 2, strict=False)) for row in _SIZES[: 4 if names else 2]]
        rng = np.random.default_rng(0)
        return [
            {
                name: np.asarray(fill(rng, tuple(each.get(dim, dim) for dim in shape)), dtype)
                for name, (shape, dtype, fill) in self.inputs.items()
            }
            for each in sizes or usual
        ]

    def model(self, *outputs, sizes=None):
        """The outputs get their types and ranks from one run."""
        inputs = [
            helper.make_tensor_value_info(name, element_type(dtype), shape)
            for name, (shape, dtype, _) in self.inputs.items()
        ]
        untyped = [onnx.ValueInfoProto(name=value.name) for value in outputs]
        graph = helper.make_graph(self.nodes, "test", inputs, untyped, self.initializers)
        domains = sorted({node.domain for node in runtime.nodes_in(graph)} - {""})
        opsets = [
            helper.make_opsetid("", self.opset),
            *(helper.make_opsetid(d, 1) for d in domains),
        ]
        version = max(
            helper.find_min_ir_version_for(opsets[:1]),
            8 if self.functions else self.lowest_ir_version,
        )
        model = helper.make_model(
            graph, opset_imports=opsets, ir_version=version, functions=self.functions
        )
        (results,) = runtime.run(model, self.feeds(sizes)[:1])
        for output, array in zip(model.graph.output, results.values(), strict=True):
            kind = helper.make_tensor_type_proto(element_type(array.dtype), [None] * array.ndim)
            output.type.CopyFrom(kind)
        return model
