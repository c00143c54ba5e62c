"""Run one peer optimizer at its defaults, in the interpreter that has it; print its version.

python peers.py TOOL IN.onnx OUT.onnx
"""

import sys
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

# The transformers optimizer must be told a family. This is its nearest to each corpus model.
MODEL_TYPES = {
    "distilgpt2": "gpt2",
    "t5": "t5",
    "vit": "vit",
    "whisper": "bart",
    "smollm2": "qwen3",
}


def onnxslim(source: str, output: str) -> str:
    from onnxslim import slim

    slim(source, output)
    return version("onnxslim")


def onnxsim(source: str, output: str) -> str:
    import onnx
    from onnxsim import simplify

    onnx.save(simplify(source)[0], output)
    return version("onnxsim")


def onnxscript(source: str, output: str) -> str:
    import onnx_ir as ir
    from onnxscript.rewriter.ort_fusions import optimize_for_ort

    ir.save(optimize_for_ort(ir.load(source))[0], output)
    return version("onnxscript")


def ort_transformers(source: str, output: str) -> str:
    import onnxruntime
    from onnxruntime.transformers.optimizer import optimize_model

    model_type = MODEL_TYPES.get(Path(source).stem.partition("-")[0], "bert")
    optimize_model(source, model_type, num_heads=0, hidden_size=0).save_model_to_file(output)
    return str(onnxruntime.__version__)


def ort_basic(source: str, output: str) -> str:
    """onnxruntime's offline pass, at the level that writes only standard ops."""
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = output
    ort.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    return str(ort.__version__)


PEERS: dict[str, Callable[[str, str], str]] = {
    "onnxslim": onnxslim,
    "onnxsim": onnxsim,
    "onnxscript": onnxscript,
    "ort-transformers": ort_transformers,
}

if __name__ == "__main__":
    tools = PEERS | {"ort-basic": ort_basic}
    print(f"\n{tools[sys.argv[1]](*sys.argv[2:])}")
