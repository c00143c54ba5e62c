"""In a folder, an encoder's outputs for the user's examples become the inputs of its decoder."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from onnxfuse.data.case import PARITY_RECIPES, Case
from onnxfuse.data.generation import Generation, best_tokens
from onnxfuse.data.given import given_cases, is_complete
from onnxfuse.data.original import Original
from onnxfuse.graph.interface import Interface, Port, bound_dims
from onnxfuse.options import RunOptions
from onnxfuse.run.failure import Failure
from onnxfuse.run.runner import Runner
from onnxfuse.run.values import Array, Feed, Outputs, has_rows, is_float
from onnxfuse.signature.cache import cache_pairs, is_named_as_cache
from onnxfuse.signature.config import read_hints
from onnxfuse.signature.signature import Signature

MOST_CASES, MOST_BYTES, MOST_TOKENS = 32, 1e9, 16

Links = dict[str, str]  # for some inputs of one model, the output of another that feeds it


def chained_inputs(
    flags: Mapping[Path, RunOptions], signatures: Mapping[Path, Signature]
) -> dict[Path, list[Any]]:
    """Each model's flags hold its own share of `--inputs`. Complete feeds are never replaced."""
    chained: dict[Path, list[Any]] = {}
    # Of several files of one encoder, that with the shortest name is the one that is not quantized.
    givers = sorted((p for p in flags if flags[p].inputs), key=lambda p: (len(p.name), p))
    for giver in givers:  # It grows by each model that has been fed.
        for path in (each for each in flags if each != giver and each not in chained):
            links = _links(giver, path, signatures, with_caches=giver in chained)
            if not links or not _is_wanting(path, flags[path], signatures[path], links):
                continue
            # What the encoder takes too, such as a text, was not meant for the decoder.
            shared = set(map(id, flags[giver].inputs))
            own = [each for each in flags[path].inputs if id(each) not in shared]
            flags[path].progress(f"Running {giver.name} for the inputs of {path.name}")
            first = replace(flags[giver], inputs=chained.get(giver, flags[giver].inputs))
            if cases := _chained(giver, first, path, replace(flags[path], inputs=own), links):
                chained[path] = cases
                givers.append(path)
    return chained


def _links(
    giver: Path, taker: Path, signatures: Mapping[Path, Signature], *, with_caches: bool
) -> Links:
    """By the same name, or by the names that exporters give to an encoder's states."""
    first, second = signatures[giver], signatures[taker]
    outputs = first.interface.outputs
    wanted = [
        item.port
        for item in second.inputs
        if item.port.required and item.port.dtype and is_float(item.port.dtype)
        if not (item.is_mask or item.cache_axis or is_named_as_cache(item.name))
        if item.name not in first.interface.inputs
    ]
    are_named_as_a_pair = "encoder" in giver.stem.lower() and "decoder" in taker.stem.lower()
    links = {}
    for port in wanted:
        fitting = [n for n, own in outputs.items() if _fits(own, port) and not is_named_as_cache(n)]
        states = [name for name in fitting if "hidden" in name or "encoder" in name]
        if port.name in fitting:
            links[port.name] = port.name
        elif port.name.startswith("encoder") and states:
            links[port.name] = states[0]
        elif are_named_as_a_pair and len(wanted) == len(fitting) == 1:
            links[port.name] = fitting[0]
    # A decoder for the later steps takes the cache of the decoder for the first.
    if with_caches and not first.extends_a_cache:
        links |= cache_pairs([], Interface(second.interface.inputs, outputs))
    return links


def _fits(output: Port, port: Port) -> bool:
    if output.containers or port.containers or not (output.dtype and is_float(output.dtype)):
        return False
    if output.shape is None or port.shape is None:
        return True
    pairs = zip(output.shape, port.shape, strict=False)
    clash = any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs)
    return len(output.shape) == len(port.shape) and not clash


def _is_wanting(path: Path, options: RunOptions, signature: Signature, links: Links) -> bool:
    if getattr(options, "start_at", ()) or getattr(options, "input_shapes", {}):
        return False  # It will take other inputs than those that it has now.
    own = given_cases(options, signature, {}, path.parent)
    return not any(links.keys() & case.feed.keys() for case in own)


@contextmanager
def _opened(path: Path, options: RunOptions) -> Iterator[Original]:
    with Runner(options) as runner, ExitStack() as stack:
        fixed = dict(getattr(options, "fix_dims", {}))
        yield Original(path, options, runner, stack, fixed, path.absolute().parent)


def _chained(
    giver: Path, giver_options: RunOptions, path: Path, options: RunOptions, links: Links
) -> list[Case]:
    """`options` holds the taker's own examples, which lack the states. They take turns."""
    found, held = list[Case](), 0
    note = f"Its inputs are what {giver.name} gives for --inputs."
    with _opened(giver, giver_options) as first, _opened(path, options) as second:
        cases = [c for c in first.given if is_complete(c.feed, first.interface)]
        decoder, fixed = _Decoder(second, path.absolute().parent), getattr(options, "fix_dims", {})
        for number, case in enumerate(cases[:: -(-len(cases) // MOST_CASES) or 1]):
            if held > MOST_BYTES:
                break
            if isinstance(result := first.run(case.feed), Failure):
                continue
            own = second.given[number % len(second.given)].feed if second.given else {}
            passed = _passed_on(first.signature, second.signature, case.feed, result, links)
            scores = first.signature.token_scores if any(map(is_named_as_cache, links)) else []
            last = best_tokens(result[scores[0]]) if scores else None
            for step, feed in decoder.feeds({**own, **passed}, last):
                sizes = bound_dims(second.interface.inputs.values(), feed)
                if all(fixed.get(dim, size) == size for dim, size in sizes.items()):
                    label = f"{step}{giver.name} on {case.label}"
                    made = Case(label, feed, origins=case.origins, note=note)
                    found.append(replace(made, is_given=case.is_given, is_derived=True))
                    held += sum(getattr(each, "nbytes", 0) for each in feed.values())
    return found


def _passed_on(
    first: Signature, second: Signature, feed: Feed, result: Outputs, links: Links
) -> dict[str, Any]:
    """The linked outputs, and what else the decoder needs to know of the encoder's input."""
    ports, known = second.interface.inputs, {**feed, **result}
    passed = {name: result[output] for name, output in links.items()}
    for name in (each for each in ports if each.startswith("encoder") and each not in passed):
        if source := next((n for n in (name, name.removeprefix("encoder_")) if n in known), None):
            passed[name] = known[source]
    for item in second.inputs:
        if item.is_mask and item.name.startswith("encoder") and item.name not in passed and links:
            passed[item.name] = np.ones(passed[next(iter(links))].shape[:2])
    return {name: np.asarray(value, ports[name].dtype) for name, value in passed.items()}


class _Decoder:
    """Completes the states with the tokens that the decoder itself picks for them."""

    def __init__(self, original: Original, home: Path) -> None:
        self._original, self._generation = original, Generation(original.signature)
        config = read_hints(home, "config.json") | read_hints(home, "generation_config.json")
        inner = config.get("decoder") if isinstance(config.get("decoder"), dict) else {}
        config = (inner or {}) | {key: value for key, value in config.items() if value is not None}
        starts = (config.get(f"{name}_token_id") for name in ("decoder_start", "bos", "pad"))
        self._start = next((each for each in starts if type(each) is int), 0)
        self._ends = np.ravel(config.get("eos_token_id", []))

    def feeds(self, given: Feed, last: Array | None) -> Sequence[tuple[str, Feed]]:
        """Each with the start of its label. `last` are the tokens that follow a given cache."""
        tokens, scores = self._generation.tokens, self._original.signature.token_scores
        if tokens and tokens.name not in given:
            start = np.full((len(max(given.values(), key=np.ndim)), 1), self._start)
            start = (start if last is None else last) % (tokens.role.limit or 1)
            trial = self._original.example(
                PARITY_RECIPES[0], {**given, tokens.name: start.astype(tokens.port.dtype)}
            )
            if trial and last is not None:
                step = self._generation.fed(trial[0].feed, start, is_step=True)
                return self._that_run([("a step after ", {**step, **given})])
            if trial and scores and (generated := self._generate(trial[0].feed, given, scores[0])):
                return generated
        trial = self._original.example(PARITY_RECIPES[0], given)
        return [("", given)] if trial else []

    def _generate(self, start: Feed, given: Feed, scores: str) -> list[tuple[str, Feed]]:
        """All the tokens as one prompt and, where there is a cache, the last step."""
        generation, has_cache = self._generation, self._original.signature.extends_a_cache
        assert generation.tokens
        name, limit = generation.tokens.name, generation.tokens.role.limit or 1
        empty = generation.prompt(start)

        def prompt(tokens: Array) -> Feed:
            return {**generation.fed(empty, tokens, is_step=False), **given}

        tokens, feed, step = start[name], prompt(start[name]), None
        while isinstance(result := self._original.run(feed), dict) and has_rows(result[scores]):
            step = feed if has_cache and tokens.shape[1] > 1 else None
            best = best_tokens(result[scores]) % limit
            longer = np.concatenate([tokens, best], axis=1)
            has_ended = np.isin(longer[:, 1:], self._ends).any(axis=1).mean() > 0.5
            if tokens.shape[1] == MOST_TOKENS or (has_ended and tokens.shape[1] > 1):
                break
            tokens = longer
            feed = {**generation.step(feed, result), **given} if has_cache else prompt(tokens)
        last = [("the last step after ", step)] if step else []
        return self._that_run([("the tokens after ", prompt(tokens)), *last])

    def _that_run(self, feeds: list[tuple[str, Feed]]) -> list[tuple[str, Feed]]:
        return [each for each in feeds if not isinstance(self._original.run(each[1]), Failure)]
