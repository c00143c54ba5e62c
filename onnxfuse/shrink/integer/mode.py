"""The integer precisions as the search sees them: each layer is an item."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import zip_longest

import onnx_ir as ir

from onnxfuse.engine import driver
from onnxfuse.engine.rule import replacing
from onnxfuse.engine.workspace import Workspace
from onnxfuse.graph import links
from onnxfuse.graph.facts import dims_of
from onnxfuse.graph.nodes import kind, label
from onnxfuse.shrink.integer import smoothing
from onnxfuse.shrink.integer.channels import even_out, is_stored_conv
from onnxfuse.shrink.integer.convolutions import Convolution, find_convolutions, heads
from onnxfuse.shrink.integer.encoding import FEW_ROWS
from onnxfuse.shrink.integer.islands import write_islands
from onnxfuse.shrink.integer.layer import Layer
from onnxfuse.shrink.integer.products import Product, find_products
from onnxfuse.shrink.integer.recipes import Recipe
from onnxfuse.shrink.items import Copies, Form, Item, Selection
from onnxfuse.shrink.mode import Mode
from onnxfuse.shrink.observe import Observer
from onnxfuse.shrink.readers import own_weights
from onnxfuse.shrink.storage.mode import HALF, Storage
from onnxfuse.shrink.switches import Switchboard
from onnxfuse.targets import expand

# Where time is the aim, storing all weights narrow is worth this share of all the work.
_WORTH_OF_STORAGE = 0.002
_HALF_ERROR = 2e-4**2
# A slower form must leave no more than this of the next one's error.
_CLEARLY_LESS = 0.8
# The model is run this often to learn how much of the layers' errors reaches its outputs.
_PROBES, _STORAGE_PROBES = 20, 3


class Quantized(Mode):
    """Weights that no integer layer takes are stored narrow, as far as the budget goes."""

    probed_cases = 1

    def __init__(self, wide: Workspace, recipe: Recipe, observer: Observer | None) -> None:
        super().__init__(wide)
        convolutions: list[Layer] = []
        if observer and recipe.convolutions_from is not None:
            convolutions += self._convolutions(observer)
        sizes = {v.name: t.nbytes for v, t in own_weights(wide.graph) if len(dims_of(t)) > 1}
        plain = Storage(wide, int8=True, among=sizes)
        self.excluded |= plain.excluded
        products = list(find_products(wide, {i.name for i in plain.items}, recipe, observer))
        work = sum(each.work for each in (*products, *convolutions)) or 1
        self.share_of_products = sum(each.work for each in products) / work
        on_few_rows = sum(each.work for each in products if each.rows <= FEW_ROWS)
        self.reads_more_than_it_computes = on_few_rows > work / 2
        if 1 - self.share_of_products < (recipe.convolutions_from or 0):
            convolutions = []

        worth = 1 if recipe.for_size else _WORTH_OF_STORAGE * work / (sum(sizes.values()) or 1)
        self._storage = Storage(wide, int8=True, among=sizes, worth=worth)
        stored = {item.name: item for item in self._storage.items}
        self._layers: dict[Item, Layer] = {}
        self._probed: dict[Item, str] = {}
        for layer in (each for each in (*convolutions, *products) if each.choices):
            name = layer.weight.name or ""
            is_whole = _is_read_only_by(layer.weight, layer.nodes)
            half_gain = stored.pop(name).forms[0].gain if is_whole and name in stored else None
            self._add(layer, name if is_whole else layer.name, recipe, half_gain)
        self._storage.items = list(stored.values())
        self.items = [*self._layers, *stored.values()]

    def _convolutions(self, observer: Observer) -> Iterator[Convolution]:
        # onnxruntime fuses again at load those that stay in float.
        driver.run(self.wide, [expand.expanding("ms.FusedConv", "onnxfuse.ConvHardSwish")])
        even_out(self.wide, observer)
        nodes, last = list(filter(is_stored_conv, self.wide.graph)), heads(self.wide.graph)
        if inner := [node for node in nodes if node not in last]:
            self.excluded |= {label(n): "float32: it makes an output" for n in nodes if n in last}
        return find_convolutions(self.wide, inner or nodes, observer)

    def _add(self, layer: Layer, name: str, recipe: Recipe, half_gain: float | None) -> None:
        usual = next((c for c in layer.choices if c.name == recipe.usual.name), layer.choices[-1])
        forms = [Form(HALF, half_gain, math.sqrt(_HALF_ERROR / usual.error))] if half_gain else []
        less = 1 if recipe.for_size else _CLEARLY_LESS
        for choice, later in zip_longest(layer.choices, layer.choices[1:]):
            if later and choice is not usual and choice.error > less * later.error:
                continue
            gain = choice.bytes_saved if recipe.for_size else choice.time_saved
            # A form that gains next to nothing over a more exact one is of no use.
            if not forms or gain > 1.05 * forms[-1].gain:
                forms.append(Form(choice.name, gain, math.sqrt(choice.error / usual.error)))
        item = Item(name, tuple(forms), tuple(layer.nodes), estimate=usual.error)
        self._layers[item], self._probed[item] = layer, usual.name

    def groups(self) -> Iterator[Sequence[Item]]:
        for items, count in ((list(self._layers), _PROBES), (self._storage.items, _STORAGE_PROBES)):
            share = sum(item.forms[-1].gain for item in items) / count
            group: list[Item] = []
            for item in items:
                if group and (len(items) <= count or _gain([*group, item]) > 1.2 * share):
                    yield group
                    group = []
                group.append(item)
            yield from [group] if group else []

    def _split(self, selection: Selection) -> tuple[dict[Layer, str], Selection]:
        """The form of each layer that runs on integers, and the weights that are only stored."""
        stored = {i: f for i, f in selection.items() if i not in self._layers or f.name == HALF}
        chosen = (item for item in self._layers if item in selection and item not in stored)
        return {self._layers[item]: selection[item].name for item in chosen}, stored

    def narrow(self, selection: Selection, workspace: Workspace, copies: Copies) -> None:
        chosen, stored = self._split(selection)
        convolutions = [each for each in chosen if isinstance(each, Convolution)]
        write_islands(convolutions, self.wide.graph, workspace, copies)
        smoothers: dict[ir.Value, None] = {}
        for layer in (each for each in chosen if isinstance(each, Product)):
            layer.smoothers.clear()
            for node in layer.nodes:
                rewrite = replacing(partial(layer.rewritten, chosen[layer]))
                driver.edit(copies[node], rewrite, workspace)
            smoothers |= dict.fromkeys(layer.smoothers)
        workspace.tidy(reorder=True)
        for node in filter(None, (value.producer() for value in smoothers)):
            driver.edit(node, smoothing.fold, workspace)
        workspace.tidy(reorder=True)
        self._storage.narrow(stored, workspace, copies)

    def wire(self, board: Switchboard) -> None:
        for item, layer in self._layers.items():
            for node in item.readers:
                board.switch(node, item, partial(layer.rewritten, self._probed[item]))
        self._storage.wire(board, {node for item in self._layers for node in item.readers})

    def notes(self, selection: Selection, result: ir.Model) -> list[str]:
        chosen, stored = self._split(selection)
        counts = Counter(chosen.values()).most_common()
        note = f"{len(chosen)} of {len(self._layers)} layers have integer weights at run time"
        forms = ", ".join(f"{count} {form}" for form, count in counts)
        note += f": {forms}." if chosen else ", so the model is smaller but no faster."
        return [note, *(self._storage.notes(stored, result) if stored else ())]


def _gain(items: Sequence[Item]) -> float:
    return sum(item.forms[-1].gain for item in items)


def _is_read_only_by(weight: ir.Value, nodes: Sequence[ir.Node]) -> bool:
    return all(
        node in nodes or (kind(node) == "Transpose" and _is_read_only_by(node.outputs[0], nodes))
        for node in links.readers(weight)
    )
