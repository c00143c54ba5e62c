"""All that is known of what a model's inputs and outputs mean."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from onnxfuse.graph.interface import Interface
from onnxfuse.run.values import Array, Feed, Outputs, as_tensor
from onnxfuse.signature.batch import BatchAxes, Run, find_batch
from onnxfuse.signature.cache import cache_pairs
from onnxfuse.signature.config import Labelling
from onnxfuse.signature.decisions import find_decisions
from onnxfuse.signature.inputs import Input, read_inputs
from onnxfuse.signature.kinds import Meaning, stated_kinds
from onnxfuse.signature.known import Known
from onnxfuse.signature.masks import Mask, guessed_mask, try_mask
from onnxfuse.signature.meanings import find_meaning
from onnxfuse.signature.observed import Observed
from onnxfuse.signature.outputs import OutputTraits, survey_outputs


@dataclass(frozen=True)
class Signature:
    """`read_signature` gives what the graph shows, and `confirmed` what running it adds."""

    interface: Interface
    inputs: list[Input]
    outputs: dict[str, OutputTraits]
    masks: list[Known[Mask]]
    cache: Known[dict[str, str]]  # for each of its inputs, the output that renews it
    kinds: Mapping[str, Known[Meaning]] = field(default_factory=dict)
    batch: BatchAxes | None = None  # Only an experiment sets it.

    @property
    def extends_a_cache(self) -> bool:
        return any(item.cache_axis for item in self.inputs)

    @property
    def token_scores(self) -> list[str]:
        """The outputs that a decoder may pick its next token from."""
        ports, renewed = self.interface.outputs, self.cache.value.values()
        scores = (name for name in ports if self.outputs[name].may_be_scores)
        return [n for n in scores if len(ports[n].shape or ()) in (0, 2, 3) and n not in renewed]

    def real_tokens(self, feed: Feed, *, or_guessed: bool = False) -> list[tuple[Mask, Array]]:
        """For each mask that is known to hide tokens, which ones it lets be seen."""
        masks = (each.value for each in self.masks if or_guessed or each.shown)
        return [(mask, mask.real(feed)) for mask in masks if np.ndim(feed.get(mask.name, 0)) > 1]

    def with_tried_masks(self, feeds: Sequence[Feed], run: Run) -> Signature:
        items, caches = {item.name: item for item in self.inputs}, self.cache.value.values()

        def tried(known: Known[Mask]) -> Known[Mask]:
            found = known.shown or try_mask(
                items[known.value.name], self.inputs, feeds, run, caches
            )
            return Known(found, "experiment") if found else known

        return replace(self, masks=list(map(tried, self.masks)))

    def confirmed(
        self, runs: Sequence[tuple[Feed, Outputs]], run: Run, labelling: Labelling
    ) -> Signature:
        """`runs` are inputs that the model accepts, with its results."""
        found = self.with_tried_masks([feed for feed, _ in runs], run)
        batch = find_batch(self.inputs, runs, run)
        masks = filter(None, (each.shown for each in found.masks))
        token_axes = {name: axis for mask in masks for name, axis in mask.outputs.items()}
        vocabularies = {each.role.limit or 0 for each in self.inputs if each.role.kind == "index"}
        renewed, kinds = (self.cache.shown or {}).values(), {}
        for name, traits in self.outputs.items():
            stated = self.kinds[name].value if name in self.kinds else None
            if name in renewed and not stated:
                kinds[name] = Known(Meaning("cache"), self.cache.source)
                continue
            values = [each for _, result in runs if (each := as_tensor(result[name])).size]
            axes = batch.outputs.get(name) if batch else None, token_axes.get(name)
            observed = Observed(
                name, traits, values, *axes, bool(renewed) and name in self.token_scores[:1]
            )
            kinds[name] = find_meaning(observed, stated, labelling, vocabularies)
        return replace(found, batch=batch, kinds=kinds)


def read_signature(
    model: ir.Model, interface: Interface, stated: Mapping[str, str] | None = None
) -> Signature:
    """The model's functions must be inlined. `stated` is `--output-kind`."""
    inputs = read_inputs(model.graph, interface)
    extended = [replace(item.port, shape=item.shape) for item in inputs if item.cache_axis]
    kinds = stated_kinds(stated or {}, interface.outputs)
    return Signature(
        interface,
        inputs,
        survey_outputs(model, find_decisions(model.graph)),
        [Known(guessed_mask(item), "guess") for item in inputs if item.is_mask],
        Known(cache_pairs(extended, interface), "guess"),
        {name: Known(meaning, "user") for name, meaning in kinds.items()},
    )
