"""`verify` on two folders, whose models are paired by their paths."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from onnxfuse.data.files.arrays import with_guarded_saving
from onnxfuse.errors import NoScoresError
from onnxfuse.files import Guard, read_folder
from onnxfuse.options import StrPath, VerifyOptions, about
from onnxfuse.parity.entry import check_limits, compared
from onnxfuse.parity.folder_flags import flags_by_model
from onnxfuse.parity.with_program import judged_pairs, with_program
from onnxfuse.program.record import has_program
from onnxfuse.program.view import Subject
from onnxfuse.report.parity import Parity


def verify_folders(
    original: StrPath, candidate: StrPath, options: VerifyOptions
) -> tuple[Parity, dict[str, Parity]]:
    """The verdict on all, and on each."""
    check_limits(options)
    options = with_guarded_saving(options, guard := Guard([original, candidate], vars(options)))
    first, second = (
        read_folder(Path(original), [candidate]),
        read_folder(Path(candidate), [original]),
    )
    shared = flags_by_model([first.root / name for name in first.models], options)
    flags = {
        name.as_posix(): replace(shared[first.root / name], progress=about(name, options))
        for name in first.models
    }
    refusals: dict[str, NoScoresError] = {}

    def compare(name: str, own: VerifyOptions, by_program: bool) -> Parity:
        if Path(name) not in second.models:
            return Parity("failed", f"it is missing from {candidate}")
        pair = first.root / name, second.root / name
        try:
            return compared(*pair, own, by_program=by_program)
        except NoScoresError as refusal:
            refusals[name] = refusal
            if len(refusals) == len(flags):
                raise next(iter(refusals.values())) from None
            return compared(*pair, replace(own, last_token=False), by_program=by_program)

    if has_program(options):
        old, new = (Subject.of(each.root, list(each.models)) for each in (first, second))
        found, result = judged_pairs(old, new, options, flags, guard, compare)
    else:
        found, result = {name: compare(name, own, False) for name, own in flags.items()}, None
    return with_program(_overall(found), result), found


def _overall(found: Mapping[str, Parity]) -> Parity:
    for status in ("failed", "unchecked"):
        for name, each in found.items():
            if each.status == status:
                return Parity(each.status, f"{name}: {each.message}")
    is_lossy = any(each.is_lossy for each in found.values())
    return Parity("passed", "every model matches its original", is_lossy=is_lossy)
