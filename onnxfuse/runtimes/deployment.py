"""Turns `--runtime`, `--target`, `--provider` and `--opset` into the target for a model."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from difflib import get_close_matches

from onnxfuse.errors import InputError
from onnxfuse.options import CPU, RUNTIMES, TARGETS, provider_name
from onnxfuse.runtimes.features import Feature
from onnxfuse.runtimes.profile import Profile
from onnxfuse.runtimes.provider import provider_named
from onnxfuse.runtimes.releases import Release, parse_release, spell_release
from onnxfuse.runtimes.runtime import Runtime, runtime_named
from onnxfuse.runtimes.target import HIGHEST_OPSET, Target

ONNXRUNTIME = "onnxruntime"
# Common ops had no CUDA kernels above this opset, in releases that read those opsets.
_SAFE_OPSET = 20


@dataclass(frozen=True)
class Deployment:
    """Where the user will run the output, as far as they have said."""

    # Each runtime with its first release, if one was given.
    named: tuple[tuple[Runtime, Release | None], ...] = ()
    style: str | None = None
    provider: str = CPU
    opset: int | None = None
    # The version of the installed onnxruntime, where that must run the output to check it.
    checker: str | None = None

    @classmethod
    def of(
        cls, runtimes: Iterable[str], style: str | None, provider: str, opset: int | None
    ) -> Deployment:
        if style not in (*TARGETS, None):
            raise InputError(f"--target must be one of {', '.join(TARGETS)}, not '{style}'")
        named = tuple(dict.fromkeys(map(_parse_runtime, runtimes)))
        name = provider_name(provider)
        if named and name != CPU and not any(_takes(runtime, name) for runtime, _ in named):
            named += ((runtime_named(ONNXRUNTIME), None),)
        return cls(named, style, name, opset)

    def target_for(self, opset: int) -> Target:
        """`opset` is the model's own."""
        profiles = tuple(self._profiles(opset))
        functions, contrib = (
            all(each.has(feature) for each in profiles)
            for feature in (Feature.FUNCTIONS, Feature.CONTRIB_OPS)
        )
        fitting = TARGETS[0 if functions and contrib else 1 if contrib else 2 :]
        name = self.style if self.style in fitting else fitting[0]
        contrib = name != "onnx"
        binding = tuple(filter(self._binds, profiles))
        target = Target(
            name,
            profiles,
            binding,
            max(opset, HIGHEST_OPSET) if self.opset is None else self.opset,
            functions=name == "fused",
            contrib=contrib,
            standard_only=self.style == "onnx",
            provider=self.provider,
        )
        for each in profiles:
            highest = each.opset if self.named or not contrib else min(each.opset, _SAFE_OPSET)
            target = target.held_at(highest if each in binding else max(highest, opset), str(each))
            if own := each.provider.highest_opset:
                target = target.held_at(max(own, opset), f"the {each.provider.title} provider")
        return self._checkable(target, opset)

    def _binds(self, profile: Profile) -> bool:
        """Whether the input's own nodes must fit it too."""
        if not self.named:
            return profile.is_named_provider and profile.release == profile.runtime.newest
        # A release that is newer than its profile may run what the profile does not list.
        is_known = profile.release[:2] <= profile.runtime.newest
        return is_known and (profile.on_cpu or profile.is_named_provider)

    def _checkable(self, target: Target, opset: int) -> Target:
        """Nothing is added that the installed onnxruntime could not check."""
        runtime = runtime_named(ONNXRUNTIME)
        checker = self._profile(runtime, parse_release(self.checker)) if self.checker else None
        if checker is None or not runtime.oldest <= checker.release < runtime.newest:
            return target
        target = replace(target, profiles=(*target.profiles, checker), checker=checker)
        return target.held_at(max(checker.opset, opset), f"the installed {checker}")

    def every_runtime(self) -> list[Profile]:
        """The named runtimes, or else all, at their usual first releases.

        Each comes on the named provider, or else on all of its own.
        """
        runtimes = [runtime for runtime, _ in self.named] or map(runtime_named, RUNTIMES)
        profiles = []
        for runtime in dict.fromkeys(runtimes):
            profiles.append(self._profile(runtime, runtime.default))
            others = map(provider_named, runtime.providers if self.provider == CPU else ())
            profiles += (Profile(runtime, runtime.default, each) for each in others)
        return profiles

    def _profile(self, runtime: Runtime, release: Release) -> Profile:
        if self.provider == CPU or not _takes(runtime, self.provider):
            return Profile(runtime, release)
        return Profile(runtime, release, provider_named(self.provider), is_named_provider=True)

    def _profiles(self, opset: int) -> Iterator[Profile]:
        onnxruntime = runtime_named(ONNXRUNTIME)
        if not self.named and self.style == "onnx":
            yield self._profile(onnxruntime, onnxruntime.newest)
            return
        for runtime, release in self.named or ((onnxruntime, None),):
            # No release that is too old for the input's opset is owed the output.
            own = min(opset, self.opset or opset)
            needed = min(runtime.first_to_read("opsets", own), runtime.newest)
            first = release or max(runtime.default_for(self.opset), needed)
            yield self._profile(runtime, first)
            # Naming onnxruntime means its CPU, while a browser picks its provider as it runs.
            is_open = self.style != "ort" and not (self.named and runtime is onnxruntime)
            if runtime.companion and is_open and self.provider == CPU:
                yield Profile(runtime, first, provider_named(runtime.companion))
        if not self.named and self.provider != CPU:
            # The provider alone binds the input's nodes, and no release does.
            yield self._profile(onnxruntime, onnxruntime.newest)


def _takes(runtime: Runtime, provider: str) -> bool:
    """onnxruntime also takes the providers that have no profile."""
    return provider in runtime.providers or runtime.name == ONNXRUNTIME


def _parse_runtime(text: str) -> tuple[Runtime, Release | None]:
    name, colon, version = (part.strip() for part in str(text).lower().partition(":"))
    if name not in RUNTIMES:
        guess = "".join(f"did you mean {each}? " for each in get_close_matches(name, RUNTIMES, 1))
        raise InputError(
            f"--runtime: there is no runtime '{name}'; {guess}"
            f"write NAME or NAME:VERSION, with one of {', '.join(RUNTIMES)}"
        )
    runtime = runtime_named(name)
    try:
        release = parse_release(version) if colon else None
    except ValueError as error:
        raise InputError(f"--runtime {text}: {error}") from error
    if release is None or release >= runtime.oldest:
        return runtime, release
    # "opencv:4" means the oldest release of that line that is known.
    if version == str(runtime.oldest[0]):
        return runtime, runtime.oldest
    oldest = spell_release(runtime.oldest)
    raise InputError(f"onnxfuse knows {runtime.title} from {oldest} on, and not {version}")
