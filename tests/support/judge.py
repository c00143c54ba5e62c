"""What must hold for every model that the optimizer returns, with its own parity gate off."""

from contextlib import contextmanager
from functools import cached_property

import onnx

import onnxfuse
from tests.support import runtime

TARGETS = ("fused", "ort", "onnx")
NEWEST = "onnxruntime:1.32"


class FaultError(AssertionError):
    def __init__(self, kind, detail):
        super().__init__(f"{kind}: {detail}")
        self.kind = kind


@contextmanager
def _blamed(kind):
    try:
        yield
    except Exception as error:
        raise FaultError(kind, f"{type(error).__name__}: {error}") from error


class Original:
    """A model and its feeds, against which the result for each target is judged."""

    def __init__(self, model, feeds, precision="float32"):
        self.model, self.feeds, self.precision = model, feeds, precision
        self.expected = runtime.run(model, feeds)
        self._passed = set()

    @cached_property
    def _noise(self):
        return runtime.rounding_noise(self.model, self.feeds, self.expected)

    @cached_property
    def _survives_onnxruntime(self):
        """onnxruntime's own optimizer has faults too, and they are not ours."""
        try:
            return not self._difference(model=self.model, optimised=True)
        except Exception:
            return False

    def _difference(self, *, model, optimised):
        actual = runtime.run(model, self.feeds, optimised=optimised)
        # onnxruntime's own fusions keep their constants in float32.
        precision = "float32" if optimised and self.precision == "float64" else self.precision
        if runtime.first_difference(self.expected, actual, None, precision) is None:
            return None
        return runtime.first_difference(self.expected, actual, self._noise, precision)

    def optimize(self, **options):
        """The optimized model and the report. Raises FaultError if anything is wrong with them."""
        with _blamed("crash"):
            model, report = onnxfuse.optimize(self.model, verify=False, **options)
        return self.judge(model, report, **options)

    def judge(self, model, report, **options):
        content = model.SerializeToString()
        if content not in self._passed:
            self._check_interface(model, options)
            with _blamed("invalid"):
                onnx.checker.check_model(content)
            self._check_results(model)
            self._passed.add(content)
        _check_target(model, options.get("target", "fused"))
        # The first run has used up the names of the fixed dimensions.
        options.pop("fix_dims", None)
        with _blamed("crash on the second run"):
            again, second = onnxfuse.optimize(model, verify=False, **options)
        if again.SerializeToString() != content:
            raise FaultError("second run differs", second.fusions | second.simplifications)
        return model, report

    def _check_interface(self, model, options):
        before, after = self.model.graph, model.graph
        frozen = [t.name for t in before.initializer] if options.get("freeze_initializers") else ()
        inputs = [value for value in before.input if value.name not in frozen]
        outputs = [v for v in before.output if v.name in options.get("outputs", [v.name])]
        for wanted, found in ((inputs, after.input), (outputs, after.output)):
            fixed = options.get("fix_dims", {})
            old, new = [_signature(v, fixed) for v in wanted], [_signature(v, {}) for v in found]
            if fixed and wanted is outputs and len(old) == len(new):
                old = [self._with_known_sizes(*pair) for pair in zip(old, new, strict=True)]
            if old != new:
                raise FaultError("interface", f"{new}")

    def _with_known_sizes(self, old, new):
        """Once sizes are fixed, an output may declare those that it has on every feed."""
        name, dtype, dims = old
        sizes = [{each[name].shape[axis] for each in self.expected} for axis in range(len(dims))]
        parts = zip(dims, new[2], sizes, strict=False)
        return name, dtype, [now if seen == {now} else was for was, now, seen in parts]

    def _check_results(self, model):
        with _blamed("does not run"):
            problem = self._difference(model=model, optimised=False)
        if problem:
            raise FaultError("wrong result", problem)
        try:
            problem = self._difference(model=model, optimised=True)
        except Exception as error:
            problem = str(error)
        if problem and self._survives_onnxruntime:
            raise FaultError("wrong at onnxruntime's default level", problem)


def _signature(value, fixed):
    tensor = value.type.tensor_type
    dims = [fixed.get(dim.dim_param, dim.dim_param or dim.dim_value) for dim in tensor.shape.dim]
    return value.name, tensor.elem_type, dims


def _check_target(model, target):
    domains = {node.domain for node in runtime.nodes_in(model.graph)} - {"", runtime.OPAQUE}
    allowed = {"fused": {"com.microsoft", "onnxfuse"}, "ort": {"com.microsoft"}, "onnx": set()}
    if not domains <= allowed[target] or (model.functions and target != "fused"):
        raise FaultError("not for the target", f"{domains}, {len(model.functions)} functions")
