"""Random faults of four kinds. Each edits a model in place, and says what it did."""

from collections.abc import Callable, Iterator
from pathlib import Path
from random import Random

import numpy as np
import onnx
from onnx import external_data_helper, numpy_helper

# Either of a group can stand in for another.
SIBLINGS = [
    ("Add", "Sub"),
    ("Mul", "Div"),
    ("Relu", "Sigmoid", "Tanh", "Erf", "Abs", "Identity"),
    ("Sin", "Cos"),
    ("Exp", "Softplus"),
    ("Sqrt", "Abs"),
    ("Softmax", "LogSoftmax"),
    ("Min", "Max"),
    ("Less", "Greater"),
    ("LessOrEqual", "GreaterOrEqual"),
    ("And", "Or"),
    ("ReduceMean", "ReduceMax"),
    ("ArgMax", "ArgMin"),
]
OTHER_WORDS = {b"none": b"tanh", b"tanh": b"none", b"nearest": b"linear", b"constant": b"edge"}
LARGEST_CONSTANT = 8
FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)
STORED = (*FLOATS, onnx.TensorProto.INT8, onnx.TensorProto.UINT8)


def graphs_of(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs_of(attribute.g)


def nodes_of(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    return [node for graph in graphs_of(model.graph) for node in graph.node]


def tensors_of(model: onnx.ModelProto) -> list[tuple[str, onnx.TensorProto]]:
    found = [(each.name, each) for graph in graphs_of(model.graph) for each in graph.initializer]
    constants = (node for node in nodes_of(model) if node.op_type == "Constant")
    return found + [
        (n.output[0], n.attribute[0].t) for n in constants if n.attribute[0].t.data_type
    ]


def change(tensor: onnx.TensorProto, folder: Path, edit: Callable[[np.ndarray], None]) -> None:
    """The new values go into the model's own file, so the file of weights stays as it is."""
    if external_data_helper.uses_external_data(tensor):
        external_data_helper.load_external_data_for_tensor(tensor, str(folder))
    array = numpy_helper.to_array(tensor).copy()
    edit(array)
    tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))


def swap_op(model: onnx.ModelProto, _folder: Path, random: Random) -> str:
    groups = {op: group for group in SIBLINGS for op in group}
    node = _by_type([node for node in nodes_of(model) if node.op_type in groups], random)
    old = node.op_type
    node.op_type = random.choice([op for op in groups[old] if op != old])
    return f"{old} to {node.op_type} at {node.output[0]}"


def move_constant(model: onnx.ModelProto, folder: Path, random: Random) -> str:
    small = [each for each in tensors_of(model) if 0 < np.prod(each[1].dims) <= LARGEST_CONSTANT]
    floats = [each for each in small if each[1].data_type in FLOATS]
    # Most small constants are sizes, and a wrong size seldom runs.
    name, tensor = random.choice(floats if floats and random.random() < 0.7 else small)
    factor, step = random.choice([0.5, 0.9, 1.02, 1.1, 2, 100]), random.choice([-1, 1])

    def edit(array: np.ndarray) -> None:
        index = random.randrange(array.size)
        old = array.flat[index].item()
        array.flat[index] = (old * factor or 0.1) if isinstance(old, float) else old + step

    change(tensor, folder, edit)
    return f"{name} {f'times {factor}' if tensor.data_type in FLOATS else f'{step:+}'}"


def zero_rows(model: onnx.ModelProto, folder: Path, random: Random) -> str:
    large = [each for each in tensors_of(model) if np.prod(each[1].dims) > LARGEST_CONSTANT]
    name, tensor = random.choice([each for each in large if each[1].data_type in STORED])
    count = max(round(tensor.dims[0] * random.choice([0, 0.01, 0.1])), 1)
    start = random.randrange(tensor.dims[0] - count + 1)
    change(tensor, folder, lambda array: array[start : start + count].fill(0))
    return f"rows {start} to {start + count - 1} of {name}, which has {tensor.dims[0]}"


def change_attribute(model: onnx.ModelProto, _folder: Path, random: Random) -> str:
    nodes = [n for n in nodes_of(model) if n.attribute and n.op_type not in ("Constant", "If")]
    node = _by_type(nodes, random)
    attribute = random.choice(node.attribute)
    old = onnx.helper.get_attribute_value(attribute)
    if attribute.type == attribute.FLOAT:
        attribute.f = old * random.choice([0.5, 2, 1e4 if abs(old) < 1e-3 else 1.1]) or 0.1
    elif attribute.type == attribute.INT:
        is_window = "window" in attribute.name
        attribute.i = random.choice([8, 64]) if is_window else old + random.choice([-1, 1])
    elif attribute.type == attribute.INTS and len(set(old)) > 1:
        random.shuffle(attribute.ints)
    elif attribute.type == attribute.INTS and len(old) > 1:
        attribute.ints[0] += 1
        attribute.ints[len(old) // 2] -= 1
    elif attribute.type == attribute.STRING:
        attribute.s = OTHER_WORDS.get(old, old)
    if (new := onnx.helper.get_attribute_value(attribute)) == old:
        raise IndexError("this attribute has no other value")
    return f"{attribute.name} of {node.op_type} at {node.output[0]} from {old} to {new}"


def _by_type(nodes: list[onnx.NodeProto], random: Random) -> onnx.NodeProto:
    """Each type of op is as likely, so that the rare ones are tried too."""
    op_type = random.choice(sorted({node.op_type for node in nodes}))
    return random.choice([node for node in nodes if node.op_type == op_type])


KINDS = {
    "op swapped": swap_op,
    "constant moved": move_constant,
    "rows zeroed": zero_rows,
    "attribute changed": change_attribute,
}
