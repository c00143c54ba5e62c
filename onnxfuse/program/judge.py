"""Shows that a program can tell a broken model, and then lets it judge candidates."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self

from onnxfuse.data.case import Case
from onnxfuse.errors import InputError, OnnxFuseError, UnverifiableError, plural
from onnxfuse.files import Guard, stage_model
from onnxfuse.options import Progress, RunOptions, VerifyOptions
from onnxfuse.program import record
from onnxfuse.program.disturbance import DIRECTIONS, Ends, disturbed, output_ends
from onnxfuse.program.lines import Results
from onnxfuse.program.program import Program, Run
from onnxfuse.program.score import last_number
from onnxfuse.program.terms import Finding, ProgramTerms
from onnxfuse.program.view import Subject
from onnxfuse.report.parity import Parity
from onnxfuse.report.program import ProgramResult

_SHOWN_CHANGES, _LISTED_CHANGES = 3, 1000

# Checks one model's candidate on some calls, with the default tolerances.
Recheck = Callable[[str, Sequence[Case]], Parity]
Group = tuple[str, ...]  # models that are disturbed together


@dataclass(frozen=True)
class Judgement:
    result: ProgramResult
    strain: float  # the share of the budget that is used, with a margin for unseen inputs
    is_sure: bool  # whether it printed enough to spend more of the budget on
    models: Mapping[str, Path]
    may_be_luck: bool  # that it has no margin


@contextmanager
def open_judge(
    subject: Subject,
    options: VerifyOptions,
    flags: Mapping[str, RunOptions],
    guard: Guard,
    others: Sequence[Path],
    *,
    is_lossy: bool,
) -> Iterator[Judge]:
    """`flags` are those of each model. `others` are the models that are written or compared."""
    program, terms = Program(options, subject), ProgramTerms.of(options, is_lossy=is_lossy)
    first = record.record(program, options, guard, [subject.path, *others])
    with Judge(program, first, terms, options.progress) as judge:
        judge.examine({name: judge.with_calls(name, own) for name, own in flags.items()})
        yield judge


class Judge:
    """On leaving, the program runs with the original, unless its last models were kept."""

    def __init__(
        self, program: Program, first: Run, terms: ProgramTerms, progress: Progress
    ) -> None:
        self._program, self.first, self.terms = program, first, terms
        self.subject, self._progress = program.subject, progress
        self._second, self._disturbed = first, dict[Group, list[Run]]()
        self._results = Results(first, first, [])
        # The models that would miss the budget if they were broken.
        self.vouches_for: set[str] = set()
        self._blindness: str | None = None
        self._chosen: Mapping[str, Path] = {}
        self._kept: Mapping[str, Path] = {}
        self._made: list[ProgramResult] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        if self._program.last not in ({}, self._kept) and not isinstance(error, KeyboardInterrupt):
            self._progress("Running the program with the original, so that its files are right")
            with suppress(OnnxFuseError):
                self._program.run({})
        for each in self._made:
            each.runs = self._program.runs

    def with_calls(self, name: str, options: record.Flags) -> record.Flags:
        return record.with_calls(options, self.first, name)

    def choose(self, judgement: Judgement) -> None:
        self._chosen = judgement.models

    def keep(self) -> None:
        """The chosen models are saved, so the program's files may stay as those left them."""
        self._kept = self._chosen

    def examine(self, flags: Mapping[str, RunOptions]) -> None:
        """Learns what the program can see. `flags` has each model's inputs."""
        program, first, terms = self._program, self.first, self.terms
        if terms.score:
            terms.score.original_score(first.lines, program.name)
        models = program.subject.models
        ends = cache(lambda name: output_ends(models[name], flags[name], models[name].parent))
        names = tuple(first.uses or models)
        # A lossy model needs the program's word on itself, and not on its neighbour.
        groups = [(name,) for name in names] if terms.is_lossy else [names]
        if first.lines:
            self._disturb(groups, ends)
            self._progress("Running the program with the original again")
            self._second = record.succeeded(program, program.run({}))
            self._disturb(groups, ends)
        runs = [run for own in self._disturbed.values() for run in own]
        self._results = Results(first, self._second, runs)
        self._blindness = self._why_blind(runs)
        if cause := self._blindness:
            if runs and all(run.failure for run in runs):
                self._try_with_a_copy(names)
            if not first.uses and not (self._results or any(run.failure for run in runs)):
                raise self._of_no_use()
            if terms.must_judge:
                crashed = next((run for run in runs if run.failure), first)
                raise record.with_stderr(UnverifiableError(f"{program.name} {cause}"), crashed)
        else:
            seen = (group for group, own in self._disturbed.items() if any(map(self._catches, own)))
            self.vouches_for = {name for group in seen for name in group}

    def _try_with_a_copy(self, names: Group) -> None:
        """The place of a swapped model may be at fault, and then no candidate can pass."""
        program = self._program
        if not program.takes_the_path:
            return
        self._progress("Running the program with a copy of the original")
        if (run := program.run({name: program.subject.models[name] for name in names})).failure:
            message = (
                f"{program.name} {run.failure} even with a copy of the original, which lies among "
                "links to the files beside it; let it write its own files elsewhere"
            )
            raise record.with_stderr(UnverifiableError(message), run)

    def _disturb(self, groups: Sequence[Group], ends: Callable[[str], Ends]) -> None:
        for group in groups:
            runs = self._disturbed.setdefault(group, [])
            while len(runs) < len(DIRECTIONS) and not self._suffice(runs):
                self._progress("Running the program with a disturbed model")
                with ExitStack() as stack:
                    paths, way = self._program.subject.models, DIRECTIONS[len(runs)]
                    copies = {name: disturbed(paths[name], ends(name), way) for name in group}
                    staged = {
                        k: stack.enter_context(stage_model(v, None)) for k, v in copies.items()
                    }
                    runs.append(self._program.run({k: each.path for k, each in staged.items()}))

    def _suffice(self, runs: Sequence[Run]) -> bool:
        if self.terms.score and not any(self._score_used(run) > 1 for run in runs):
            return False
        results = Results(self.first, self._second, runs)
        # An exact run must keep every line, so it need not know which are results.
        return self.terms.least_same is None or (
            results.are_all_found if self.terms.is_lossy or self.terms.is_stated else bool(results)
        )

    def _score_used(self, run: Run) -> float:
        """By a disturbed model. One that prints no score shows nothing."""
        assert self.terms.score
        before, after = (last_number(each.lines, self.first.lines) for each in (self.first, run))
        is_cut_short = run.failure and len(run.lines) != len(self.first.lines)
        return 0.0 if is_cut_short or before is None else self.terms.score.used(before, after)

    def _catches(self, run: Run) -> bool:
        """Whether the budget refuses a disturbed model."""
        by_score = self.terms.score and self._score_used(run) > 1
        has_lines = self.terms.least_same is not None and self._results
        return bool(by_score or (has_lines and self.terms.of_lines(self._results, run).is_miss))

    def _why_blind(self, runs: Sequence[Run]) -> str | None:
        """Why a pass would mean nothing. It completes "the program …"."""
        terms, results = self.terms, self._results
        instead = "" if terms.is_stated else ", or give a budget such as --max-error"
        if not self.first.lines:
            return f"prints nothing; let it print its results{instead}"
        is_seen = any(self._score_used(run) > 1 for run in runs) if terms.score else bool(results)
        if not is_seen and all(run.failure for run in runs):
            return (
                f"{runs[-1].failure} with a disturbed model, so nothing shows what depends on the "
                "model; let it print its results whatever they are"
            )
        if terms.score:
            scores = (last_number(run.lines) for run in (self.first, self._second, *runs))
            if cause := terms.score.why_blind(*scores, is_caught=is_seen):
                return cause
        if terms.least_same is None:
            return None
        if not results:
            if results.varies:
                return (
                    "prints nothing of the model's that is the same in two runs; seed its chances"
                )
            return f"prints the same whatever the model returns; let it print its results{instead}"
        if terms.is_lossy and results.are_all_alike:
            return (
                "prints one answer for every example, as a broken model could; give it examples "
                "with different answers"
            )
        if not any(terms.of_lines(results, run).is_miss for run in runs):
            return f"prints nearly the same for a disturbed model, which meets {terms.lines_flag}"
        return None

    def _of_no_use(self) -> InputError:
        program = self._program
        message = (
            f"{program.name} prints the same whatever the model returns, and "
            f"{record.unseen(program, self.first)}; it must load the path that it is given, and "
            "print its results"
        )
        return record.with_stderr(InputError(message), self.first)

    def judge(
        self, models: Mapping[str, Path], recheck: Recheck, unseen_excess: float = 1.0
    ) -> Judgement:
        self._progress("Running the program with the result")
        run, findings = self._program.run(models), list[Finding]()
        if not run.failure:
            findings = [each.on_unseen_inputs(unseen_excess) for each in self._findings(run)]
        result = self._result(run, findings)
        if not (result.passed or run.failure or self.terms.is_lossy or self.terms.is_stated):
            self._explain(result, models, recheck)
        strain = math.inf if run.failure else max((each.strain for each in findings), default=0)
        self._made.append(result)
        may_be_luck = not run.failure and all(f.may_be_luck for f in findings if f.strain > 1)
        is_sure = all(each.is_sure for each in findings)
        return Judgement(result, strain, is_sure, models, may_be_luck)

    def _findings(self, run: Run) -> Iterator[Finding]:
        terms = self.terms
        if terms.least_same is not None and (self.vouches_for or not terms.is_lossy):
            yield terms.of_lines(self._results, run)
        if terms.score:
            yield terms.of_score(self.first, self._second, run)

    def _result(self, run: Run, findings: Sequence[Finding]) -> ProgramResult:
        name, uses = self._program.name, self.first.uses.values()
        missed = [each for each in findings if each.is_miss]
        if run.failure:
            message = f"{name} {run.failure} with the candidate"
        elif missed or self.vouches_for:
            message = "; ".join(each.message for each in missed or findings)
        else:
            message = f"{name} did not judge, since it {str(self._blindness).partition(';')[0]}"
        fields: dict[str, Any] = {k: v for each in findings for k, v in each.fields.items()}
        changes = [change for each in findings for change in each.changes]
        before, after = self._second.seconds_in_models, run.seconds_in_models
        in_models = before is not None and after is not None
        return ProgramResult(
            not (run.failure or missed),
            message,
            judged=bool(self.vouches_for),
            flags=[each.flag for each in findings if each.flag],
            changed_lines=[each.line for each in changes[:_LISTED_CHANGES]],
            seconds_before=before if in_models else self._second.seconds,
            seconds_after=None if run.failure else after if in_models else run.seconds,
            timed_in_models=in_models,
            calls=sum(each.count for each in uses),
            recorded_calls=sum(len(each.calls) for each in uses),
            notes=list(self._notes()),
            changes=changes[:_SHOWN_CHANGES],
            stderr=run.stderr if run.failure else (),
            **fields,
        )

    def _notes(self) -> Iterator[str]:
        if lost := next((each.lost for each in self.first.uses.values() if each.lost), None):
            yield f"Some calls could not be recorded: {lost}."
        if self.terms.least_same is not None and (count := self._results.left_out):
            yield f"Left out, since two runs of the original differ there: {plural(count, 'line')}."
        if len(self._results) == 1 and self.terms.is_lossy and not self.terms.is_stated:
            yield "It prints one result. If that ends in a score, --max-drop limits it."

    def _explain(self, result: ProgramResult, models: Mapping[str, Path], recheck: Recheck) -> None:
        """Changed lines are ties if, in every call, both models agree up to rounding."""
        if not self.first.uses:
            return
        self._progress("Comparing both models in every call of the program")
        run = self._program.run(models, compares=True)
        if run.failure or not run.uses or any(each.lost for each in run.uses.values()):
            return
        for name, use in run.uses.items():
            try:
                parity = recheck(name, use.calls)
            except InputError:  # The calls do not fit an edited interface.
                return
            if parity.status != "passed":
                result.message += f", and {f'in {name} ' if name else ''}{parity.message}"
                return
        count = plural(len(result.changed_lines), "line")
        result.passed = True
        result.message = f"{count} changed by ties: in every call, the models agree up to rounding"
