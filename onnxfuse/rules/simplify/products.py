"""Brings the spellings of a matrix product to one: MatMul on operands of their own rank."""

from __future__ import annotations

import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.rule import Replacement, rule
from onnxfuse.engine.structure import Found, anything, constant, result_of, structure_rule
from onnxfuse.graph import links
from onnxfuse.graph.dims import Dim, product
from onnxfuse.graph.facts import FLOATS, tensor_of
from onnxfuse.graph.movement import RESHAPES
from onnxfuse.graph.nodes import attribute, kind, made_by, operand, operands


def _subscripts(node: ir.Node, build: Builder) -> list[str] | None:
    """The letters of both operands and of the result, with any ellipsis written out."""
    inputs, arrow, output = attribute(node, "equation").replace(" ", "").partition("->")
    terms = inputs.split(",")
    if not arrow or len(terms) != 2:
        return None
    extra = [
        len(build.shape(x)) - len(t.replace("...", ""))
        for t, x in zip(terms, operands(node), strict=True)
    ]
    digits = "0123456789"[: max(extra)]
    written = [
        t.replace("...", digits[len(digits) - n :]) for t, n in zip(terms, extra, strict=True)
    ]
    return [*written, output.replace("...", digits)]


@rule("einsum", "Einsum")
def einsum(node: ir.Node, build: Builder) -> Replacement:
    """An Einsum that is a matrix product becomes MatMul."""
    terms = _subscripts(node, build)
    if terms is None or build.facts.dtype(node.outputs[0]) not in FLOATS:
        return None
    a, b = operands(node)
    left, right, out = terms
    if any(len(set(term)) != len(term) for term in terms) or not set(left) ^ set(right) <= set(out):
        return None
    sizes: dict[str, Dim] = {}
    for term, x in ((left, a), (right, b)):
        if len(term) != len(build.shape(x)):
            return None
        for letter, size in zip(term, build.shape(x), strict=True):
            # Einsum would broadcast a summed axis of size 1, which MatMul does not.
            if sizes.setdefault(letter, size) != size and letter not in out:
                return None
    rows, columns = ([c for c in out if c not in other] for other in (right, left))
    # Later rules expect a weight on the right. Otherwise the result's own order needs less moving.
    weights = [tensor_of(x) is not None for x in (a, b)]
    backwards = bool(rows and columns) and out.index(columns[0]) < out.index(rows[0])
    if weights == [True, False] or (backwards and weights != [False, True]):
        a, b, left, right, rows, columns = b, a, right, left, columns, rows
    batch = [c for c in out if c in left and c in right]
    summed = [c for c in left if c not in out]
    if not summed:
        return None

    def arranged(x: ir.Value, term: str, lead: list[str], *groups: list[str]) -> ir.Value:
        moved = build.transpose(x, [term.index(c) for c in (*lead, *groups[0], *groups[1])])
        joined = [product(sizes[c] for c in group) for group in groups]
        return build.reshape(moved, (*build.shape(moved)[: len(lead)], *joined), a, b)

    # Against a plain matrix, the leading axes need no joining.
    lead, last = (batch, rows) if batch else (rows[:-1], rows[-1:])
    result = build.op(
        "MatMul", arranged(a, left, lead, last, summed), arranged(b, right, batch, summed, columns)
    )
    shape = (*build.shape(result)[: len(batch)], *(sizes[c] for c in (*rows, *columns)))
    letters = [*batch, *rows, *columns]
    return build.transpose(build.reshape(result, shape, a, b), [letters.index(c) for c in out])


@rule("flattened-product", RESHAPES)
def flattened_product(node: ir.Node, build: Builder) -> Replacement:
    """A weight product on rows that were flattened for it runs on them as they were."""
    facts, inner = build.facts, made_by(node.inputs[0], "MatMul", "Gemm")
    flatten = inner and made_by(inner.inputs[0], *RESHAPES)
    if inner is None or flatten is None or links.only_reader(inner.outputs[0]) is not node:
        return None
    weight, bias = operands(inner)[1], operand(inner, 2)
    if facts.rank(weight) != 2 or facts.rank(inner.inputs[0]) != 2 or (facts.rank(bias) or 0) > 1:
        return None
    scaled = attribute(inner, "alpha", 1) != 1 or (
        bias is not None and attribute(inner, "beta", 1) != 1
    )
    movable = tensor_of(weight) is not None and links.use_count(weight) == 1
    if scaled or attribute(inner, "transA") or (attribute(inner, "transB") and not movable):
        return None
    x, result = operands(flatten)[0], build.shape(node.outputs[0])
    rows, depth = build.shape(inner.inputs[0])
    cuts = range(2, len(result))
    lead = next((result[:cut] for cut in cuts if product(result[:cut]) == rows), None)
    if (
        lead is None
        or build.shape(x)[: len(lead)] != lead
        or (bias is not None and facts.rank(bias) is None)
    ):
        return None
    build.claim(inner)
    weight = build.swap(weight) if kind(inner) == "Gemm" and attribute(inner, "transB") else weight
    y = build.op("MatMul", build.reshape(x, (*lead, depth)), weight)
    return build.reshape(y if bias is None else build.op("Add", y, bias), result, x)


_PRODUCT, _TARGET, _BIAS = result_of("MatMul"), anything(), constant()
_SPLIT = result_of("Reshape", _PRODUCT, _TARGET)


@structure_rule("flattened-product", result_of("Add", _SPLIT, _BIAS))
def bias_after_reshape(found: Found, build: Builder) -> Replacement:
    """A bias that is added after the heads were split is added to the product itself."""
    own, width = build.shape(found[_BIAS]), build.shape(found[_PRODUCT])[-1:]
    fits = own and build.shape(found[_SPLIT])[-len(own) :] == own and width == (product(own),)
    if not fits or links.only_reader(found[_SPLIT]) is None:
        return None
    flat = build.op("Add", found[_PRODUCT], build.reshape(found[_BIAS], width))
    return build.copy(found.node(_SPLIT), [flat, found[_TARGET]]).outputs[0]
