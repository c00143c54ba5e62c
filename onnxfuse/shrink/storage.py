"""fp16 and int8: weights are stored narrow and widened at load."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Iterator
from functools import partial

import onnx_ir as ir

from onnxfuse.graph import links
from onnxfuse.graph.nodes import kind
from onnxfuse.shrink.editing import Cursor, Editor, dims_of
from onnxfuse.shrink.encodings import FLOAT16_MAX, Blocks, Half, peak_of
from onnxfuse.shrink.mode import Form, Item, Mode, Selection
from onnxfuse.shrink.readers import may_be_computed, own_weights
from onnxfuse.shrink.switches import Switchboard

HALF, BLOCKS, ROWS = "float16", "int8 in blocks", "int8 per channel"
# Below this, the nodes that widen a weight take much of what is saved.
MIN_ELEMENTS = 1024
# float16 keeps 11 bits of each element, and int8 about 7 of a typical one.
HALF_NOISE = 0.04

_MIN_ROW = 8
_TAKES_INT8 = ("MatMul", "Gemm", "Conv", "Gather", "LSTM", "GRU", "RNN", "Einsum")


class Storage(Mode):
    def __init__(self, model: ir.Model, *, int8: bool, worth: float = 1.0) -> None:
        """`worth` is the gain of one byte."""
        super().__init__(model)
        self._int8 = int8
        self._halves: dict[str, Half] = {}
        self._blocks: dict[tuple[str, str], Blocks] = {}
        found = (self._item(value, tensor, worth) for value, tensor in own_weights(model.graph))
        self.items = [item for item in found if item is not None]

    def _item(self, value: ir.Value, tensor: ir.TensorProtocol, worth: float) -> Item | None:
        name, is_float32 = value.name or "", tensor.dtype == ir.DataType.FLOAT
        as_int8 = self._int8 and _suits_int8(value, tensor)
        narrowable = is_float32 or (as_int8 and tensor.dtype == ir.DataType.FLOAT16)
        if not narrowable or tensor.size < MIN_ELEMENTS or not may_be_computed(value):
            return None
        wide, peak = tensor.dtype.numpy().name, peak_of(tensor.numpy())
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

    def widened(self, name: str, form: str, at: Cursor) -> ir.Value:
        if form == HALF:
            return self._halves[name].widened(at, name)
        if (name, form) not in self._blocks:
            self._blocks[name, form] = Blocks(self._halves[name].source, whole_rows=form == ROWS)
        return self._blocks[name, form].widened(at, name)

    def build(self, selection: Selection) -> ir.Model:
        editor = Editor(self.model.clone())
        self.apply({item.name: form.name for item, form in selection.items()}, editor)
        return editor.model

    def apply(self, forms: dict[str, str], editor: Editor) -> None:
        """Store each of the named weights that the editor's model still has in its form."""
        for name, weight in list(editor.graph.initializers.items()):
            if name in forms:
                editor.replace_weight(weight, self.widened(name, forms[name], editor.after(weight)))

    def wire(self, board: Switchboard, skipped: Container[ir.Node] = ()) -> None:
        """The nodes in `skipped` have a switch of their own, so they read the wide weight."""
        makers: dict[ir.Value, tuple[Item, Callable[[Cursor], ir.Value]]] = {
            board.editor.graph.initializers[item.name]: (
                item,
                partial(self.widened, item.name, item.forms[-1].name),
            )
            for item in self.items
        }
        board.switch_weights(makers, skipped)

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
