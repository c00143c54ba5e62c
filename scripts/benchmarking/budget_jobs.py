"""The runs of the budget benchmark: a model, its flags, and inputs that the run never sees."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from PIL import Image
from tokenizers import Tokenizer

from benchmarking.sentences import SENTENCES
from benchmarking.timing import Feed

BATCH, LENGTH = 4, 128
AUTO = "--precision auto"


@dataclass(frozen=True)
class Job:
    name: str
    model: Path
    flags: str
    given: tuple[str | Path, ...]  # the flags that name its examples
    unseen: Callable[[], list[Feed]]
    timed: Path | None = None  # or else the first unseen input
    # The given examples, for a peer that is calibrated.
    calibration: Callable[[], list[Feed]] | None = None
    has_labels: bool = False


def stored(path: Path) -> list[Feed]:
    return [dict(np.load(path))]


def passages(model: Path, tokenizer: Path) -> list[Feed]:
    """One batch of running text without padding, and an empty cache if the model has one."""
    encoder = Tokenizer.from_file(str(tokenizer)).compile()
    starts = range(0, len(SENTENCES), len(SENTENCES) // BATCH)[:BATCH]
    texts = [" ".join((SENTENCES * 2)[start : start + len(SENTENCES) // 2]) for start in starts]
    ids = np.array([encoder.encode(text, padding=None).ids[:LENGTH] for text in texts], np.int64)
    known = {
        "input_ids": ids,
        "attention_mask": np.ones_like(ids),
        "token_type_ids": np.zeros_like(ids),
        "position_ids": np.tile(np.arange(LENGTH), (BATCH, 1)),
    }
    feed = {}
    for value in onnx.load(model, load_external_data=False).graph.input:
        sizes = [dim.dim_value for dim in value.type.tensor_type.shape.dim]
        feed[value.name] = known.get(value.name, np.zeros([BATCH, *sizes[1:]], np.float32))
    return [feed]


def photos(folder: Path, preprocessor: Path) -> list[Feed]:
    settings = json.loads(preprocessor.read_text("utf-8"))
    feeds = []
    for path in sorted(folder.iterdir()):
        scaled = np.asarray(Image.open(path).resize((224, 224))) / 255
        pixels = ((scaled - settings["image_mean"]) / settings["image_std"]).transpose(2, 0, 1)
        feeds.append({"pixel_values": np.ascontiguousarray(pixels[None], np.float32)})
    return feeds


@dataclass(frozen=True)
class Jobs:
    corpus: Path
    deployed: Path

    def targets(self) -> Iterator[Job]:
        """Each mode on the kind of model that it is for."""
        embedder, smollm2 = (
            self.deployed / name / "model.onnx" for name in ("embedder", "smollm2")
        )
        bert, reranker = embedder.with_name("tokenizer.json"), self.corpus / "reranker-ts17.onnx"
        dynamic = "--precision int8-dynamic"
        yield self._text("embedder", embedder, f"{dynamic} --max-error 0.06", bert)
        yield self._text("reranker-ts17", reranker, dynamic, bert, self._input(reranker, "large"))
        for name in ("vit", "resnet50"):
            model = self.deployed / name / "model.onnx"
            yield self._photos(name, model, f"{AUTO} --min-top1 0.9", name)
        own, step = smollm2.with_name("tokenizer.json"), self.deployed / "smollm2.model.npz"
        for flags in (f"{dynamic} --min-top1 0.93", "--precision int4 --min-top1 0.8"):
            yield self._text("smollm2", smollm2, flags, own, step)

    def corpus_wide(self) -> Iterator[Job]:
        """`auto` with its own budget, on every model of the corpus."""
        for model in sorted(self.corpus.glob("*.onnx")):
            name, family = model.stem, model.stem.partition("-")[0]
            if family in ("vit", "resnet50"):
                yield self._photos(name, model, AUTO, family)
            elif family in ("piper", "whisper"):  # The corpus has no real phonemes or speech.
                small, large = self._input(model, "small"), self._input(model, "large")
                given, unseen = (large, small) if family == "whisper" else (small, large)
                yield Job(name, model, AUTO, ("--inputs", given), partial(stored, unseen))
            else:
                timed = {"smollm2": "small", "reranker": "large"}.get(family)
                path = self._input(model, timed) if timed else None
                yield self._text(name, model, AUTO, self._tokenizer(family), path)

    def _tokenizer(self, family: str) -> Path:
        repos = {"distilgpt2": "distilbert/distilgpt2", "t5": "google-t5/t5-small"}
        if family in repos:
            return Path(hf_hub_download(repos[family], "tokenizer.json"))
        return self.deployed / ("smollm2" if family == "smollm2" else "embedder") / "tokenizer.json"

    def _input(self, model: Path, size: str) -> Path:
        return model.with_suffix(f".{size}.npz")

    def _text(
        self, name: str, model: Path, flags: str, tokenizer: Path, timed: Path | None = None
    ) -> Job:
        given = ("--inputs", self.deployed / "inputs/text.txt", "--tokenizer", tokenizer)
        unseen = partial(passages, model, tokenizer)
        return Job(name, model, flags, given, unseen, timed, has_labels="smollm2" in name)

    def _photos(self, name: str, model: Path, flags: str, family: str) -> Job:
        settings = self.deployed / family / "preprocessor_config.json"
        own, others = (self.deployed / "inputs" / each for each in ("photos", "other-photos"))
        return Job(
            name,
            model,
            flags,
            ("--inputs", own, "--preprocessor", settings),
            partial(photos, others, settings),
            calibration=partial(photos, own, settings) if family == "resnet50" else None,
            has_labels=name == family,
        )
