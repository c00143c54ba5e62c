"""Copies of a model that give other answers, to learn which printed lines depend on it.

Each output stays within the range that the original's has, which a program is likely to survive.
`down` crowds it at the low end with its order reversed, so that every best class changes, and
every score falls below its threshold. `up` scatters it near the high end, so that the other
decisions turn too, and embeddings lose their neighbours.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx_ir as ir

from onnxfuse.data.original import Original
from onnxfuse.errors import UnverifiableError
from onnxfuse.files import load_model
from onnxfuse.graph.dataflow import append_node
from onnxfuse.options import RunOptions
from onnxfuse.run.failure import explain_unrunnable
from onnxfuse.run.runner import Runner
from onnxfuse.run.values import Array, flatten, is_float

Direction = Literal["down", "up"]
DIRECTIONS: tuple[Direction, ...] = ("down", "up")
# The share of its range that an output is crowded into.
_CROWDED = 0.01
_TURNS = 1e4  # of the sine that scatters, over the range
_MASKED_BELOW = -1e8
_FIRST_OPSET = 9

Ends = Mapping[str, Array]  # each output's least and greatest value


def output_ends(path: Path, options: RunOptions, home: Path | None) -> Ends:
    with ExitStack() as stack:
        runner = stack.enter_context(Runner(options))
        original = Original(path, options, runner, stack, {}, home)
        accepted = original.accepted
        if not accepted.cases and accepted.failure:
            cause = explain_unrunnable("the original", accepted.failure, runner.version)
            raise UnverifiableError(f"The program could not be tried: {cause}")
        results = original.results([case for case in accepted.cases if not case.probe])
        found = {
            name: _ends(_ends([each[name]]) for each in results if isinstance(each, dict))
            for name in original.interface.outputs
        }
    return {name: ends for name, ends in found.items() if ends.size}


def _ends(values: Iterable[Any]) -> Array:
    parts = [each for each in map(flatten, values) if each.size]
    flat = parts[0] if len(parts) == 1 else flatten(parts)
    if is_float(flat.dtype) and flat.size:
        ends = np.array([flat.min(), flat.max()], np.float64)
        flat = ends if ends[0] > _MASKED_BELOW and ends[1] < np.inf else flat.astype(np.float64)
        flat = flat[np.isfinite(flat) & (flat > _MASKED_BELOW)]
    return np.array([flat.min(), flat.max()], flat.dtype) if flat.size else flat


def disturbed(path: Path, ends: Ends, direction: Direction) -> ir.Model:
    model = load_model(path).model
    graph = model.graph
    model.opset_imports.setdefault("", _FIRST_OPSET)
    for number, output in enumerate(list(graph.outputs)):
        if (name := output.name or "") not in ends or (node := output.producer()) is None:
            continue
        add = _Adder(graph, f"onnxfuse.disturbed.{number}")
        if node.op_type == "ZipMap" and (scores := node.inputs[0]):
            node.replace_input_with(
                0, _changed(scores, ir.DataType.FLOAT, ends[name], direction, add)
            )
        elif isinstance(output.type, ir.TensorType) and output.dtype is not None:
            changed = _changed(output, output.dtype, ends[name], direction, add)
            changed.type, changed.shape = output.type, output.shape
            output.name = f"onnxfuse.undisturbed.{number}"
            changed.name = name
            graph.outputs[number] = changed
    graph.sort()
    return model


class _Adder:
    def __init__(self, graph: ir.Graph, prefix: str) -> None:
        self._graph, self._prefix, self._count = graph, prefix, 0

    def __call__(self, op: str, *inputs: ir.Value | Array | float, **attributes: Any) -> ir.Value:
        self._count += 1
        operands = (np.array(x, np.float32) if isinstance(x, float) else x for x in inputs)
        return append_node(
            self._graph, f"{self._prefix}.{self._count}", op, *operands, **attributes
        )


def _changed(
    value: ir.Value, dtype: ir.DataType, ends: Array, direction: Direction, add: _Adder
) -> ir.Value:
    if dtype == ir.DataType.BOOL:
        return add("Not", value)
    if dtype == ir.DataType.STRING:
        text = str(ends[DIRECTIONS.index(direction)]).encode()
        label = add("Constant", value=ir.StringTensor([text], shape=ir.Shape([])))
        return add("Expand", label, add("Shape", value))
    low, high = map(float, ends)
    number = add("Cast", value, to=int(ir.DataType.FLOAT))
    if not dtype.is_floating_point():
        # A label must stay one that the program knows. The least becomes the greatest.
        is_above = add("Cast", add("Greater", number, low + 0.5), to=int(ir.DataType.INT64))
        return add("Gather", np.array([ends[1], ends[0]], dtype.numpy()), is_above)
    if low == high:
        low, high = low - abs(low) - 1, high + abs(high) + 1
    if direction == "down":
        result = add("Add", add("Mul", add("Sub", high, number), _CROWDED), low)
    else:
        noise = add("Abs", add("Sin", add("Mul", number, _TURNS / (high - low))))
        result = add("Sub", high, add("Mul", noise, _CROWDED * (high - low)))
    return add("Cast", result, to=int(dtype))
