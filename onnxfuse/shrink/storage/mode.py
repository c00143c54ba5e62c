"""fp16 and int8: weights are stored narrow and widened at load."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterator
from functools import partial

import onnx_ir as ir

from onnxfuse.engine import driver
from onnxfuse.engine.builder import Builder
from onnxfuse.engine.workspace import Workspace
from onnxfuse.graph import links
from onnxfuse.graph.facts import dims_of
from onnxfuse.graph.nodes import kind
from onnxfuse.shrink import keeping
from onnxfuse.shrink.items import Copies, Form, Item, Selection
from onnxfuse.shrink.mode import Mode
from onnxfuse.shrink.readers import may_be_computed, own_weights
from onnxfuse.shrink.storage.encodings import FLOAT16_MAX, Blocks, Half, peak_of
from onnxfuse.shrink.switches import Switchboard

HALF, BLOCKS, ROWS = "float16", "int8 in blocks", "int8 per channel"
# Below this, the nodes that widen a weight take much of what is saved.
MIN_ELEMENTS = 1024
# float16 keeps 11 bits of each element, and int8 about 7 of a typical one.
HALF_NOISE = 0.04

_MIN_ROW = 8
_TAKES_INT8 = ("MatMul", "Gemm", "Conv", "Gather", "LSTM", "GRU", "RNN", "Einsum")


class Storage(Mode):
    def __init__(
        self,
        wide: Workspace,
        *,
        int8: bool,
        worth: float = 1.0,
        among: Container[str | None] | None = None,
    ) -> None:
        """`worth` is the gain of one byte, and `among` names the only weights to take."""
        super().__init__(wide)
        self._int8 = int8
        self._halves: dict[str, Half] = {}
        self._blocks: dict[tuple[str, str], Blocks] = {}
        weights = (
            pair for pair in own_weights(wide.graph) if among is None or pair[0].name in among
        )
        found = (self._item(value, tensor, worth) for value, tensor in weights)
        self.items = [item for item in found if item is not None]

    def _item(self, value: ir.Value, tensor: ir.TensorProtocol, worth: float) -> Item | None:
        name, is_float32 = value.name or "", tensor.dtype == ir.DataType.FLOAT
        as_int8 = self._int8 and _suits_int8(value, tensor)
        narrowable = is_float32 or (as_int8 and tensor.dtype == ir.DataType.FLOAT16)
        if not narrowable or tensor.size < MIN_ELEMENTS or not may_be_computed(value):
            return None
        wide, peak = tensor.dtype.numpy().name, peak_of(tensor.numpy())
        if keeping.is_kept_weight(value):
            self.excluded[name] = f"{wide}: {keeping.REASON}"
            return None
        if not peak <= FLOAT16_MAX:
            self.excluded[name] = f"{wide}: outside float16's range"
            return None
        self._halves[name] = Half(tensor, peak)
        half = Form(HALF, worth * tensor.nbytes / 2, HALF_NOISE if as_int8 else 1.0)
        blocks = Form(BLOCKS, worth * (tensor.nbytes - tensor.size))
        forms = (half,) * is_float32 + (blocks,) * as_int8
        return Item(name, forms, tuple(links.readers(value)), wide)

    def attempts(self) -> Iterator[Selection]:
        narrowest = {item: item.forms[-1] for item in self.items}
        if any(form.name == BLOCKS for form in narrowest.values()):
            yield {
                item: Form(ROWS, form.gain) if form.name == BLOCKS else form
                for item, form in narrowest.items()
            }
        yield narrowest

    def widened(self, name: str, form: str, build: Builder) -> ir.Value:
        if form == HALF:
            return self._halves[name].widened(build, name)
        if (name, form) not in self._blocks:
            self._blocks[name, form] = Blocks(self._halves[name].source, whole_rows=form == ROWS)
        return self._blocks[name, form].widened(build, name)

    def narrow(self, selection: Selection, workspace: Workspace, copies: Copies) -> None:
        for item, form in reversed(list(selection.items())):
            if (weight := workspace.graph.initializers.get(item.name)) is not None:
                driver.recompute(weight, partial(self.widened, item.name, form.name), workspace)

    def wire(self, board: Switchboard, skipped: Container[ir.Node] = ()) -> None:
        """The nodes in `skipped` have a switch of their own, so they read the wide weight."""
        for item in sorted(self.items, key=lambda item: -item.forms[-1].gain):
            readers = [node for node in item.readers if node not in skipped]
            board.switch_weight(
                item, readers, partial(self.widened, item.name, item.forms[-1].name)
            )

    def notes(self, selection: Selection, result: ir.Model) -> list[str]:
        counts = Counter(form.name for form in selection.values())
        parts = ", ".join(f"{count} as {form}" for form, count in counts.most_common())
        return [f"Weights stored narrow and widened at load: {parts}."]


def _suits_int8(value: ir.Value, tensor: ir.TensorProtocol) -> bool:
    """Products average the noise of their weights away. A bias or a scale passes it all on."""
    sizes = [size for size in dims_of(tensor) if size > 1]
    return len(sizes) > 1 and tensor.size // sizes[0] >= _MIN_ROW and _is_multiplied(value)


def _is_multiplied(value: ir.Value) -> bool:
    return all(
        _is_multiplied(node.outputs[0])
        if kind(node) == "Transpose"
        else kind(node) == "ms.Attention" or any(word in node.op_type for word in _TAKES_INT8)
        for node in links.readers(value)
    )
