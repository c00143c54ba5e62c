"""Run ONNX's own operator cases and light models through the optimizer.

    python scripts/operator_cases.py [PATTERN]

Each case that onnxruntime can run is optimized as it is, and again with its inputs made constants,
with the parity gate off. The result must still give the case's expected outputs.
"""

from __future__ import annotations

import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.case.test_case import TestCase

import onnxfuse

Feed = dict[str, Any]


def run(model: onnx.ModelProto, feed: Feed) -> list[Any]:
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return list(ort.InferenceSession(model.SerializeToString(), options).run(None, feed))


def plain(value: Any) -> Any:
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def agrees(got: Any, want: Any, rtol: float, atol: float) -> bool:
    want = plain(want)
    if isinstance(want, list | tuple):
        pairs = zip(got, want, strict=False)
        return len(got) == len(want) and all(agrees(a, b, rtol, atol) for a, b in pairs)
    if not isinstance(want, np.ndarray) or not isinstance(got, np.ndarray):
        return bool(got is None and want is None)
    if got.shape != want.shape or want.dtype.kind in "OUS":
        return got.shape == want.shape and got.tolist() == want.tolist()
    return got.dtype == want.dtype and np.allclose(got, want, rtol, atol, equal_nan=True)


def with_constant_inputs(model: onnx.ModelProto, feed: Feed) -> tuple[onnx.ModelProto, Feed]:
    frozen = onnx.ModelProto()
    frozen.CopyFrom(model)
    frozen.ir_version = max(frozen.ir_version, 4)
    tensors = {v.name for v in model.graph.input if v.type.HasField("tensor_type")}
    del frozen.graph.input[:]
    frozen.graph.input.extend(v for v in model.graph.input if v.name not in tensors)
    frozen.graph.initializer.extend(
        onnx.numpy_helper.from_array(feed[n], n) for n in sorted(tensors)
    )
    return frozen, {name: value for name, value in feed.items() if name not in tensors}


def why_not_run(error: Exception) -> str:
    for words, reason in (
        (("under development", "IR version"), "newer than onnxruntime"),
        (("NOT_IMPLEMENTED", "not a registered"), "onnxruntime has no kernel"),
        (
            ("Numpy_type", "numpy type", "data type"),
            "a type that onnxruntime cannot take from numpy",
        ),
    ):
        if any(word in str(error) for word in words):
            return reason
    return "onnxruntime refuses it"


def judge(model: onnx.ModelProto, feed: Feed, want: Any, rtol: float, atol: float) -> str:
    try:
        own = run(model, feed)
    except Exception as error:
        return f"not run: {why_not_run(error)}"
    if want is not None and not agrees(own, want, rtol, atol):
        return "not run: onnxruntime itself misses the expected output"
    for target in ("fused", "ort", "onnx"):
        try:
            optimized = onnxfuse.optimize(model, target=target, verify=False).model
            got = run(optimized, feed)
        except Exception as error:
            return f"CRASH ({target}): {type(error).__name__}: {str(error)[:200]}"
        if not agrees(got, own if want is None else want, rtol, atol):
            return f"WRONG ({target})"
    return "passed"


def case_results(case: TestCase) -> Iterator[tuple[str, str]]:
    assert case.model is not None and case.data_sets is not None
    inputs, want = case.data_sets[0]
    feed = {
        value.name: plain(data) for value, data in zip(case.model.graph.input, inputs, strict=False)
    }
    verdict = judge(case.model, feed, want, case.rtol, case.atol)
    yield "as it is", verdict
    if not verdict.startswith("not run"):
        yield (
            "constant inputs",
            judge(*with_constant_inputs(case.model, feed), want, case.rtol, case.atol),
        )


def light_results(path: Path) -> Iterator[tuple[str, str]]:
    model = onnx.load(path)
    weights = {tensor.name for tensor in model.graph.initializer}
    feed = {
        value.name: np.random.default_rng(0).random(
            [d.dim_value or 1 for d in value.type.tensor_type.shape.dim], np.float32
        )
        for value in model.graph.input
        if value.name not in weights
    }
    yield "light models", judge(model, feed, None, 1e-3, 1e-6)


def main() -> int:
    pattern = sys.argv[1] if len(sys.argv) > 1 else ""
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases()
    light = sorted((Path(onnx.__file__).parent / "backend/test/data/light").glob("*.onnx"))
    jobs = [(case.name, case_results(case)) for case in cases] + [
        (p.stem, light_results(p)) for p in light
    ]
    counts: Counter[tuple[str, str]] = Counter()
    for name, results in (job for job in jobs if pattern in job[0]):
        for form, verdict in results:
            counts[form, verdict.partition(" (")[0]] += 1
            if verdict.startswith(("WRONG", "CRASH")):
                print(f"{name}, {form}: {verdict}", flush=True)
    for (form, verdict), count in sorted(counts.items()):
        print(f"{count:5}  {form}: {verdict}")
    return int(any(verdict in ("WRONG", "CRASH") for _, verdict in counts))


if __name__ == "__main__":
    sys.exit(main())
