"""The original model: the inputs that it accepts, and what it gives for them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import onnx_ir as ir

from onnxfuse.files import load_model, runnable, stage_model
from onnxfuse.options import Options, RunOptions
from onnxfuse.verify.branches import mark_branches
from onnxfuse.verify.failure import Failure
from onnxfuse.verify.graphs import inline_functions
from onnxfuse.verify.inputs.case import PARITY_RECIPES, Case
from onnxfuse.verify.inputs.given import given_cases, is_complete
from onnxfuse.verify.inputs.invent import Inventor, Trial
from onnxfuse.verify.inputs.survey import survey_inputs
from onnxfuse.verify.interface import list_names, read_interface
from onnxfuse.verify.runner import Feed, Outputs, Runner
from onnxfuse.verify.seeding import seed_random_ops
from onnxfuse.verify.tolerance import narrowest_float

HELD_OUT_STREAM = 1


@dataclass
class Accepted:
    """The cases that the original ran on. If there are none, `failure` says why."""

    cases: list[Case] = field(default_factory=list)
    failure: Failure | None = None
    notes: list[str] = field(default_factory=list)


class Original:
    def __init__(
        self,
        path: Path,
        options: RunOptions,
        runner: Runner,
        cleanup: ExitStack,
        fixed_dims: dict[str, int],
    ) -> None:
        self.path, self._runner, self._cleanup = path, runner, cleanup
        model = load_model(path).model
        self.interface = read_interface(model)
        if isinstance(options, Options) and options.freeze_initializers:
            inputs = {name: p for name, p in self.interface.inputs.items() if not p.has_default}
            self.interface = replace(self.interface, inputs=inputs)
        self._given = given_cases(options, self.interface, fixed_dims)
        self._options = replace(options, dims={**options.dims, **fixed_dims})
        self.random_ops = seed_random_ops(model, options.seed)
        inlined = load_model(path).model if model.functions else model
        inline_functions(inlined)
        self._survey = survey_inputs(inlined, self.interface)
        self.narrowest_float = narrowest_float(inlined.graph)
        self._branches = mark_branches(model)
        self._edited = model if self.random_ops or self._branches.labels else None
        self._results: dict[Case, Outputs | Failure] = {}
        self._random_results: dict[tuple[Case, ...], list[Outputs | Failure]] = {}

    @cached_property
    def runnable_path(self) -> Path:
        if self._edited is None:
            return self._cleanup.enter_context(runnable(self.path))
        return self._cleanup.enter_context(stage_model(self._edited, None)).path

    @contextmanager
    def seeded_alike(self, path: Path, model: ir.Model) -> Iterator[Path]:
        """A runnable form of another model, whose random ops draw what the original's draw."""
        if self.random_ops and seed_random_ops(model, self._options.seed, self.random_ops):
            with stage_model(model, None) as staged:
                yield staged.path
        else:
            with runnable(path) as usable:
                yield usable

    def load_seeded(self, path: Path) -> ir.Model:
        """A copy of this or another model to edit, seeded like the original."""
        model = load_model(path).model
        seed_random_ops(model, self._options.seed, self.random_ops)
        return model

    @cached_property
    def accepted(self) -> Accepted:
        self._options.progress("Running the original")
        if failure := self._runner.load(self.runnable_path):
            return Accepted(failure=failure)
        found = Accepted()
        trials = self._run_given(found) if self._given else self._invent(found)
        if trials:
            taken = self._branches.taken(trials)
            missed = [label for n, label in enumerate(self._branches.labels) if n not in taken]
            if missed:
                found.notes.append(f"No input reached {list_names(missed)}.")
        found.cases = [case for case, _ in trials]
        self._results.update(trials)
        return found

    @cached_property
    def held_out(self) -> list[Case]:
        if not self.accepted.cases or self._runner.load(self.runnable_path):
            return []
        trials = self._inventor(stream=HELD_OUT_STREAM).invent()
        self._results.update(trials)
        return [case for case, _ in trials]

    def results(self, cases: Sequence[Case]) -> list[Outputs | Failure]:
        """The outputs with optimisation off."""
        if self.random_ops:
            # A random op's numbers depend on every earlier run of its session.
            key = tuple(cases)
            if key not in self._random_results:
                self._random_results[key] = self._run(cases)
            return self._random_results[key]
        if missing := [case for case in cases if case not in self._results]:
            self._results.update(zip(missing, self._run(missing), strict=True))
        return [self._results[case] for case in cases]

    def _run(self, cases: Sequence[Case]) -> list[Outputs | Failure]:
        return self._runner.run(self.runnable_path, [case.feed for case in cases])

    def _inventor(self, *, given: Feed | None = None, stream: int = 0) -> Inventor:
        execute = self._runner.execute
        return Inventor(self._survey, self._options, execute, given=given, stream=stream)

    def _invent(self, found: Accepted) -> list[Trial]:
        inventor = self._inventor()
        trials = inventor.invent()
        for recipe in inventor.branch_recipes():
            taken = self._branches.taken(trials)
            if len(taken) == len(self._branches.labels):
                break
            trial = inventor.follow(recipe)
            if trial and not self._branches.taken([trial]) <= taken:
                trials.append(trial)
        found.failure = None if trials else inventor.refusal
        if trials and inventor.dropped:
            found.notes.append(
                f"The original refused {inventor.dropped} of the {len(PARITY_RECIPES)} kinds of "
                "invented input; --inputs gives others."
            )
        return trials

    def _run_given(self, found: Accepted) -> list[Trial]:
        trials: list[Trial] = []
        for case in self._given:
            result: Outputs | Failure | None
            if is_complete(case, self.interface):
                result = self._runner.execute(case.feed)
            else:
                inventor = self._inventor(given=case.feed)
                trial = inventor.follow(PARITY_RECIPES[0])
                feed, result = (trial[0].feed, trial[1]) if trial else ({}, inventor.refusal)
                case = Case(f"{case.label} (the other inputs invented)", feed)
            if isinstance(result, Failure):
                found.failure = found.failure or result
                found.notes.append(f"The original does not run on {case.label}: {result.message}")
            elif result is not None:
                trials.append((case, result))
        return trials
