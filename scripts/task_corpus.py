"""Export the pretrained models of the labelled tasks, each as a folder with its configuration.

    python scripts/task_corpus.py OUT_DIR [NAME ...]

Needs what deployed_corpus.py needs, ctranslate2, and `pip install --no-deps timm`.
"""

import json
import sys
from functools import partial
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import torch
import transformers as hf
from corpus import MINILM, Positional, export
from deployed_corpus import BATCH, SMOLLM2, Pooled, build_folders, classifier, download, smollm2

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SCORER = hf.AutoModelForSequenceClassification


class Embedding(Pooled):
    def forward(self, *args: torch.Tensor) -> torch.Tensor:
        return super().forward(*args)[1]


def text_model(
    folder: Path,
    repo: str,
    loader: type,
    wrapper: type = Positional,
    output: str = "logits",
    *,
    takes_pairs: bool = False,
) -> None:
    hf.AutoTokenizer.from_pretrained(repo).save_pretrained(folder)
    download(folder, repo, "config.json")
    mask = np.tril(np.ones((2, 8), np.int64), 6)
    feed = {"input_ids": np.full_like(mask, 1000), "attention_mask": mask}
    feed |= {"token_type_ids": np.zeros_like(mask)} if takes_pairs else {}
    module = wrapper(loader.from_pretrained(repo), list(feed))
    axes = {name: {0: "batch", 1: "sequence"} for name in feed}
    export(folder / "model.onnx", module, feed, axes, 17, dynamo=False, outputs=[output])


def mobilenet(folder: Path) -> None:
    # timm imports torchvision, which this model does not use and the CPU build of torch lacks.
    stand_in = MagicMock(FrozenBatchNorm2d=type("Frozen", (), {}))
    for part in ("", ".ops.misc", ".transforms", ".transforms.functional", ".datasets"):
        sys.modules.setdefault(f"torchvision{part}", stand_in)
    import timm

    model = timm.create_model("mobilenetv3_large_100.ra_in1k", pretrained=True)
    feed = {"pixel_values": np.zeros((2, 3, 224, 224), np.float32)}
    axes = {"pixel_values": BATCH}
    export(folder / "model.onnx", model, feed, axes, 17, dynamo=False, outputs=["logits"])
    steps = dict.fromkeys(("do_resize", "do_center_crop", "do_rescale", "do_normalize"), True)
    steps |= {"size": {"shortest_edge": 256}, "crop_size": {"height": 224, "width": 224}}
    steps |= {f"image_{name}": model.pretrained_cfg[name] for name in ("mean", "std")}
    (folder / "preprocessor_config.json").write_text(json.dumps(steps | {"resample": 3}))


def language_model(folder: Path) -> None:
    """With a copy in int8 for CTranslate2."""
    from ctranslate2.converters import TransformersConverter

    smollm2(folder)
    TransformersConverter(SMOLLM2).convert(str(folder / "ctranslate2"), quantization="int8")


MODELS = {
    "sentiment": partial(text_model, repo=SENTIMENT, loader=SCORER),
    "similarity": partial(
        text_model, repo=MINILM, loader=hf.AutoModel, wrapper=Embedding, output="sentence_embedding"
    ),
    "reranker": partial(text_model, repo=RERANKER, loader=SCORER, takes_pairs=True),
    "ner": partial(
        text_model, repo="dslim/bert-base-NER", loader=hf.AutoModelForTokenClassification
    ),
    "resnet50": partial(classifier, repo="microsoft/resnet-50"),
    "vit": partial(classifier, repo="google/vit-base-patch16-224"),
    "smollm2": language_model,
    "mobilenet": mobilenet,  # last, since its stand-in for torchvision upsets the dynamo exporter
}

if __name__ == "__main__":
    build_folders(MODELS, sys.argv[1:])
