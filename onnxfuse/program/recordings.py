"""`--save-inputs`: keeps a program's calls as files that `--inputs` reads back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from onnxfuse.data.case import Case
from onnxfuse.data.files.arrays import has_signature, to_archive
from onnxfuse.errors import InputError
from onnxfuse.files import Guard
from onnxfuse.files.links import real_path
from onnxfuse.files.scratch import move, scratch_folder, writing
from onnxfuse.files.walking import files_below

_SIGNATURE = b"onnxfuse: a call of a program"


def check_folder(folder: Path, guard: Guard, models: Sequence[Path]) -> None:
    """It may hold earlier recordings, which are replaced, and nothing else."""
    flag = f"--save-inputs {folder}"
    for model in models:
        if real_path(folder).is_relative_to(real_path(model)):
            raise InputError(f"{flag} lies in {model}, with which your data would be passed on")
        if real_path(model).is_relative_to(real_path(folder)):
            raise InputError(f"{flag} would hold {model}; give a folder of its own")
    with writing(flag):
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{flag} is a file; give a new folder")
        for path in folder.rglob("*"):
            if path.is_symlink() or not (path.is_dir() or has_signature(path, _SIGNATURE)):
                raise InputError(
                    f"{flag} holds {path.name}, which is no recording; give a new folder"
                )
    for path in files_below(folder) if folder.is_dir() else ():
        guard.check(path)
    with scratch_folder(real_path(folder)):
        pass


def save_calls(calls: Mapping[str, Sequence[Case]], folder: Path) -> None:
    """A folder's models each get a subfolder. Only the user may read them."""
    target = real_path(folder)
    with scratch_folder(target) as scratch, writing(folder):
        (new := scratch / "new").mkdir(mode=0o700)
        for name, own in calls.items():
            (new / name).mkdir(parents=True, exist_ok=True)
            for number, call in enumerate(own, 1):
                (file := new / name / f"{number:04}.npz").touch(mode=0o600)
                file.write_bytes(to_archive(call, _SIGNATURE))
        if target.exists():
            move(target, scratch / "earlier")
        move(new, target)
