"""The original model: the inputs that it accepts, and what it gives for them."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxfuse.data.case import PARITY_RECIPES, Case, Recipe
from onnxfuse.data.generation import Generation
from onnxfuse.data.given import given_cases, is_complete, with_right_masks
from onnxfuse.data.information import blind_outputs
from onnxfuse.data.invented.branches import has_branches, mark_branches
from onnxfuse.data.invented.inventor import CaseResult, Inventor
from onnxfuse.data.invented.landmarks import find_landmarks, unequal_rows
from onnxfuse.data.invented.probes import length_probes, row_probes, search_recipes, value_probes
from onnxfuse.data.invented.survey import survey_inputs
from onnxfuse.data.seeding import seed_random_ops
from onnxfuse.data.stepping import run_cases
from onnxfuse.files import load_model, runnable, stage_model
from onnxfuse.graph.dataflow import inline_functions
from onnxfuse.graph.interface import axis_key, bound_dims, list_names, matching, read_interface
from onnxfuse.options import RunOptions
from onnxfuse.run.failure import Failure
from onnxfuse.run.runner import Runner
from onnxfuse.run.session import Session
from onnxfuse.run.values import Feed, Outputs, flatten
from onnxfuse.signature.config import read_labelling, read_settings
from onnxfuse.signature.known import Known
from onnxfuse.signature.signature import Signature, read_signature

HELD_OUT_STREAM, EXAMPLE_STREAM = 1, 2
MOVING_CASES = 3
MOST_HELD_BYTES = 2e9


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
        home: Path | None = None,
        *,
        frozen: bool = False,
    ) -> None:
        """`home` is the folder that the user keeps the model in. If `frozen`, no default is fed."""
        self.path, self._runner, self._cleanup = path, runner, cleanup
        model = load_model(path).model
        self.interface = read_interface(model)
        if frozen:
            inputs = {name: p for name, p in self.interface.inputs.items() if not p.has_default}
            self.interface = replace(self.interface, inputs=inputs)
        self._fixed_dims = fixed_dims
        self._options = replace(options, dims={**options.dims, **fixed_dims})
        self.random_ops = seed_random_ops(model, options.seed)
        if any(has_branches(body.all_nodes()) for body in model.functions.values()):
            inline_functions(model)  # Each call takes its own branches.
        inlined = load_model(path).model if model.functions else model
        inline_functions(inlined)
        # An edited copy may lack an output that the user named.
        stated = {
            k: v for k, v in options.output_kinds.items() if matching(k, self.interface.outputs)
        }
        self.signature = read_signature(inlined, self.interface, stated)
        self.outputs = self.signature.outputs
        self._survey = survey_inputs(inlined, self.signature.inputs)
        self._home, self._settings = home, read_settings(home)
        self._read = partial(given_cases, options, fixed_dims=fixed_dims, home=home)
        self._as_read = list(self._read(self.signature))
        self.weight_bytes = self._survey.weight_bytes
        self._branches = mark_branches(model)
        self._edited = model if self.random_ops or self._branches.labels else None
        self._main_inventor = self._inventor()
        self._results: dict[Case, Outputs | Failure] = {}
        self._random_results: dict[tuple[Case, ...], list[Outputs | Failure]] = {}

    @cached_property
    def runnable_path(self) -> Path:
        if self._edited is None:
            return self._cleanup.enter_context(runnable(self.path))
        return self._cleanup.enter_context(stage_model(self._edited, None)).path

    @cached_property
    def _session(self) -> Session:
        return Session(self._runner, self.runnable_path)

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
    def given(self) -> list[Case]:
        """The user's inputs."""
        return with_right_masks(self._as_read, self.signature, self._run_completed, self._read)

    @property
    def _is_derived(self) -> bool:
        return bool(self.given) and all(case.is_derived for case in self.given)

    @cached_property
    def confirmed(self) -> Signature:
        """With what experiments on the accepted inputs add."""
        cases, signature = self.accepted.cases, self.signature
        if any(case.after for case in cases):
            # The cache was fed back, so what is wrong with it shows in the next step's scores.
            signature = replace(signature, cache=Known(signature.cache.value, "experiment"))
        usual = [case for case in cases if not (case.probe or case.cache)]
        results = zip(usual, map(self._results.get, usual), strict=True)
        runs = [(case.feed, each) for case, each in results if isinstance(each, dict)]
        return signature.confirmed(runs, self.run, read_labelling(self._home))

    @cached_property
    def accepted(self) -> Accepted:
        self._options.progress("Running the original")
        if failure := self._session.load():
            return Accepted(failure=failure)
        found = Accepted()
        trials = self._run_given(found) if self.given else self._invent(found)
        if self._is_derived:
            trials += [(replace(c, probe=True), each) for c, each in self._invent(Accepted())]
        trials += self._generate(trials[0][0], found) if trials else []
        found.cases = [case for case, _ in trials]
        self._results.update(trials)
        return found

    def first_failures(self) -> list[Failure | None]:
        """Why it does not run on the first kind of input, or with branches on the first two.

        Where the user gave inputs, it need only run on one of those.
        """
        if failure := self._session.load():
            return [failure]
        if self.given:
            found = Accepted()
            return [None if self._run_given(found) else found.failure]
        inventors = {
            each: self._inventor() for each in PARITY_RECIPES[: 1 + bool(self._branches.labels)]
        }
        return [None if each.follow(recipe) else each.refusal for recipe, each in inventors.items()]

    def example(
        self, recipe: Recipe, like: Feed | None = None, anew: Container[str] = ()
    ) -> CaseResult | None:
        """One more invented input, if it runs. It is `like` but for the values of those `anew`."""
        sizes = {
            axis_key(name, axis): size
            for name, value in (like or {}).items()
            if name in anew
            for axis, size in enumerate(np.shape(value))
        }
        options = replace(self._options, dims={**self._options.dims, **sizes})
        given = {name: value for name, value in (like or {}).items() if name not in anew}
        inventor = Inventor(
            self._survey,
            options,
            self.run,
            given=given,
            stream=EXAMPLE_STREAM,
            settings=self._settings,
        )
        return inventor.follow(recipe)

    def _generate(self, start: Case, found: Accepted) -> list[CaseResult]:
        def execute(feed: Feed) -> Outputs | Failure:
            sizes = (bound_dims([port], feed) for port in self.interface.inputs.values())
            if any(self._fixed_dims.get(dim, n) != n for own in sizes for dim, n in own.items()):
                return Failure("run", "error", "a dimension is fixed")
            return self.run(feed)

        generation = Generation(self.signature)
        trials = [] if self.random_ops else list(generation.trials(start, execute))
        if len(trials) < 2 and generation.is_for_a_decoder:
            found.notes.append(
                "Parity did not generate, which needs token ids, a cache that can grow and no "
                "random op."
            )
        return trials if len(trials) > 1 else []

    def probes(self, candidate: ir.Model) -> list[Case]:
        """Inputs past the constants of both models. The user's own inputs leave none."""
        if (self.given and not self._is_derived) or not self.accepted.cases:
            return []
        own, other = self._survey.landmarks, find_landmarks(candidate.graph)
        if window := self._settings.get("sliding_window"):
            own, other = (replace(each, cuts={*each.cuts, window}) for each in (own, other))
        inventor, stride = self._main_inventor, self._survey.stride
        costly = inventor.costly
        choices = [[recipe] for recipe in value_probes(own, other, costly=costly)]
        has_cache = self.signature.extends_a_cache
        choices += length_probes(own, other, costly=costly, stride=stride, has_cache=has_cache)
        choices += row_probes(unequal_rows(own, other))
        trials = dict(filter(None, map(inventor.probe, choices)))
        self._results.update(trials)
        return list(trials)

    def coverage(self, cases: Sequence[Case]) -> tuple[int, list[str], int | None]:
        """How many branches there are, those that were not taken, and the longest length."""
        own = (self._results.get(case) for case in cases)
        taken = self._branches.taken(each for each in own if isinstance(each, dict))
        missed = [label for n, label in enumerate(self._branches.labels) if n not in taken]
        sizes = (
            np.shape(case.feed[item.name])[axis]
            for item in self._survey.inputs
            for axis, dim in enumerate(item.shape or ())
            if not isinstance(dim, int) and not item.port.containers
            # The first of several axes is taken for the batch.
            if axis
            or len(item.shape or ()) == 1
            or any(w in str(dim).lower() for w in ("seq", "len", "time"))
            for case in cases
            if np.ndim(case.feed.get(item.name, 0)) > axis
        )
        return len(self._branches.labels), missed, max(sizes, default=None)

    @cached_property
    def held_out(self) -> list[Case]:
        if not self.accepted.cases or self._session.load():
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
        session = replace(self._session) if self.random_ops else self._session
        return list(run_cases(session, cases))

    def run(self, feed: Feed) -> Outputs | Failure:
        """Unlike `results`, it keeps nothing."""
        return self._session.run(feed)

    def _inventor(self, *, given: Feed | None = None, stream: int = 0) -> Inventor:
        survey, options, settings = self._survey, self._options, self._settings
        return Inventor(survey, options, self.run, given=given, stream=stream, settings=settings)

    def _search(self, trials: list[CaseResult]) -> list[CaseResult]:
        """Further inputs that take another branch, or move an output that has not moved."""
        inventor, usual = self._main_inventor, [result for _, result in trials]
        taken, found, moving = self._branches.taken(usual), list[CaseResult](), 0
        blind = {name: self.outputs[name] for name in blind_outputs(self.outputs, usual)}
        if inventor.costly:  # Opening its decisions is the surer way, and the cheaper.
            blind = {name: output for name, output in blind.items() if not output.decided}
        has_flags = any(
            each.port.dtype == bool and not each.is_mask for each in self._survey.inputs
        )
        for recipe in search_recipes(self._survey.landmarks, costly=inventor.costly):
            if recipe.flags is not None and not has_flags:
                break
            if len(taken) == len(self._branches.labels) and (not blind or moving == MOVING_CASES):
                break
            if trial := inventor.probe([recipe]) if recipe.purpose else inventor.follow(recipe):
                moves = moving < MOVING_CASES and len(
                    blind_outputs(blind, [*usual, trial[1]])
                ) < len(blind)
                if moves or not self._branches.taken([trial[1]]) <= taken:
                    found.append(trial)
                    taken, moving = taken | self._branches.taken([trial[1]]), moving + moves
        return found

    def _invent(self, found: Accepted) -> list[CaseResult]:
        inventor = self._main_inventor
        trials = inventor.invent()
        trials += self._search(trials) if trials else []
        found.failure = None if trials else inventor.refusal
        if trials and inventor.dropped:
            found.notes.append(
                f"The original refused {inventor.dropped} of the {len(PARITY_RECIPES)} kinds of "
                "invented input; --inputs gives others."
            )
        return trials

    def _completed(self, feed: Feed) -> tuple[Feed, Outputs | Failure]:
        """With the inputs invented that it lacks."""
        if is_complete(feed, self.interface):
            return feed, self.run(feed)
        inventor = self._inventor(given=feed)
        if trial := inventor.follow(PARITY_RECIPES[0]):
            return trial[0].feed, trial[1]
        return {}, inventor.refusal or Failure("run", "error", "no other inputs fit it")

    def _run_completed(self, feed: Feed) -> Outputs | Failure:
        return self._completed(feed)[1]

    def _run_given(self, found: Accepted) -> list[CaseResult]:
        trials: list[CaseResult] = []
        held = 0
        found.notes += dict.fromkeys(case.note for case in self.given if case.note)
        if unused := dict.fromkeys(name for case in self.given for name in case.unused):
            found.notes.append(
                f"The model has no input for {list_names(list(unused))} of --inputs, so that was "
                "left out."
            )
        for number, case in enumerate(self.given):
            if held > MOST_HELD_BYTES:
                found.notes.append(
                    f"Only the first {number} of the {len(self.given)} inputs were used, since "
                    f"their outputs already take {held / 1e9:.1f} GB."
                )
                break
            feed, result = self._completed(case.feed)
            if feed is not case.feed:
                case = replace(case, label=f"{case.label} (the other inputs invented)", feed=feed)
            if isinstance(result, Failure):
                found.failure = found.failure or result
                found.notes.append(f"The original does not run on {case.label}: {result.message}")
            else:
                trials.append((case, result))
                held += sum(flatten(value).nbytes for value in result.values())
        return trials
