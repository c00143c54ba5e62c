"""Checks any number of candidates against one original."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Self

import onnx_ir as ir

from onnxfuse.data.case import Case
from onnxfuse.data.expected import (
    Expected,
    from_files,
    from_function,
    unused_outputs,
    with_inputs_of_expected,
)
from onnxfuse.data.files.arrays import save_case
from onnxfuse.data.information import blind_outputs
from onnxfuse.data.original import Original
from onnxfuse.errors import InputError, UnverifiableError
from onnxfuse.files import load_model
from onnxfuse.graph.dataflow import inline_functions
from onnxfuse.graph.interface import Interface, differences, list_names, matching, read_interface
from onnxfuse.metrics.budget import Budget
from onnxfuse.metrics.scorecard import Scorecard
from onnxfuse.options import CPU, InterfaceOptions, RunOptions
from onnxfuse.parity.baseline import Baseline, Padding
from onnxfuse.parity.behind_decisions import Opener
from onnxfuse.parity.behind_rounding import look_behind_rounding
from onnxfuse.parity.budgeting import WithinBudget
from onnxfuse.parity.comparison import Comparison
from onnxfuse.parity.criterion import Criterion
from onnxfuse.parity.evidence import Evidence
from onnxfuse.parity.last_token import keep_last_token
from onnxfuse.parity.locate.search import locate_breakdown, locate_mismatch
from onnxfuse.parity.padding import confirm_padding
from onnxfuse.parity.ties import find_ties
from onnxfuse.parity.tolerance import check_tolerances
from onnxfuse.parity.tolerating import Tolerances
from onnxfuse.parity.verdict import conclude
from onnxfuse.report.parity import Coverage, Divergence, Parity
from onnxfuse.run.deployments import deployments, provider_notes, require_provider
from onnxfuse.run.failure import Failure, explain_unrunnable
from onnxfuse.run.runner import Runner
from onnxfuse.signature.kinds import stated_kinds


class Reference:
    """Runs the original once, on first need, and keeps its inputs and outputs.

    A candidate is meant to lack the outputs, sizes and defaults that `edits` takes away, and to
    give zeros where `padding` says. Entering it raises InputError if the original does not confirm
    `padding`. `home` is the folder in which the user keeps the model, with its configuration.
    """

    def __init__(
        self,
        path: Path,
        options: RunOptions,
        *,
        edits: InterfaceOptions | None = None,
        padding: Padding | None = None,
        home: Path | None = None,
    ) -> None:
        options = with_inputs_of_expected(options)
        self.path, self._options, self._padding = Path(path), options, padding
        self._edits = edits = edits or InterfaceOptions()
        self.cleanup = ExitStack()
        self.runner = Runner(options)
        self.original = Original(
            Path(path),
            options,
            self.runner,
            self.cleanup,
            dict(edits.fix_dims),
            home,
            frozen=edits.freeze_initializers,
        )
        ports = self.original.interface.outputs
        check_tolerances(options, ports)
        stated_kinds(options.output_kinds, ports)
        names = [name for pattern in edits.outputs for name in matching(pattern, ports)]
        kept = {name: ports[name] for name in names or ports}
        self._interface = replace(self.original.interface, outputs=kept)
        traits = {name: self.original.outputs[name] for name in kept}
        self._comparison = Comparison(
            self.original, self.runner, options, traits, padding, cleanup=self.cleanup
        )
        self._opener = Opener(self._comparison)
        self._expected: Expected | None = None
        self._environments: list[Runner] = []
        self._padded_cases: list[Case] = []

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._environments = stack.enter_context(deployments(self._options))
            if self._options.needs_provider:
                require_provider(self._environments)
            self.cleanup.enter_context(stack.pop_all())
            stack.push(self)
            if self._padding:
                self._padded_cases = confirm_padding(self.original, self.runner, self._padding)
            stack.pop_all()
        return self

    def __exit__(self, *_exception: object) -> None:
        self.runner.close()
        self.cleanup.close()

    @property
    def _deployed(self) -> list[Runner]:
        return [each for each in self._environments if each.is_foreign or each.provider != CPU]

    @property
    def cases(self) -> list[Case]:
        """The usual inputs that the original accepts. Empty if it cannot be run."""
        return [case for case in self.original.accepted.cases if not case.probe]

    def check(
        self,
        candidate: Path,
        *,
        locate: bool = True,
        budget: Budget | None = None,
        cases: Sequence[Case] | None = None,
    ) -> Parity:
        """Compare interfaces, then outputs with optimisation off and at the default level.

        With a budget the default level alone is run, and only on usual inputs.
        """
        try:
            model = load_model(candidate).model
        except InputError as error:
            return Parity("failed", f"the candidate is not a valid model: {error}")
        changes = self._interface_changes(read_interface(model))
        criterion = WithinBudget(budget) if budget else self._tolerances(candidate)
        evidence = self._examine(candidate, model, criterion, cases)
        evidence.interface[:0] = changes
        if not evidence.cases and not changes:
            return Parity("unchecked", str(evidence.unchecked))
        parity = conclude(evidence, self.runner.version, self._coverage(evidence))
        parity.notes += provider_notes(self.runner, self._environments)
        if locate and evidence.failing_case:
            self._options.progress("Locating the difference")
            parity.divergence = self._locate(evidence, candidate) or parity.divergence
        return self._with_saved_case(parity, evidence)

    def check_expected(self, model: Path | None = None, budget: Budget | None = None) -> Parity:
        """Compare a candidate, or else the original, with the outputs that `expect` gives."""
        original, expect = self.original, self._options.expect
        path = model or original.path
        loaded = load_model(path).model
        if self._expected is None and not callable(expect):
            self._expected = from_files(expect, original.given, original.interface)
        if not self.cases:
            return Parity("unchecked", self._why_none(original.accepted.failure))
        if self._expected is None:
            assert callable(expect)
            cases = [*original.accepted.cases, *original.probes(loaded)]
            self._expected = from_function(expect, cases, original.interface)
        truth = self._expected
        if self._options.last_token:
            keep_last_token(truth.results.values(), original.interface)
        outputs = {
            name: original.outputs[name].rounded_to(truth.narrow_types.get(name))
            for name in truth.names
            if name in self._interface.outputs
        }
        if not outputs:
            raise InputError("--expect holds none of the outputs that are kept")
        padding = self._padding if model else None
        comparison = replace(
            self._comparison, outputs=outputs, padding=padding, truth=truth.results
        )
        cases = [case for case in truth.results if not (budget and case.probe)]
        baseline = comparison.baseline(cases)
        assert not isinstance(baseline, Failure)
        criterion = WithinBudget(budget) if budget else Tolerances(self._options)
        evidence = Evidence.on(baseline, cases, criterion)
        evidence.notes += [*original.accepted.notes, *truth.notes]
        comparison.gather(evidence, path, loaded, self._deployed)
        parity = conclude(evidence, self.runner.version, self._coverage(evidence))
        return self._with_saved_case(parity, evidence)

    def measure(
        self, candidate: Path, criterion: Criterion, cases: Sequence[Case] | None = None
    ) -> Evidence:
        """The comparison alone, with no verdict and in no deployment environment.

        Raises UnverifiableError if the original cannot be run.
        """
        model = load_model(candidate).model
        evidence = self._examine(candidate, model, criterion, cases, deployed=False)
        if not evidence.cases:
            raise UnverifiableError(str(evidence.unchecked))
        return evidence

    def _tolerances(self, candidate: Path) -> Tolerances:
        ties = partial(find_ties, self._comparison, self._opener.decisions, candidate)
        return Tolerances(self._options, ties)

    def scorecard(self, criterion: WithinBudget, cases: Sequence[Case]) -> Scorecard:
        """What that criterion will hold each candidate to on these cases."""
        baseline = self._comparison.baseline(cases)
        assert not isinstance(baseline, Failure)
        return criterion.scorecard(self.original, baseline, list(self._interface.outputs))

    @property
    def hides_its_values(self) -> bool:
        """Whether an output says nothing on the usual inputs, until its decisions are opened."""
        baseline = self._comparison.baseline(self.cases) if self.cases else None
        if not isinstance(baseline, Baseline):
            return False
        blind = blind_outputs(baseline.outputs, [baseline.results[case] for case in baseline.usual])
        return not blind.keys().isdisjoint(self._opener.names)

    def _examine(
        self,
        candidate: Path,
        model: ir.Model,
        criterion: Criterion,
        cases: Sequence[Case] | None,
        *,
        deployed: bool = True,
    ) -> Evidence:
        original, interface, notes = self.original, read_interface(model), []
        if cases is None:
            cases, notes = [*self.cases, *self._padded_cases], [*original.accepted.notes]
            notes += unused_outputs(self._options)
            if criterion.is_exact:
                cases += [case for case in original.accepted.cases if case.probe]
                inlined = load_model(candidate).model if model.functions else model
                inline_functions(inlined)
                cases = list(dict.fromkeys([*cases, *original.probes(inlined)]))
        baseline = self._comparison.baseline(cases) if cases else original.accepted.failure
        if not isinstance(baseline, Baseline):
            return Evidence([], criterion, unchecked=self._why_none(baseline))
        evidence = Evidence.on(baseline, cases, criterion)
        evidence.notes += notes
        evidence.interface += _stale_output_shapes(
            self._interface, interface, baseline, evidence.cases
        )
        if self._can_be_fed(interface):
            self._comparison.gather(evidence, candidate, model, self._deployed if deployed else ())
            if not evidence.is_settled and interface.outputs.keys() >= {*self._interface.outputs}:
                self._opener.look_behind(evidence, candidate, model)
            if not evidence.is_settled:
                look_behind_rounding(self._comparison, evidence, candidate)
        return evidence

    def _coverage(self, evidence: Evidence) -> Coverage | None:
        if evidence.baseline is None:
            return None
        branches, missed, longest = self.original.coverage(evidence.cases)
        evidence.notes += [f"No input reached {list_names(missed)}."] if missed else []
        outputs = evidence.baseline.outputs
        unseen = evidence.blind.keys() - evidence.opened
        # Beside an output that says nothing, a constant one is no evidence about the model.
        varying = [name for name, output in outputs.items() if output.follows_data]
        informative = len(outputs) - len(unseen) if len(unseen) < max(len(varying), 1) else 0
        return Coverage(branches, branches - len(missed), longest, len(outputs), informative)

    def _why_none(self, failure: Failure | None) -> str:
        if failure is None:
            return "there is no input to run; give one with --inputs"
        return explain_unrunnable("the original", failure, self.runner.version)

    def _with_saved_case(self, parity: Parity, evidence: Evidence) -> Parity:
        if self._options.save_failing and (case := evidence.failing_case):
            save_case(case, self._options.save_failing)
            parity.notes.append(f"The failing input is saved in {self._options.save_failing}.")
        return parity

    def _locate(self, evidence: Evidence, candidate: Path) -> Divergence | None:
        """At the default level onnxruntime runs a graph of its own, which cannot be traced."""
        broken, mismatch = evidence.breakdown, evidence.miss and evidence.miss.finding
        if broken and not broken.optimized and (node := broken.failure.node) and node[1]:
            feed = broken.case.feed
            return locate_breakdown(self.original, candidate, node[1], feed, self.runner)
        if broken or not mismatch:
            return None
        original, model = self.original, self.original.load_seeded(candidate)
        if (variant := evidence.missed_in) and (edited := self._comparison.of(variant)):
            original = edited.original
            variant.candidate(model)
        return locate_mismatch(original, model, mismatch, self.runner)

    def _interface_changes(self, candidate: Interface) -> list[str]:
        wanted = self._interface
        if self._edits.outputs:
            # Inputs that only the dropped outputs read may go, and the rest may be in any order.
            inputs = {name: p for name, p in wanted.inputs.items() if name in candidate.inputs}
            same = wanted.outputs.keys() == candidate.outputs.keys()
            order = candidate.outputs if same else wanted.outputs
            wanted = Interface(inputs, {name: wanted.outputs[name] for name in order})
        return differences(wanted, candidate, self._edits.fix_dims)

    def _can_be_fed(self, candidate: Interface) -> bool:
        own = self._interface.inputs
        return all(
            name in own and own[name].type_name == port.type_name
            for name, port in candidate.inputs.items()
            if port.required
        )


def _stale_output_shapes(
    old: Interface, new: Interface, baseline: Baseline, cases: Sequence[Case]
) -> list[str]:
    """Outputs that are newly declared with a size that they do not always have."""
    return [
        f"output {name} was {old.outputs[name]}, and is declared as {port}"
        for name, port in new.outputs.items()
        if name in old.outputs
        and any(
            old.outputs[name].fits(shape) and not port.fits(shape)
            for case in cases
            if (shape := baseline.shape(case, name)) is not None
        )
    ]
