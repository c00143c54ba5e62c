"""A short-time Fourier transform as a convolution with its windowed sines and cosines."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.guards import in_quantized_group
from onnxfuse.engine.rule import Replacement, rule
from onnxfuse.graph import links
from onnxfuse.graph.facts import fixed, tensor_of
from onnxfuse.graph.nodes import attribute, kind, made_by, operand, operands
from onnxfuse.ops import RANDOM, REDUCTIONS, DeclinedError

FLOAT = ir.DataType.FLOAT
# A Conv's work grows with the square of the frame. onnxruntime's FFT is slow but for powers of two.
_LONGEST_FRAME, _LONGEST_POWER_OF_TWO = 2048, 512
# On fewer frames than this, reading a basis that is longer than that costs more than the FFT.
_FEW_FRAMES, _SHORT_FRAME = 16, 256
_MAX_WINDOW_STEPS = 8
_JUMPS = ("Atan", "Sign", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal")
# Behind these, the sign of one bin's part no longer shows.
_WITHOUT_THE_SIGN = {"Pow", "Abs", "Shape", "Size", "MatMul", "Gemm", "Conv", *REDUCTIONS}


@rule("stft-conv", "STFT", role="fusion")
def stft_conv(node: ir.Node, build: Builder) -> Replacement:
    """An STFT of a real signal becomes a Conv, which onnxruntime runs several times as fast."""
    if not build.target.is_tuned_for_cpu or in_quantized_group(node):
        return None
    signal, window, facts = operands(node)[0], operand(node, 2), build.facts
    if facts.dtype(signal) != FLOAT:
        raise DeclinedError("the fast Conv kernel is for float32")
    if len(build.shape(signal)) < 2 or build.shape(signal)[2:] not in ((), (1,)):
        raise DeclinedError("its signal may be complex")
    (step,), length = facts.ints(node.inputs[1]) or [0], _frame_length(node, build)
    if step < 1 or length < 1:
        raise DeclinedError("its frames have no fixed length and step")
    if window is not None and not _is_known_at_load(window, _MAX_WINDOW_STEPS):
        raise DeclinedError("its window is not constant")
    if not _pays(length, fixed(build.shape(node.outputs[0])[:2])):
        raise DeclinedError(f"on these frames of {length} samples, an FFT is faster")
    if _reads_the_phase(node):
        raise DeclinedError("its phase is read, which the sign of a rounding error can turn by 2π")
    bins = length // 2 + 1 if attribute(node, "onesided", 1) else length
    basis = _basis(bins, length, build)
    if window is not None:
        basis = build.op("Mul", basis, build.reshape(window, (length,)))
    channel = build.op("Reshape", signal, build.const([0, 0, 1]))
    spectra = build.op("Conv", build.swap(channel), basis, strides=[step])
    build.claim(node)
    return build.op("Reshape", build.swap(spectra), build.const([0, 0, bins, 2]))


def _reads_the_phase(stft: ir.Node) -> bool:
    """The first and the last bin are real, so there the sign of the other part is mere chance."""
    reached = {stft}
    for node in (pending := [stft]):
        for reader in (each for value in node.outputs for each in links.readers(value)):
            is_square = kind(reader) == "Mul" and reader.inputs[0] is reader.inputs[1]
            if kind(reader) in _JUMPS:
                return True
            if not (is_square or kind(reader) in _WITHOUT_THE_SIGN or reader in reached):
                reached.add(reader)
                pending.append(reader)
    return False


def _frame_length(node: ir.Node, build: Builder) -> int:
    """0 if it is not known. The kernel refuses a window of another length than the stated one."""
    window, facts = operand(node, 2), build.facts
    maker = made_by(window, "HannWindow", "HammingWindow", "BlackmanWindow")
    own = facts.ints(maker.inputs[0]) if maker else fixed(facts.shape(window))
    lengths = facts.ints(operand(node, 3)) or own or ()
    return lengths[0] if len(lengths) == 1 else 0


def _is_known_at_load(value: ir.Value, depth: int) -> bool:
    node = value.producer()
    if tensor_of(value) is not None or node is None or not depth:
        return tensor_of(value) is not None
    is_plain = not node.domain and node.op_type not in RANDOM | {"If", "Loop", "Scan"}
    return is_plain and all(_is_known_at_load(each, depth - 1) for each in operands(node))


def _pays(length: int, frames: tuple[int, ...] | None) -> bool:
    if length & (length - 1):
        return length <= _LONGEST_FRAME
    are_few = frames is not None and frames[0] * frames[1] < _FEW_FRAMES
    return length <= (_SHORT_FRAME if are_few else _LONGEST_POWER_OF_TWO)


def _basis(bins: int, length: int, build: Builder) -> ir.Value:
    """Each bin's cosine and then its negative sine, as weights that the runtime builds at load.

    The file holds one period of each. Whole numbers pick from it, so no angle is rounded.
    """
    angles = 2 * np.pi * np.arange(length) / length
    period = build.const(np.stack([np.cos(angles), -np.sin(angles)]), FLOAT)
    turns = build.op("Mul", build.unsqueeze(build.arange(0, bins), 1), build.arange(0, length))
    waves = build.op("Gather", period, build.op("Mod", turns, build.const(length)), axis=1)
    return build.op("Reshape", build.swap(waves, 0, 1), build.const([2 * bins, 1, length]))
