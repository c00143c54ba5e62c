"""Compares two models once more, with the rounding of their activations switched off."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import onnx_ir as ir

from onnxfuse.data.original import Original
from onnxfuse.files import load_model, stage_model
from onnxfuse.metrics.agreement import Agreement
from onnxfuse.options import RunOptions
from onnxfuse.parity.evidence import Evidence
from onnxfuse.parity.examiner import Examiner
from onnxfuse.parity.finding import Finding
from onnxfuse.parity.locate.search import locate_mismatch
from onnxfuse.parity.tolerating import Tolerances
from onnxfuse.parity.variants.smoothing import smooth
from onnxfuse.report.parity import Divergence
from onnxfuse.run.failure import Failure
from onnxfuse.run.runner import Runner


class SmoothedCheck:
    def __init__(
        self,
        path: Path,
        runner: Runner,
        options: RunOptions,
        examine: Callable[[Original], Examiner],
        cleanup: ExitStack,
    ) -> None:
        self._path, self._runner, self._examine, self._cleanup = path, runner, examine, cleanup
        self._options = replace(options, inputs=(), ranges={}, dims={})

    def look_through(self, evidence: Evidence, candidate: Path) -> None:
        """Adds the misses that an allowance for noise has hidden."""
        if not any(each.allowance for each in evidence.findings) or self._examiner is None:
            return
        with _smoothed(candidate) as found:
            if found is None:
                return
            self._options.progress("Comparing without the rounding of activations")
            if isinstance(judge := self._examiner.judge(evidence.cases), Failure):
                return
            cases = [case for case in evidence.cases if case in judge.expected.results]
            seen = Evidence(cases, Tolerances(self._options))
            self._examiner.gather(seen, judge, *found, levels=(False,))
        if seen.breakdown:
            return
        # Choices may tie, and are compared once they are opened.
        kept = [each for each in seen.findings if each.name not in evidence.may_tie]
        evidence.smoothed.update(f.name for f in kept if not (f.drowned or f.case.probe))
        missed = (each for each in kept if not each.passed)
        evidence.findings += (replace(f, smoothed=True, agreement=Agreement()) for f in missed)

    def locate(self, candidate: Path, mismatch: Finding) -> Divergence | None:
        with _smoothed(candidate) as found:
            assert found and self._examiner
            return locate_mismatch(self._examiner.original, found[0], mismatch, self._runner)

    @cached_property
    def _examiner(self) -> Examiner | None:
        found = self._cleanup.enter_context(_smoothed(self._path))
        if found is None:
            return None
        return self._examine(Original(found[0], self._options, self._runner, self._cleanup, {}))


@contextmanager
def _smoothed(path: Path) -> Iterator[tuple[Path, ir.Model] | None]:
    model = load_model(path).model
    if not smooth(model):
        yield None
        return
    with stage_model(model, None) as staged:
        yield staged.path, model
