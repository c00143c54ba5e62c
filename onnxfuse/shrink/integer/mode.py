"""The integer precisions as the search sees them: each layer is an item."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import zip_longest

import onnx_ir as ir

from onnxfuse.engine import driver
from onnxfuse.engine.rule import replacing
from onnxfuse.engine.workspace import Workspace
from onnxfuse.graph import links
from onnxfuse.graph.facts import dims_of
from onnxfuse.graph.interface import list_names
from onnxfuse.graph.nodes import kind, label, walk
from onnxfuse.runtimes.integers import IntegerForm
from onnxfuse.shrink.integer import smoothing
from onnxfuse.shrink.integer.bridges import has_pointwise_kernels, open_gates
from onnxfuse.shrink.integer.channels import even_out, is_stored_conv
from onnxfuse.shrink.integer.columns import Calibrated
from onnxfuse.shrink.integer.convolutions import Convolution, find_convolutions, heads
from onnxfuse.shrink.integer.encoding import FEW_ROWS
from onnxfuse.shrink.integer.islands import Islands
from onnxfuse.shrink.integer.kernels import unpacked_weights
from onnxfuse.shrink.integer.layer import Layer
from onnxfuse.shrink.integer.preparing import turn_products, widen_layers
from onnxfuse.shrink.integer.products import Product, find_products
from onnxfuse.shrink.integer.qdq import keep_apart
from onnxfuse.shrink.integer.recipes import Recipe
from onnxfuse.shrink.integer.recurrent import (
    Recurrent,
    find_recurrent,
    has_kernel,
    obstacle,
    recurrent_nodes,
)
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
        self._recipe, self._observer, self.may_be_wary = recipe, observer, not recipe.for_size
        calibrates = observer is not None and recipe.convolutions_from is not None
        stored_wide = {v.name for v, t in own_weights(wide.graph) if t.dtype == ir.DataType.FLOAT}
        is_widened = _prepare(wide, recipe, calibrates=calibrates)
        convolutions = list(self._convolutions(observer)) if observer and calibrates else []
        sizes = {v.name: t.nbytes for v, t in own_weights(wide.graph) if len(dims_of(t)) > 1}
        plain = Storage(wide, int8=True, among=sizes)
        self.excluded |= plain.excluded
        names = {item.name for item in plain.items}
        # The weights that were float16, and go back to it unless they get narrower.
        halves = (item.name for item in plain.items if is_widened and item.wide == "float32")
        self._widened = [name for name in halves if name not in stored_wide]
        products = list(find_products(wide, names, recipe, observer))
        recurrent = list(find_recurrent(wide, names, observer))
        for node in recurrent_nodes(wide):
            if reason := obstacle(node, wide.target):
                self.excluded[label(node)] = f"float: {reason}"
        work = sum(each.work for each in (*products, *convolutions, *recurrent)) or 1
        self.share_of_products = 1 - sum(each.work for each in convolutions) / work
        self.work_per_example = work / observer.examples_per_case if observer else None
        on_few_rows = sum(each.work for each in products if each.rows <= FEW_ROWS)
        is_slow = wide.target.slow_at
        self.reads_more_than_it_computes = on_few_rows > work / 2 and not is_slow(
            IntegerForm.BLOCKS
        )
        if recipe.only_if_faster and is_slow(IntegerForm.FEW_ROWS):
            products = [each for each in products if each.rows > FEW_ROWS]
            recurrent = []
        if 1 - self.share_of_products < (recipe.convolutions_from or 0):
            convolutions = []
        self._islands = Islands(convolutions, wide, observer) if observer and convolutions else None

        worth = 1 if recipe.for_size else _WORTH_OF_STORAGE * work / (sum(sizes.values()) or 1)
        self._storage = Storage(wide, int8=True, among=sizes, worth=worth)
        stored = {item.name: self._as_published(item) for item in self._storage.items}
        self._layers: dict[Item, Layer] = {}
        self._probed: dict[Item, str] = {}
        # The weights that only a layer reads, which are stored in float16 if that is its form.
        self._own: dict[Item, list[Item]] = {}
        for layer in (each for each in (*convolutions, *recurrent, *products) if each.choices):
            whole = [w.name or "" for w in layer.weights if _is_read_only_by(w, layer.nodes)]
            own = [stored.pop(name) for name in whole if name in stored]
            self._add(layer, whole[0] if whole else layer.name, recipe, own)
        self._storage.items = [item for item in stored.values() if item.forms]
        is_futile = recipe.only_if_faster and not self._layers
        self.items = [] if is_futile else [*self._layers, *self._storage.items]

    def _as_published(self, item: Item) -> Item:
        if item.name not in self._widened:
            return item
        return replace(item, forms=item.forms[1:], wide="float16")

    def _convolutions(self, observer: Observer) -> Iterator[Convolution]:
        open_gates(self.wide)
        even_out(self.wide, observer)
        nodes, last = list(filter(is_stored_conv, self.wide.graph)), heads(self.wide.graph)
        if inner := [node for node in nodes if node not in last]:
            self.excluded |= {label(n): "float32: it makes an output" for n in nodes if n in last}
        return find_convolutions(self.wide, inner or nodes, observer)

    def _add(self, layer: Layer, name: str, recipe: Recipe, own: list[Item]) -> None:
        halves = [each for each in own if each.wide == "float32"]
        half_gain = sum(each.forms[0].gain for each in halves)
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
        wide = own[0].wide if own else "float32"
        item = Item(name, tuple(forms), tuple(layer.nodes), wide, usual.error)
        self._layers[item], self._probed[item], self._own[item] = layer, usual.name, halves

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
        stored = {item: form for item, form in selection.items() if item not in self._layers}
        chosen = {}
        for item in (each for each in self._layers if each in selection):
            if selection[item].name == HALF:
                stored |= {each: each.forms[0] for each in self._own[item]}
            else:
                chosen[self._layers[item]] = selection[item].name
        return chosen, stored

    def narrow(self, selection: Selection, workspace: Workspace, copies: Copies) -> None:
        chosen, stored = self._split(selection)
        if self._islands:
            convolutions = [each for each in chosen if isinstance(each, Convolution)]
            self._islands.write(convolutions, workspace, copies)
        for recurrent in (each for each in chosen if isinstance(each, Recurrent)):
            for node in recurrent.nodes:
                driver.edit(copies[node], replacing(partial(recurrent.rewritten, "")), workspace)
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
        if Calibrated.name in chosen.values() and has_pointwise_kernels(workspace.target):
            for node in list(walk(workspace.graph)):
                driver.edit(node, keep_apart, workspace)
        self._storage.narrow(stored, workspace, copies)
        for name in filter(workspace.graph.initializers.__contains__, self._widened):
            as_published = partial(self._storage.widened, name, HALF)
            driver.recompute(workspace.graph.initializers[name], as_published, workspace)

    def wire(self, board: Switchboard) -> None:
        for item, layer in self._layers.items():
            for node in item.readers:
                board.switch(node, item, partial(layer.rewritten, self._probed[item]))
        self._storage.wire(board, {node for item in self._layers for node in item.readers})

    def notes(self, selection: Selection, result: ir.Model) -> list[str]:
        chosen, stored = self._split(selection)
        unfused = self._in_float_at_load(chosen, result)
        counts = Counter(form for each, form in chosen.items() if each not in unfused)
        note = f"{counts.total()} of {len(self._layers)} layers have integer weights at run time"
        forms = ", ".join(f"{count} {form}" for form, count in counts.most_common())
        notes = [note + (f": {forms}." if counts else ", so the model is smaller but no faster.")]
        if unfused:
            names = list_names([each.weight.name or "" for each in unfused])
            notes.append(f"onnxruntime finds no integer kernel for {names}, which run in float.")
        notes += self._slow_forms(chosen)
        return notes + (self._storage.notes(stored, result) if stored else [])

    def _in_float_at_load(self, layers: Iterable[Layer], result: ir.Model) -> list[Layer]:
        """Only where the output is meant for the runtime that runs it here."""
        target, observer = self.wide.target, self._observer
        if not (observer and target.on_cpu and has_pointwise_kernels(target)):
            return []
        stems = {name.rpartition("_int8_")[0] for name in unpacked_weights(result, observer)}
        return [each for each in layers if each.weight.name in stems]

    def _slow_forms(self, chosen: Mapping[Layer, str]) -> Iterator[str]:
        forms = {each.form for each in self._recipe.encodings if each.name in chosen.values()}
        for each in chosen:
            if isinstance(each, Recurrent) or (isinstance(each, Product) and each.rows <= FEW_ROWS):
                forms.add(IntegerForm.FEW_ROWS)
        for form in (each for each in IntegerForm if each in forms):
            if profile := self.wide.target.slow_at(form):
                yield (
                    f"{profile.runtime.title} is not known to gain from {form.value}, and may be "
                    "slower than in float32; --precision auto picks only forms that are fast there."
                )


def _prepare(wide: Workspace, recipe: Recipe, *, calibrates: bool) -> bool:
    """Tells whether the model had float16 layers."""
    wanted = {"Conv": calibrates, "LSTM": has_kernel(wide.target), "Gather": recipe.for_size}
    if calibrates:
        # onnxruntime fuses again at load those that stay in float.
        driver.run(wide, [expand.expanding("ms.FusedConv", "onnxfuse.ConvHardSwish")])
    is_widened = widen_layers(wide, {op for op, is_wanted in wanted.items() if is_wanted})
    turn_products(wide)
    return is_widened


def _gain(items: Sequence[Item]) -> float:
    return sum(item.forms[-1].gain for item in items)


def _is_read_only_by(weight: ir.Value, nodes: Sequence[ir.Node]) -> bool:
    return all(
        node in nodes or (kind(node) == "Transpose" and _is_read_only_by(node.outputs[0], nodes))
        for node in links.readers(weight)
    )
