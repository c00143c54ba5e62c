"""The peers of the integer precisions, each at the settings that its makers advise."""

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


def by_onnxruntime(source: Path, output: Path, examples: Sequence[Feed], *, attends: bool) -> None:
    """With a scale for each channel: dynamic for a transformer, and otherwise static."""
    logging.disable(logging.WARNING)
    if attends:
        products = ["MatMul", "Gemm", "Gather"]
        quantization.quantize_dynamic(source, output, products, per_channel=True)
        return
    quantization.quant_pre_process(source, output, skip_symbolic_shape=True)
    maps, reader = quantization.QuantType.QUInt8, _Examples(examples)
    quantization.quantize_static(output, output, reader, per_channel=True, activation_type=maps)


def by_nncf(source: Path, output: Path, examples: Sequence[Feed], *, attends: bool) -> None:
    import nncf
    import openvino

    kind = nncf.ModelType.TRANSFORMER if attends else None
    model = openvino.Core().read_model(source)
    quantized = nncf.quantize(model, nncf.Dataset(examples), model_type=kind)
    openvino.save_model(quantized, output, compress_to_fp16=False)
