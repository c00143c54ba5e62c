"""`onnxfuse bench`: times models on the user's inputs, or on one that is invented."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from onnxfuse.data.case import BENCH_RECIPE, PARITY_RECIPES, Call, Case
from onnxfuse.data.given import given_cases, is_complete, with_right_masks
from onnxfuse.data.invented.inventor import Inventor
from onnxfuse.data.invented.survey import survey_inputs
from onnxfuse.errors import InputError, plural
from onnxfuse.files import Guard, load_model
from onnxfuse.graph.dataflow import inline_functions
from onnxfuse.graph.interface import read_interface
from onnxfuse.options import RunOptions
from onnxfuse.program.program import Program
from onnxfuse.program.record import has_program, record, unseen, with_calls, with_stderr
from onnxfuse.program.view import Subject
from onnxfuse.report.timing import Benchmark
from onnxfuse.run.failure import Failure
from onnxfuse.run.session import Session
from onnxfuse.run.timing import Pace, checked, time_models
from onnxfuse.run.values import Feed, Outputs
from onnxfuse.signature.config import read_settings
from onnxfuse.signature.signature import read_signature


def bench(
    paths: Sequence[Path],
    options: RunOptions,
    *,
    threads: int | None = None,
    profile: bool = False,
    seconds: float = 3.0,
    home: Path | None = None,
) -> Benchmark:
    """The models take turns for `seconds` on every input. Raises InputError if one does not run."""
    if not paths:
        raise InputError("there is no model to time")
    if threads is not None and threads < 1:
        raise InputError(f"--threads must be at least 1, not {threads}")
    pace = Pace(seconds, threads=threads, profile=profile)
    notes = []
    if has_program(options):
        for path in paths:
            load_model(path)  # A broken file is refused before the program runs.
        program = Program(options, Subject.of(paths[0]))
        run = record(program, options, Guard(paths, vars(options)), paths)
        options = with_calls(options, run, "")
        if not (use := run.uses.get("")) or not use.calls:
            raise with_stderr(InputError(f"{unseen(program, run)}; give --inputs instead"), run)
        notes.append(
            f"The program made {plural(use.count, 'call')}. Of those recorded, the smallest, the "
            "middle and the largest were timed."
        )
    feeds = partial(timed_feeds, options, home or paths[0].absolute().parent)
    found = time_models(paths, options, feeds, pace)
    return replace(found, notes=notes + found.notes)


def timed_feeds(
    options: RunOptions, home: Path | None, path: Path, session: Session
) -> list[tuple[str, Feed]]:
    """`home` is the folder that the user keeps the model in, of which `path` may be a copy."""

    def execute(feed: Feed) -> Outputs | Failure:
        result = session.run(feed)
        if isinstance(result, Failure) and result.cause != "error":
            checked(result, path, session.runner)
        return result

    model = load_model(path).model
    inline_functions(model)
    interface = read_interface(model)
    signature = read_signature(model, interface)
    survey, settings = survey_inputs(model, signature.inputs), read_settings(home)

    def invent(given: Case | None) -> Case:
        inventor = Inventor(
            survey, options, execute, given=given.feed if given else None, settings=settings
        )
        trial = inventor.follow(BENCH_RECIPE) or next(
            iter(inventor.invent(PARITY_RECIPES[:1])), None
        )
        if trial is None:
            cause = inventor.refusal.message if inventor.refusal else ""
            raise InputError(f"{path} refuses invented inputs ({cause}); give --inputs")
        return Case(given.label, trial[0].feed) if given else trial[0]

    read = partial(given_cases, options, fixed_dims={}, home=home)
    given = with_right_masks(list(read(signature)), signature, execute, read)
    calls = sorted((case for case in given if isinstance(case, Call)), key=lambda case: case.size)
    typical = [calls[at] for at in (0, (len(calls) - 1) // 2, -1) if calls]
    given = [case for case in given if not isinstance(case, Call)]
    given += {case.size: case for case in typical}.values()
    cases = [case if is_complete(case.feed, interface) else invent(case) for case in given]
    return [(case.label, case.feed) for case in cases or [invent(None)]]
