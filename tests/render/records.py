"""Records with every field filled. `name` stands wherever a model's own text can appear."""

from dataclasses import replace

from onnxfuse.report.inspection import Cost, Inspection, TensorInfo
from onnxfuse.report.optimization import (
    Decline,
    Drawing,
    Example,
    Gate,
    ModelStats,
    Report,
    RewriteChecks,
    RewriteFault,
    Shrink,
    TuneChoice,
)
from onnxfuse.report.parity import Divergence, OutputParity, Parity
from onnxfuse.report.timing import Benchmark, CaseTiming, OpTime, Timing

# Means something to a terminal, to rich, to Markdown and to HTML.
AWKWARD = '\x1b[2J[/red]:smile:"><img src=x>|`*a*`_b_[c](d)&lt;\n# e\u202e\udc80'
AWKWARD_SHOWN = r'\x1b[2J[/red]:smile:"><img src=x>|`*a*`_b_[c](d)&lt;\n# e\u202e\udc80'


def stats(name="Add"):
    ops = {"MatMul": 16, "ReduceMean": 10, "Softmax": 2, name: 38}
    return ModelStats(182, 182, 505_000, 14, 7, ops, {"float32": 470_000})


def norm_example(name="x"):
    steps = ["ReduceMean", "Sub", "Pow", "ReduceMean", "Add", "Sqrt", "Div", "Mul", "Add"]
    chain = [(index, index + 1) for index in range(3, 11)]
    edges = [(0, 3), (0, 4), (4, 9), (1, 10), (2, 11), *chain]
    before = Drawing([name, "scale", "bias", *steps], edges, 3)
    after = Drawing([name, "scale", "bias", "LayerNormalization"], [(0, 3), (1, 3), (2, 3)], 3)
    return Example("layernorm", name, before, after)


def output(name="logits", **changes):
    found = OutputParity(name, True, 2.4e-6, 3e-4, 2e-7, 1.0, 1e-3, 1e-4, 0.0, 0.02)
    return replace(found, **changes)


def passed_parity(name="logits"):
    return Parity("passed", "The outputs match.", ["batch=1", name], outputs=[output(name)])


def failed_parity(name="logits", outputs=1):
    wrong = output(name, passed=False, max_abs_error=0.5, smallest_atol=0.491, tolerance_used=480)
    return Parity(
        "failed",
        "The outputs differ.",
        cases=["batch=1", f"{name} padded"],
        interface=[f"output {name} is renamed"],
        outputs=[wrong] * outputs,
        failing_case=f"{name} padded",
        divergence=Divergence(name, "Softmax", name, f"fused {name}", "differs by 0.5"),
    )


def report(name="logits", **changes):
    after = ModelStats(
        31, 64, 480_000, 17, 10, {"FusedAttention": 2, name: 5}, {"float32": 470_000}
    )
    found = Report(
        input="in.onnx",
        output="out.onnx",
        target="fused",
        provider="cpu",
        verdict="Verified and saved.",
        written=True,
        before=stats(name),
        after=after,
        fusions={"layernorm": 5, "attention": 2, "gemm-bias": 10},
        simplifications={"fold": 40, "dead": 2},
        wrappers={"gemm-bias": 10},
        declines=[Decline("gelu", f"{name}{n}", "the Erf has another reader") for n in range(5)],
        examples=[norm_example(name)],
        saved_bytes={"unused weights": 25_000},
        notes=[f"{name} is kept"],
        suggestions=["--skip-padding would apply"],
        parity=passed_parity(name),
        rewrite_checks=RewriteChecks(17, 16, 4, [Decline("attention", name, "has no shape")]),
        shrink=Shrink("int8", 0.05, 0.031, 12, {name: "fp16"}),
        tuning=[TuneChoice("attention", "kernel", {"kernel": 1.2, "parts": 1.9})],
        gates=[Gate("--max-size", "1 MB", "480 kB", True)],
    )
    return replace(found, **changes)


def failed_report(name="logits", outputs=1):
    faults = [RewriteFault("gelu", name, "differs by 0.01")] * outputs
    return report(
        name,
        exit_code=1,
        written=False,
        verdict="Parity failed; nothing was written.",
        parity=failed_parity(name, outputs),
        rewrite_checks=RewriteChecks(17, 17, 4, faults=faults),
    )


def benchmark(name="MatMul", interval=(1.9, 2.1)):
    first = Timing("a.onnx", 50, 10.0, 11.0, 1.0, 1.0, 1.0, 80.0, [OpTime(name, 4, 9.0, 0.9)])
    second = Timing("b.onnx", 50, 5.0, 5.5, sum(interval) / 2, *interval, 60.0)
    return Benchmark(["a.onnx", "b.onnx"], "cpu", 1, "1.32", [CaseTiming(name, [first, second])])


def inspection(name="ids"):
    return Inspection(
        model="in.onnx",
        inputs=[TensorInfo(name, "int64", [name, 3])],
        outputs=[TensorInfo("y", "float32", None)],
        opsets={"": 14},
        stats=stats(name),
        largest_weights=[TensorInfo(name, "float32", [256, 64], 65_536)],
        cost=Cost({name: 1}, [name], 2_500_000, 470_000, 24, 30_000, 2),
        fusions={"layernorm": 5},
        declines=[Decline("gelu", name, "the Erf has another reader")],
    )
