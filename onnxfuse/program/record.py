"""The first run of a program, with the original, whose calls become the examples."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from onnxfuse.errors import InputError, OnnxFuseError
from onnxfuse.files import Guard
from onnxfuse.options import ProgramBudget, ProgramOptions, RunOptions
from onnxfuse.program import recordings
from onnxfuse.program.program import Program, Run

Flags = TypeVar("Flags", bound=RunOptions)
Error = TypeVar("Error", bound=OnnxFuseError)


def has_program(options: RunOptions) -> bool:
    """Raises InputError for a flag that needs one."""
    if options.run is not None or options.evaluate is not None:
        return True
    needing = [name for name in (*vars(ProgramBudget()), "save_inputs") if _is_set(options, name)]
    if needing:
        raise InputError(f"--{needing[0].replace('_', '-')} needs a program, which --run names")
    return False


def _is_set(options: RunOptions, name: str) -> bool:
    return getattr(options, name, None) is not None


def record(program: Program, options: RunOptions, guard: Guard, models: Sequence[Path]) -> Run:
    """`models` are all that the command reads or writes, where no recording may go."""
    folder = None if options.save_inputs is None else Path(options.save_inputs)
    if folder:
        recordings.check_folder(folder, guard, models)
    options.progress("Running the program with the original")
    run = succeeded(program, program.run({}, records=True))
    if not (run.uses or program.takes_the_path):
        raise _never_loaded(program, run)
    calls = {name: use.calls for name, use in run.uses.items() if use.calls}
    if folder and not calls:
        raise InputError(f"--save-inputs has nothing to save: {unseen(program, run)}")
    if folder:
        recordings.check_folder(folder, guard, models)  # The program may have written there.
        recordings.save_calls(calls, folder)
    return run


def with_calls(options: Flags, run: Run, name: str) -> Flags:
    """The flags for one model, whose calls count among its inputs. They name no program."""
    calls = run.uses[name].calls if name in run.uses else []
    if calls and options.expect and not callable(options.expect):
        raise InputError("--expect holds the outputs of --inputs, so it cannot take a program's")
    blank = {**vars(ProgramOptions()), **vars(ProgramBudget())}
    changes = {field: value for field, value in blank.items() if hasattr(options, field)}
    changes["inputs"] = [*options.inputs, *calls]
    return replace(options, **changes)


def succeeded(program: Program, run: Run) -> Run:
    if run.failure:
        raise with_stderr(InputError(f"{program.name} {run.failure} with the original"), run)
    return run


def _never_loaded(program: Program, run: Run) -> InputError:
    path = program.subject.path
    what = path.name if "" in program.subject.models else f"a model of {path.name}"
    hint = (
        "check the path that it loads, or pass it {model}, which a program needs that is not in "
        "Python, or that ignores PYTHONPATH"
    )
    return with_stderr(InputError(f"{program.name} never runs {what}; {hint}"), run)


def unseen(program: Program, run: Run) -> str:
    """Why a run gave no examples."""
    lost = next((use.lost for use in run.uses.values() if use.lost), None)
    return (
        f"no call of {program.name} could be recorded"
        f"{f' ({lost})' if lost else ', which takes the Python package of onnxruntime'}"
    )


def with_stderr(error: Error, run: Run) -> Error:
    """As notes, which the terminal shows and no report does."""
    for line in run.stderr:
        error.add_note(line)
    return error
