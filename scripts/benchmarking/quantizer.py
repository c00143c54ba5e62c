"""onnxruntime's own quantizer, as the peer of the integer precisions."""

import logging
from collections.abc import Sequence
from pathlib import Path

from onnxruntime import quantization

from benchmarking.timing import Feed


class _Examples(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, feeds: Sequence[Feed]) -> None:
        self._feeds = iter(feeds)

    def get_next(self) -> Feed | None:
        return next(self._feeds, None)


def quantize(source: Path, output: Path, calibration: Sequence[Feed] | None) -> None:
    """Dynamic at its defaults, or static with uint8 maps and weights per channel."""
    logging.disable(logging.WARNING)
    if calibration is None:
        quantization.quantize_dynamic(source, output)
        return
    quantization.quant_pre_process(source, output, skip_symbolic_shape=True)
    maps = quantization.QuantType.QUInt8
    examples = _Examples(calibration)
    quantization.quantize_static(output, output, examples, per_channel=True, activation_type=maps)
