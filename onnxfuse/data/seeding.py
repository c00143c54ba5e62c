"""Makes random ops draw the same numbers in two models.

Left alone, onnxruntime seeds each from its node's index, which any rewrite may change.
"""

from __future__ import annotations

import zlib
from collections.abc import Sequence

import onnx_ir as ir

from onnxfuse.graph.dataflow import inline_functions
from onnxfuse.graph.nodes import operand

_RANDOM_OPS = {
    *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
    *("Multinomial", "Bernoulli"),
}
_SEED_LIMIT = 1 << 23  # the attribute is a float32


def seed_random_ops(model: ir.Model, seed: int, partners: Sequence[str] = ()) -> list[str]:
    """Seed each random op by its output's name, and return those names.

    `partners` are the original's. An op whose name is not among them takes the first one left.
    """
    if any(_is_unseeded(node) for body in model.functions.values() for node in body.all_nodes()):
        inline_functions(model)  # every call draws its own numbers
    nodes = [node for node in model.graph.all_nodes() if _is_unseeded(node)]
    names = [node.outputs[0].name or "" for node in nodes]
    known, taken = set(partners), set(names)
    spare = (name for name in partners if name not in taken)
    for node, own in zip(nodes, names, strict=True):
        name = own if own in known else next(spare, own)
        number = zlib.crc32(f"{seed} {name}".encode()) % _SEED_LIMIT + 1
        if node.op_type == "Dropout":
            node.attributes["seed"] = ir.AttrInt64("seed", number)
        else:
            node.attributes["seed"] = ir.AttrFloat32("seed", float(number))
    return names


def _is_unseeded(node: ir.Node) -> bool:
    may_train = node.op_type == "Dropout" and operand(node, 2) is not None
    draws = node.domain == "" and (node.op_type in _RANDOM_OPS or may_train)
    return draws and "seed" not in node.attributes
