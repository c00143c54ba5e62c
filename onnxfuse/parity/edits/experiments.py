"""Learns by running a model what an edit to its interface needs to know."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from onnxfuse.data.expected import with_inputs_of_expected
from onnxfuse.data.given import given_cases, with_right_masks
from onnxfuse.data.original import Original
from onnxfuse.errors import InputError
from onnxfuse.files import stage_model
from onnxfuse.graph.dataflow import inline_functions
from onnxfuse.graph.interface import Interface, Port, has_dimension, read_interface
from onnxfuse.options import RunOptions
from onnxfuse.run.failure import Failure
from onnxfuse.run.runner import Runner
from onnxfuse.run.session import Session
from onnxfuse.run.values import Feed, Outputs
from onnxfuse.signature.signature import read_signature

T = TypeVar("T", bound=RunOptions)


def for_inputs_of(interface: Interface, options: T) -> T:
    dims = {name: size for name, size in options.dims.items() if has_dimension(interface, name)}
    ranges = {name: ends for name, ends in options.ranges.items() if name in interface.inputs}
    return replace(options, dims=dims, ranges=ranges)


def given_feeds(model: ir.Model, options: RunOptions, home: Path | None) -> list[Feed]:
    """The user's inputs, or none if they are not meant for this model."""
    options, interface = with_inputs_of_expected(options), read_interface(model)
    if not options.inputs:
        return []
    inlined = model.clone() if model.functions else model
    inline_functions(inlined)
    signature = read_signature(inlined, interface)
    read = partial(given_cases, for_inputs_of(interface, options), fixed_dims={}, home=home)
    try:
        cases = list(read(signature))
    except InputError:
        return []
    with closing(Runner(options)) as runner:
        run = Session(runner, model).run
        return [case.feed for case in with_right_masks(cases, signature, run, read)]


def fits(value: Any, port: Port) -> bool:
    return bool(port.containers) or value is None or port.fits(np.shape(value))


@dataclass(frozen=True)
class Experimenter:
    """Runs the models that an edit goes through, each on what it can take of the user's inputs."""

    runner: Runner
    options: RunOptions
    home: Path | None
    given: Sequence[Feed] = ()

    @contextmanager
    def opened(self, model: ir.Model) -> Iterator[Original]:
        interface = read_interface(model)
        ports = interface.inputs
        parts = (
            {name: each for name, each in interface.select(feed).items() if fits(each, ports[name])}
            for feed in self.given
        )
        options = for_inputs_of(interface, self.options)
        options = replace(options, inputs=list(filter(None, parts)), expect=())
        with stage_model(model, None) as staged, ExitStack() as stack:
            yield Original(staged.path, options, self.runner, stack, {}, self.home)

    def first_failures(self, model: ir.Model) -> list[Failure | None]:
        """For each of a few inputs, why the model does not run on it, if it does not."""
        with self.opened(model) as original:
            return original.first_failures()

    def runs(self, model: ir.Model) -> list[tuple[Feed, Outputs]]:
        """The usual inputs that the model accepts, with their results."""
        with self.opened(model) as original:
            cases = [case for case in original.accepted.cases if not case.after]
            pairs = zip(cases, original.results(cases), strict=True)
            return [(case.feed, each) for case, each in pairs if not isinstance(each, Failure)]

    def results(self, model: ir.Model, feeds: Sequence[Feed]) -> list[Outputs | Failure]:
        return list(map(Session(self.runner, model).run, feeds))

    def load_failure(self, model: ir.Model) -> Failure | None:
        """Why a default session does not load the model."""
        return Session(self.runner, model, optimize=True).load()
