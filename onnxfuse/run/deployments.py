"""Where a model runs beside our own CPU: in deployment environments, and on a provider."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec

from onnxfuse.errors import InputError
from onnxfuse.options import CPU, RuntimeOptions
from onnxfuse.run.child import BACKENDS
from onnxfuse.run.providers import how_to_install
from onnxfuse.run.runner import Runner, runtime_names


@contextmanager
def deployments(options: RuntimeOptions) -> Iterator[list[Runner]]:
    """Each --runtime-python, and our own onnxruntime on --provider if none of those has it.

    Where the provider is missing, the runner's `missing` says why.
    """
    with ExitStack() as stack:
        pythons = dict.fromkeys(options.runtime_pythons)
        runners = [stack.enter_context(Runner(options, each, deployed=True)) for each in pythons]
        own = Runner(options, deployed=True)
        if own.wanted != CPU and all(each.provider == CPU for each in runners):
            runners.append(stack.enter_context(own))
        yield runners


def installed_runtimes(options: RuntimeOptions) -> list[str]:
    """Those of --runtime that can be timed beside us."""
    names = dict.fromkeys(runtime_names(options))
    return [name for name in names if name in BACKENDS and find_spec(BACKENDS[name].module)]


def require_provider(runners: Sequence[Runner], purpose: str = "") -> None:
    """The CPU is no stand-in for what is asked of the provider itself."""
    if lacking := next((each for each in runners if each.missing), None):
        raise InputError(
            f"{purpose}{lacking.missing}{how_to_install(lacking.wanted)}; "
            "--runtime-python names an environment that has it"
        )


def provider_notes(reference: Runner, runners: Sequence[Runner]) -> Iterator[str]:
    """What stood in for the provider. `reference` is the runner that the original ran in."""
    name = reference.wanted
    if name != CPU and all(each.provider == CPU for each in runners):
        yield (
            f"Provider {name} does not run here, so parity ran on the CPU; --runtime-python "
            "checks in an environment that has it."
        )
    if ops := ", ".join(sorted(reference.expanded)):
        yield f"The CPU has no kernel for {ops}, so there each was checked as its expansion."
    if reference.used_provider:
        yield f"The CPU lacks a kernel that the models need, so they were compared on {name}."
