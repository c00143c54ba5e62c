"""`verify` on two folders, whose models are paired by their paths."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from onnxfuse.data.files.arrays import with_guarded_saving
from onnxfuse.errors import NoScoresError
from onnxfuse.files import Guard, read_folder
from onnxfuse.options import StrPath, VerifyOptions, about
from onnxfuse.parity.entry import verify
from onnxfuse.parity.folder_flags import flags_by_model
from onnxfuse.report.parity import Parity


def verify_folders(
    original: StrPath, candidate: StrPath, options: VerifyOptions
) -> dict[str, Parity]:
    options = with_guarded_saving(options, Guard([original, candidate], vars(options)))
    first, second = (
        read_folder(Path(original), [candidate]),
        read_folder(Path(candidate), [original]),
    )
    flags = flags_by_model([first.root / name for name in first.models], options)
    found, refusals = {}, []
    for name in first.models:
        own = replace(flags[first.root / name], progress=about(name, options))
        pair = first.root / name, second.root / name
        try:
            missing = Parity("failed", f"it is missing from {candidate}")
            parity = verify(*pair, **vars(own)) if name in second.models else missing
        except NoScoresError as refusal:
            refusals.append(refusal)
            parity = verify(*pair, **vars(replace(own, last_token=False)))
        found[name.as_posix()] = parity
    if len(refusals) == len(found):
        raise refusals[0]
    return found


def overall(found: Mapping[str, Parity]) -> Parity:
    for status in ("failed", "unchecked"):
        for name, each in found.items():
            if each.status == status:
                return Parity(each.status, f"{name}: {each.message}")
    return Parity("passed", "every model matches its original")
