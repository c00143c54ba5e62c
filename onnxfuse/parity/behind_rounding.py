"""Compares two models once more, with the rounding of their activations switched off."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from onnxfuse.parity.comparison import Comparison
from onnxfuse.parity.evidence import Evidence
from onnxfuse.parity.tolerating import Tolerances
from onnxfuse.parity.variants.unrounded import unround
from onnxfuse.parity.variants.variant import Variant


def look_behind_rounding(comparison: Comparison, evidence: Evidence, candidate: Path) -> None:
    """Adds the misses that an allowance for noise has hidden."""
    # Choices may tie, and are compared once they are opened.
    names = tuple(name for name, output in comparison.outputs.items() if not output.decided)
    if not names or not any(each.allowance for each in evidence.findings):
        return
    variant = Variant("Comparing without the rounding of activations", unround, unround, names)
    seen = comparison.through(variant, candidate, evidence.cases, Tolerances(comparison.options))
    if seen is None:
        return
    evidence.unrounded.update(f.name for f in seen.findings if not (f.drowned or f.case.probe))
    evidence.findings += (each for each in seen.findings if not each.passed)
    if miss := seen.miss:
        wording = f"{miss.wording}, once neither model rounds its activations"
        evidence.miss, evidence.missed_in = replace(miss, wording=wording), variant
