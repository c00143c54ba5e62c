"""Products with a weight matrix, and the embedding look-ups that read it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace

import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.workspace import Workspace
from onnxfuse.graph.nodes import kind, operands, walk
from onnxfuse.ops.definition import Results
from onnxfuse.ops.products import Linear
from onnxfuse.shrink.integer.encoding import FEW_ROWS
from onnxfuse.shrink.integer.layer import Choice, Layer
from onnxfuse.shrink.integer.matrices import Matrix, looked_up_matrix, weight_matrix
from onnxfuse.shrink.integer.mixing import mixed_value
from onnxfuse.shrink.integer.recipes import Recipe
from onnxfuse.shrink.integer.samples import Sample, sample_inputs
from onnxfuse.shrink.integer.siblings import Siblings
from onnxfuse.shrink.observe import Observer

# For a product whose input was not seen, where no other was either.
_USUAL_ROWS = 128


class Product(Layer):
    def __init__(
        self,
        matrix: Matrix,
        nodes: Sequence[ir.Node],
        siblings: Siblings,
        rows: float,
        recipe: Recipe,
        wide: Workspace,
    ) -> None:
        self.weight, self.nodes, self.rows = matrix.weight, nodes, rows
        self.name = f"{self.weight.name} (as {'transposed ' * matrix.transposed}matrix)"
        self._matrix, self._siblings = matrix, siblings
        self._encodings = {
            each.name: each
            for each in recipe.encodings
            if each.fits(matrix.dims[0], siblings.sample, wide.target)
        }
        size = matrix.tensor.size
        self.work = size * max(rows, FEW_ROWS) * sum(not is_lookup(node) for node in nodes)
        self.choices = [
            Choice(
                name,
                self.work * each.savings[rows > FEW_ROWS],
                size * (4 - each.bytes_per_weight),
                siblings.error(matrix, each),
            )
            for name, each in self._encodings.items()
        ]
        # The Muls that smooth its input in the model that is being written.
        self.smoothers: list[ir.Value] = []

    def rewritten(self, choice: str, node: ir.Node, build: Builder) -> Results:
        siblings = self._siblings
        encoded = siblings.encoded(self._matrix, self._encodings[choice])

        def smoothed(x: ir.Value) -> ir.Value:
            if siblings.divisors is None:
                return x
            return build.op("Mul", x, siblings.stored(1 / siblings.divisors, "factors", build))

        def mixed(x: ir.Value) -> ir.Value:
            return mixed_value(x, encoded.height, build) if encoded.mixes else x

        if is_lookup(node):
            return smoothed(mixed(encoded.columns(operands(node)[1], build)))
        linear = Linear.of(node)
        x = smoothed(linear.a)
        self.smoothers += [x] * (x is not linear.a)
        y = encoded.product(replace(linear, a=mixed(x)), build)
        return linear.activated(y, build), y


def is_lookup(node: ir.Node) -> bool:
    return kind(node) == "Gather"


def find_products(
    wide: Workspace, weights: Container[str | None], recipe: Recipe, observer: Observer | None
) -> Iterator[Product]:
    """Those of the named weights. A table that no product reads counts only for size."""
    readers: dict[Matrix, list[ir.Node]] = defaultdict(list)
    for node in walk(wide.graph):
        matrix = weight_matrix(node) or looked_up_matrix(node, wide.facts)
        if matrix and matrix.weight.name in weights:
            readers[matrix].append(node)
    by_inputs: dict[tuple[str, ...], list[Matrix]] = defaultdict(list)
    for matrix, nodes in readers.items():
        names = tuple(operands(node)[0].name or "" for node in nodes if not is_lookup(node))
        if names or recipe.for_size:
            by_inputs[names or (matrix.weight.name or "",)].append(matrix)
    widths = {name: own[0].dims[0] for names, own in by_inputs.items() for name in names}
    samples = sample_inputs(wide, widths, observer) if observer else {}
    counts = sorted(each.rows_per_run for each in samples.values()) or [_USUAL_ROWS]
    for names, matrices in by_inputs.items():
        seen = [samples[name] for name in names if name in samples]
        sample = Sample.joined(seen) if seen[1:] else next(iter(seen), None)
        siblings = Siblings(matrices, sample, recipe.usual)
        rows = sample.rows_per_run if sample else counts[len(counts) // 2]
        rows = 1 if observer and observer.generates else rows
        yield from (Product(each, readers[each], siblings, rows, recipe, wide) for each in matrices)
