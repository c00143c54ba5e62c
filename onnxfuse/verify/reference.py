"""Checks any number of candidates against one original."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import onnx

from onnxfuse.errors import InputError, UnverifiableError
from onnxfuse.files import load_model, runnable
from onnxfuse.options import RunOptions, StrPath
from onnxfuse.report.parity import Divergence, Parity
from onnxfuse.verify.deployed import DeployedCheck
from onnxfuse.verify.expectation import Expectation, Padding
from onnxfuse.verify.failure import Failure, explain_unrunnable
from onnxfuse.verify.inputs.case import Case
from onnxfuse.verify.inputs.storage import save_case
from onnxfuse.verify.interface import Interface, differences, list_names, read_interface
from onnxfuse.verify.judge import Judge
from onnxfuse.verify.locate import locate_breakdown, locate_mismatch
from onnxfuse.verify.noise import Noise
from onnxfuse.verify.original import Original
from onnxfuse.verify.padding import confirm_padding
from onnxfuse.verify.runner import Outputs, Runner
from onnxfuse.verify.tolerance import check_tolerances
from onnxfuse.verify.verdict import Breakdown, Evidence, conclude


class Reference:
    """Runs the original once, on first need, and keeps its inputs and outputs.

    The keywords name the changes that a candidate is meant to have: it keeps only `outputs`, has
    `fixed_dims` frozen, or gives zeros where `padding` says. Where `options` has
    `freeze_initializers` set, it no longer lets its initializers be overridden. Entering it raises
    InputError if the original does not confirm `padding`.
    """

    def __init__(
        self,
        path: Path,
        options: RunOptions,
        *,
        outputs: Sequence[str] = (),
        fixed_dims: Mapping[str, int] | None = None,
        padding: Padding | None = None,
    ) -> None:
        self._options, self._padding = options, padding
        self._fixed_dims = dict(fixed_dims or {})
        self._cleanup = ExitStack()
        self.runner = Runner(options)
        self._original = Original(Path(path), options, self.runner, self._cleanup, self._fixed_dims)
        ports = self._original.interface.outputs
        if unknown := [name for name in outputs if name not in ports]:
            known = list_names(list(ports))
            raise InputError(f"the model has no output {unknown[0]!r}; it has {known}")
        check_tolerances(options, ports)
        self._narrowed = bool(outputs)
        kept = {name: ports[name] for name in outputs or ports}
        self._interface = replace(self._original.interface, outputs=kept)
        self._judges: dict[tuple[Case, ...], Judge] = {}
        self._deployed: list[Runner] = []
        self._padded_cases: list[Case] = []

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            pythons = dict.fromkeys(self._options.runtime_pythons)
            self._deployed = [stack.enter_context(Runner(self._options, each)) for each in pythons]
            self._cleanup.enter_context(stack.pop_all())
            stack.push(self)
            if self._padding:
                self._padded_cases = confirm_padding(self._original, self.runner, self._padding)
            stack.pop_all()
        return self

    def __exit__(self, *_exception: object) -> None:
        self.runner.close()
        self._cleanup.close()

    @property
    def cases(self) -> list[Case]:
        """The inputs that the original accepts. Empty if it cannot be run."""
        return list(self._original.accepted.cases)

    def held_out_cases(self) -> list[Case]:
        """Further invented inputs, none of which is among `cases`."""
        return list(self._original.held_out)

    def check(
        self,
        candidate: Path,
        *,
        locate: bool = True,
        max_error: float | None = None,
        cases: Sequence[Case] | None = None,
    ) -> Parity:
        """Compare interfaces, then outputs with optimisation off and at the default level.

        With `max_error`, the default level alone is run, and judged by its relative L2 error.
        """
        try:
            model = load_model(candidate).model
        except InputError as error:
            return Parity("failed", f"the candidate is not a valid model: {error}")
        interface = read_interface(model)
        changes = self._interface_changes(interface)
        judge = self._judge(cases)
        if isinstance(judge, str):
            if changes:
                return conclude(Evidence([], changes, max_error), self.runner.version)
            return Parity("unchecked", judge)
        evidence = Evidence(judge.expected.cases, changes, max_error)
        evidence.interface += _stale_output_shapes(self._interface, interface, judge.expected)
        evidence.notes += self._original.accepted.notes if cases is None else []
        if self._can_be_fed(interface):
            with self._original.seeded_alike(candidate, model) as path:
                for optimized in (False, True) if max_error is None else (True,):
                    if not (evidence.breakdown or evidence.mismatch):
                        self._gather(evidence, judge, path, interface, optimized)
                evidence.runtimes.append(self.runner.label)
                for runner in self._deployed:
                    if not (evidence.breakdown or evidence.mismatch):
                        self._options.progress(f"Running the candidate in {runner.label}")
                        deployed = DeployedCheck(runner, self._original, judge)
                        deployed.gather(evidence, path, interface)
        parity = conclude(evidence, self.runner.version)
        if locate and evidence.failing_case:
            self._options.progress("Locating the difference")
            parity.divergence = self._locate(evidence, candidate) or parity.divergence
        if self._options.save_failing and (case := evidence.failing_case):
            save_case(case, self._options.save_failing)
            parity.notes.append(f"The failing input is saved in {self._options.save_failing}.")
        return parity

    def errors(self, candidate: Path, cases: Sequence[Case] | None = None) -> dict[str, float]:
        """Each output's worst relative L2 error at the default level; infinite if it has none.

        Raises UnverifiableError if the original cannot be run.
        """
        judge = self._judge(cases)
        if isinstance(judge, str):
            raise UnverifiableError(judge)
        model = load_model(candidate).model
        expected = judge.expected
        with self._original.seeded_alike(candidate, model) as path:
            results = self._run(path, read_interface(model), expected.cases, optimized=True)
        return {
            name: max(
                math.inf
                if isinstance(result, Failure) or name not in result
                else expected.difference(case, name, result, rtol=0, atol=0).rel_l2_error
                for case, result in zip(expected.cases, results, strict=True)
            )
            for name in expected.names
        }

    def _locate(self, evidence: Evidence, candidate: Path) -> Divergence | None:
        """At the default level onnxruntime runs a graph of its own, which cannot be traced."""
        broken, mismatch = evidence.breakdown, evidence.mismatch
        if broken and not broken.optimized and (node := broken.failure.node) and node[1]:
            feed = broken.case.feed
            return locate_breakdown(self._original, candidate, node[1], feed, self.runner)
        if mismatch and not (broken or mismatch.optimized):
            return locate_mismatch(self._original, candidate, mismatch, self.runner)
        return None

    def _interface_changes(self, candidate: Interface) -> list[str]:
        wanted = self._interface
        if self._narrowed:
            # Inputs that only the dropped outputs read may go, and the rest may be in any order.
            inputs = {name: p for name, p in wanted.inputs.items() if name in candidate.inputs}
            same = wanted.outputs.keys() == candidate.outputs.keys()
            order = candidate.outputs if same else wanted.outputs
            wanted = Interface(inputs, {name: wanted.outputs[name] for name in order})
        return differences(wanted, candidate, self._fixed_dims)

    def _can_be_fed(self, candidate: Interface) -> bool:
        own = self._interface.inputs
        return all(
            name in own and own[name].type_name == port.type_name
            for name, port in candidate.inputs.items()
            if port.required
        )

    def _judge(self, cases: Sequence[Case] | None) -> Judge | str:
        """A judge for those of the cases that the original accepts, or why there are none."""
        key = tuple(self.cases + self._padded_cases if cases is None else cases)
        if key in self._judges:
            return self._judges[key]
        results = dict(zip(key, self._original.results(key), strict=True)) if key else {}
        ran = {case: each for case, each in results.items() if not isinstance(each, Failure)}
        if not ran:
            failure = next(iter(results.values()), None) or self._original.accepted.failure
            if not isinstance(failure, Failure):
                return "there is no input to run; give one with --inputs"
            return explain_unrunnable("the original", failure, self.runner.version)
        expected = Expectation(ran, list(self._interface.outputs), self._padding)
        noise = Noise(self._original, expected, self.runner, self._options.progress)
        self._judges[key] = Judge(expected, self._options, self._original.narrowest_float, noise)
        return self._judges[key]

    def _run(
        self, path: Path, interface: Interface, cases: Sequence[Case], *, optimized: bool
    ) -> list[Outputs | Failure]:
        feeds = [interface.select(case.feed) for case in cases]
        return self.runner.run(path, feeds, optimize=optimized)

    def _gather(
        self, evidence: Evidence, judge: Judge, path: Path, interface: Interface, optimized: bool
    ) -> None:
        level = "at the default level" if optimized else "with optimisation off"
        self._options.progress(f"Running the candidate {level}")
        cases, budget = judge.expected.cases, evidence.max_error
        results = self._run(path, interface, cases, optimized=optimized)
        names = [name for name in judge.expected.names if name in interface.outputs]
        for case, result in zip(cases, results, strict=True):
            if not isinstance(result, Failure):
                evidence.findings += [
                    judge.by_tolerance(case, name, result, optimized)
                    if budget is None
                    else judge.by_budget(case, name, result, budget)
                    for name in names
                ]
            elif optimized and budget is None and judge.noise.fails_when_optimized(case):
                note = f"At the default level, onnxruntime fails on both models: {result.message}"
                evidence.notes = list(dict.fromkeys([*evidence.notes, note]))
            else:
                evidence.breakdown = evidence.breakdown or Breakdown(case, optimized, result)


def _stale_output_shapes(old: Interface, new: Interface, expected: Expectation) -> list[str]:
    """Outputs that are newly declared with a size that they do not always have."""
    return [
        f"output {name} was {old.outputs[name]}, and is declared as {port}"
        for name, port in new.outputs.items()
        if name in old.outputs
        and any(
            old.outputs[name].fits(shape) and not port.fits(shape)
            for case in expected.cases
            if (shape := expected.shape(case, name)) is not None
        )
    ]


def verify(
    original: StrPath | onnx.ModelProto, candidate: StrPath | onnx.ModelProto, **run_options: Any
) -> Parity:
    """Compare two models. The keywords are the fields of `RunOptions`.

    A mismatch is a result, not an exception. A bad file or option raises InputError.
    """
    options = RunOptions(**run_options)
    with ExitStack() as stack:
        first, second = (
            stack.enter_context(runnable(source))
            if isinstance(source, onnx.ModelProto)
            else Path(source)
            for source in (original, candidate)
        )
        reference = stack.enter_context(Reference(first, options))
        load_model(second)  # here a broken file is the user's input, and not a faulty rewrite
        return reference.check(second)
