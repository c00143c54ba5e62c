"""`optimize` on every model below a folder, whose result takes the folder's place."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnxfuse.data.files.arrays import with_guarded_saving
from onnxfuse.errors import InputError, NotApplicableError, OnnxFuseError
from onnxfuse.files import Folder, Guard, Mirror, Published, read_folder, stage_folder
from onnxfuse.options import Options, StrPath, about
from onnxfuse.parity.folder_flags import flags_by_model
from onnxfuse.pipeline.gates import require_passed, rule_gate, size_gate
from onnxfuse.pipeline.optimize import verdict
from onnxfuse.pipeline.phases import exact_flags, make_plan
from onnxfuse.pipeline.program_search import first_allowances, flags_for, judging, settle
from onnxfuse.pipeline.work import Work, blank_report
from onnxfuse.program.judge import Judge
from onnxfuse.program.record import has_program
from onnxfuse.program.view import Subject
from onnxfuse.report.folders import FolderReport
from onnxfuse.report.optimization import Gate

# Past this, an exporter wrote a file for each tensor, and no loader knows their names.
_MOST_WEIGHTS_FILES = 16


def optimize_folder(folder: StrPath, output: StrPath | None = None, **options: Any) -> FolderReport:
    """Optimize and check every model below a folder, and copy its other files to `output`.

    The keywords are those of `optimize`. All is written, or nothing is and an OnnxFuseError is
    raised, whose `folder_report` tells what was found.
    """
    report = FolderReport(os.fspath(folder), None if output is None else os.fspath(output))
    flags = Options(**options)
    try:
        _FolderJob(report, flags).run()
    except OnnxFuseError as error:
        report.exit_code, report.verdict, error.folder_report = error.exit_code, str(error), report
        raise
    report.verdict = verdict(flags, report.output if report.written else None)
    return report


class _FolderJob:
    def __init__(self, report: FolderReport, options: Options) -> None:
        self._report, self._options = report, options
        self._output = None if report.output is None or options.dry_run else Path(report.output)
        # For each flag that some model has no use for, what each of those said.
        self._unused: dict[str, list[NotApplicableError]] = {}
        self._notes: dict[str, list[str]] = {}

    def run(self) -> None:
        report, options = self._report, self._options
        make_plan(options)
        if report.output == "":
            raise InputError("the name of the output folder is empty")
        options.progress("Loading")
        guard = Guard([report.input], vars(options), report.output)
        options = with_guarded_saving(options, guard)
        folder = read_folder(Path(report.input), [report.output] if report.output else [])
        shared = flags_by_model([folder.root / name for name in folder.models], options)
        flags = {
            name: replace(
                shared[folder.root / name], require={}, max_size=None, progress=about(name, options)
            )
            for name in folder.models
        }
        weights = self._weights_names(folder)
        report.copied = [name.as_posix() for name in folder.others]
        report.links = [name.as_posix() for name in folder.links]
        made_from = {m.parent / each: m for m, own in weights.items() for each in own}
        made_from |= {model: model for model in weights}
        expected = [n for n, m in made_from.items() if n == m or folder.models[m]]
        with ExitStack() as stack:
            staging = stage_folder(folder, self._output, expected, guard) if self._output else None
            tree = stack.enter_context(staging) if staging else None
            judge = None
            if has_program(options):
                subject = Subject.of(folder.root, list(folder.models))
                by_name = {name.as_posix(): own for name, own in flags.items()}
                judge = stack.enter_context(
                    judging(subject, report.output, options, by_name, guard)
                )
            with self._reporting():
                self._optimize(flags, weights, tree, judge)
            report.gates = list(self._gates())
            require_passed(report.gates)
            if tree:
                options.progress("Copying the other files")
                self._tell(tree.publish(made_from))
            if tree and judge:
                judge.keep()

    def _weights_names(self, folder: Folder) -> dict[Path, list[Path]]:
        """For each model, where its weights go, from its own folder."""
        names: dict[Path, list[Path]] = {}
        taken = {*folder.models, *folder.others, *folder.links, *folder.held}
        named = {path for own in folder.models.values() for path in own}
        for model, own in folder.models.items():
            cause = _why_renamed(folder, model, taken)
            if own and not cause:
                taken.update(own)
                names[model] = [path.relative_to(model.parent) for path in own]
                continue
            spare = model.with_name(f"{model.name}_data")
            while spare in taken or spare in named:
                spare = spare.with_name(f"{spare.name}_own")
            names[model] = [Path(spare.name)]
            if own:
                self._report.notes.append(f"{model} {cause}, and now has {spare.name}.")
        return names

    def _optimize(
        self,
        flags: dict[Path, Options],
        weights: dict[Path, list[Path]],
        tree: Mirror | None,
        judge: Judge | None,
    ) -> None:
        """Without a program one model is in hand at a time. With one, all wait for its verdict."""
        works: dict[str, Work] = {}
        allowances = first_allowances(judge) if judge else {}
        with ExitStack() as stack:
            for path, options in flags.items():
                name, output = path.as_posix(), tree.path / path if tree else None
                own = self._own_flags(name, options, judge)
                work = self._started(name, output, own, weights[path], allowances.get(name))
                works[name] = work
                stack.push(work)
                if not judge:
                    work.finish(work.attempt())
                    works.clear()
                    stack.close()
            for refusals in self._unused.values():
                if len(refusals) == len(flags):
                    raise refusals[0]
            for name, attempt in settle(judge, works, self._report).items() if judge else ():
                works[name].finish(attempt)

    def _own_flags(self, name: str, options: Options, judge: Judge | None) -> Options:
        options, self._notes[name] = flags_for(judge, name, options) if judge else (options, [])
        if self._options.inputs and not options.inputs:
            self._notes[name].append(
                "None of --inputs fits this model, so its inputs were invented."
            )
        return options

    def _started(
        self,
        name: str,
        output: Path | None,
        options: Options,
        weights: list[Path],
        allowance: float | None,
    ) -> Work:
        """With its first result. An allowance is given if a program vouches for the model."""
        source = Path(self._report.input, name)
        while True:
            report = self._report.models[name] = blank_report(source, output, options)
            guard = Guard([source], vars(options), output)
            work = Work(source, output, options, guard, report, weights, bool(allowance))
            try:
                with ExitStack() as stack:
                    stack.enter_context(work).attempt(allowance or 1.0)
                    stack.pop_all()
                return work
            except NotApplicableError as refusal:
                self._unused.setdefault(refusal.fields[0], []).append(refusal)
                self._notes[name].append(f"Not applied: {refusal}.")
                options = replace(options, **{k: getattr(Options, k) for k in refusal.fields})
                options = options if options.is_lossy else exact_flags(options)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        """Completes each model's report, and names the one that an error is about."""
        try:
            yield
        except OnnxFuseError as error:
            if error.report and not isinstance(error, NotApplicableError):
                error.report.exit_code, error.report.verdict = error.exit_code, str(error)
                if error.report.input not in str(error):
                    error.args = (f"{error.report.input}: {error}",)
            raise
        finally:
            output = self._report.output
            for name, report in self._report.models.items():
                report.output, report.written = output and os.fspath(Path(output, name)), False
                report.verdict = (
                    report.verdict if report.exit_code else verdict(self._options, None)
                )
                report.notes[:0] = self._notes[name]

    def _gates(self) -> Iterator[Gate]:
        """Each model in which a rule applied must meet its count. A size is for all together."""
        reports = self._report.models.values()
        for rule, wanted in self._options.require.items():
            counts = [count for report in reports if (count := report.applied(rule))]
            yield rule_gate(rule, wanted, min(counts, default=0))
        if (most := self._options.max_size) is not None:
            yield size_gate(most, sum(each.after.bytes for each in reports if each.after))

    def _tell(self, published: Published) -> None:
        report = self._report
        report.written = True
        report.notes += [
            *(f"The earlier {k} is kept as {v}." for k, v in published.kept.items()),
            *(
                f"{link} was a link to {end}, where nothing was changed; it is now a folder."
                for link, end in published.opened.items()
            ),
            *(f"{name} is left out, since no link can be made here." for name in published.unmade),
        ]
        unmade = {name.as_posix() for name in published.unmade}
        report.links = [name for name in report.links if name not in unmade]
        for each in report.models.values():
            each.written, each.verdict = True, verdict(self._options, each.output)


def _why_renamed(folder: Folder, model: Path, taken: set[Path]) -> str | None:
    own = folder.models[model]
    for name in own:
        if (reader := folder.held.get(name)) and reader != name:
            return f"leaves {name} to {reader.relative_to(folder.root)}, which needs it"
    if not taken.isdisjoint(own):
        return "shared a weights file"
    if any(".." in name.parts or not name.is_relative_to(model.parent) for name in own):
        return "had its weights in another folder"
    return "had a file for each weight" if len(own) > _MOST_WEIGHTS_FILES else None
