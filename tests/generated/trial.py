"""What a generated model must pass, in the tests and in `scripts/fuzz.py`."""

import onnx

from onnxfuse.errors import InputError
from onnxfuse.options import Options
from onnxfuse.pipeline.candidate import make_candidate
from onnxfuse.pipeline.job import Job
from onnxfuse.pipeline.phases import make_plan
from onnxfuse.pipeline.rewrite_checks import check_regions
from onnxfuse.report.optimization import Report
from tests.support.judge import FaultError
from tests.support.runtime import OPAQUE

# With these a model may hold a node that has no form for the output, which is exit 2.
_NARROWING = {"opset", "runtimes", "disable"}
# As within one model, rewrites of equal form are run once.
_CHECKED = set()


def trial(original, runner, **options):
    """The report, or None for a refusal that the flags explain. Raises FaultError.

    The results are equal, the checker passes, a second run is idle, and no rewrite fails the
    product's own check of it, which would have cost a user that rewrite.
    """
    report = Report("", None, "", "cpu")
    try:
        candidate = make_candidate(original.model, make_plan(Options(**options)))
        regions, target = candidate.recorder.regions, candidate.workspace.target
        for form in list(regions):
            key = hash((form, regions[form].opsets, target.name))
            if key in _CHECKED:
                del regions[form]
            _CHECKED.add(key)
        faults = check_regions(candidate.recorder, candidate.workspace, runner).faults
        with Job(original.model, None, False, None).first_sound_result(candidate, report) as made:
            model = onnx.load(made.staged.path)
    except Exception as error:
        # After an op that nothing describes, a contrib op cannot be taken apart either.
        is_opaque = any(each.domain == OPAQUE for each in original.model.opset_import)
        is_explained = _NARROWING & options.keys() or (is_opaque and "is not known" in str(error))
        if isinstance(error, InputError) and is_explained:
            return None
        raise FaultError("crash", f"{type(error).__name__}: {error}") from error
    original.judge(model, report, **options)
    if faults or report.left_out:
        raise FaultError("recovery", (faults or report.left_out)[0])
    if any(function.overload for function in model.functions):
        raise FaultError("not for the target", "it has overloads")
    return report
