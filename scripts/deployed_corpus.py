"""Build models as people hold them when they deploy: folders, detectors, and real inputs.

    python scripts/deployed_corpus.py OUT_DIR [NAME ...]

Each becomes OUT_DIR/NAME/, with a feed for each NAME/**/X.onnx in OUT_DIR/NAME.X.npz. Text and
photos go to OUT_DIR/inputs/. Needs what corpus.py needs, and diffusers, scikit-image, pillow and
onnxruntime-genai. Existing folders are kept.
"""

import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import onnx
import skimage.data
import torch
import transformers as hf
from corpus import MINILM, RNG, Axes, Feed, Positional, cached_decoder, export, floats
from huggingface_hub import hf_hub_download
from onnx import helper, numpy_helper
from PIL import Image
from safetensors.torch import load_file

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PHOTOS = ("astronaut", "coffee", "chelsea", "rocket", "camera", "coins", "hubble_deep_field")
BATCH = {0: "batch"}


def sentences() -> list[str]:
    """English prose that every Python has: the topics of its interactive help."""
    text = " ".join(" ".join(topics.values()).split())
    found = sorted({s for s in re.split(r"(?<=\.) ", text) if 60 < len(s) < 500})
    found = [s for s in found if sum(c.isalpha() or c == " " for c in s) > 0.93 * len(s)]
    np.random.default_rng(0).shuffle(found)
    return found


def photos(count: int, seed: int, side: int = 256) -> list[Image.Image]:
    """Square crops of the photographs that scikit-image ships."""
    rng, crops = np.random.default_rng(seed), []
    for index in range(count):
        photo = Image.fromarray(getattr(skimage.data, PHOTOS[index % len(PHOTOS)])()).convert("RGB")
        size = int(min(photo.size) * rng.uniform(0.5, 1))
        left, top = (int(rng.integers(edge - size + 1)) for edge in photo.size)
        crops.append(photo.crop((left, top, left + size, top + size)).resize((side, side)))
    return crops


def pixels(images: list[Image.Image]) -> np.ndarray:
    scaled = (np.stack(images) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return np.ascontiguousarray(scaled.transpose(0, 3, 1, 2), np.float32)


def download(folder: Path, repo: str, *files: str) -> None:
    for file in files:
        (folder / file).parent.mkdir(exist_ok=True)
        shutil.copyfile(hf_hub_download(repo, file), folder / file)


def save_feed(folder: Path, feed: Feed, model: str = "model") -> None:
    np.savez(folder.with_name(f"{folder.name}.{model}.npz"), **feed)


def inputs(folder: Path) -> None:
    (folder / "text.txt").write_text("\n".join(sentences()[:96]) + "\n", encoding="utf-8")
    for name, count, seed in (("photos", 32, 0), ("other-photos", 96, 2)):
        (folder / name).mkdir()
        for index, photo in enumerate(photos(count, seed)):
            photo.save(folder / f"{name}/{index:02}.jpg", quality=95)


class Pooled(Positional):
    """A sentence embedder: every token's vector, and their normalised mean."""

    def forward(self, *args: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        hidden = super().forward(*args)
        real = args[1].unsqueeze(-1).expand(hidden.size()).to(hidden.dtype)
        mean = (hidden * real).sum(1) / real.sum(1).clamp(min=1e-9)
        return hidden, torch.nn.functional.normalize(mean, dim=1)


def embedder(folder: Path, repo: str = MINILM) -> None:
    """Also saves PyTorch's own outputs for the feed, as NAME.expected.npz."""
    download(folder, repo, "config.json", "tokenizer.json")
    batch = hf.AutoTokenizer.from_pretrained(repo)(sentences()[-16:], padding=True)
    feed = {name: np.array(batch[name]) for name in ("input_ids", "attention_mask")}
    module = Pooled(hf.AutoModel.from_pretrained(repo), list(feed)).eval()
    names = ["token_embeddings", "sentence_embedding"]
    axes = {name: {0: "batch", 1: "sequence"} for name in feed}
    export(folder / "model.onnx", module, feed, axes, 14, dynamo=False, outputs=names)
    save_feed(folder, feed)
    with torch.no_grad():
        results = module(*map(torch.from_numpy, feed.values()))
    save_feed(folder, {n: r.numpy() for n, r in zip(names, results, strict=True)}, "expected")


def whisper(folder: Path) -> None:
    models = ("onnx/encoder_model.onnx", "onnx/decoder_model_merged.onnx")
    download(folder, "Xenova/whisper-tiny", *models, "config.json", "tokenizer.json")
    save_feed(folder, floats("input_features", 1, 80, 3000), "encoder_model")
    feed = floats("encoder_hidden_states", 1, 1500, 384)
    feed |= {"input_ids": np.array([[50258, 50259, 50359]]), "use_cache_branch": np.array([False])}
    for value in onnx.load(folder / models[1]).graph.input:
        feed.setdefault(value.name, np.zeros((1, 6, 0, 64), np.float32))
    save_feed(folder, feed, "decoder_model_merged")


def smollm2(folder: Path) -> None:
    download(folder, SMOLLM2, "config.json", "tokenizer.json")
    cached_decoder(folder / "model.onnx", SMOLLM2, 18)
    (folder / "model.small.npz").rename(folder.with_name("smollm2.model.npz"))
    (folder / "model.large.npz").unlink()


def smollm2_int4(folder: Path) -> None:
    """As onnxruntime-genai's own builder writes it."""
    source = folder.with_name("smollm2-source")
    source.mkdir(exist_ok=True)
    files = ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json")
    download(source, SMOLLM2, "model.safetensors", *files)
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-p", "int4", "-e", "cpu"]
    subprocess.run([*builder, "-i", source, "-o", folder, "-c", source / "cache"], check=True)
    shutil.rmtree(source)
    save_feed(folder, decoding_step(folder / "model.onnx", 512), "model.timed")


def decoding_step(model: Path, past: int) -> Feed:
    feed = {"input_ids": np.array([[504]]), "attention_mask": np.ones((1, past + 1), np.int64)}
    for value in onnx.load(model, load_external_data=False).graph.input:
        feed |= {} if value.name in feed else floats(value.name, 1, 3, past, 64)
    return feed


def classifier(folder: Path, repo: str, opset: int = 17, **settings: str) -> None:
    download(folder, repo, "config.json", "preprocessor_config.json")
    feed = {"pixel_values": pixels(photos(2, seed=1, side=224))}
    model = hf.AutoModelForImageClassification.from_pretrained(repo, **settings)
    path, axes = folder / "model.onnx", {"pixel_values": BATCH}
    export(path, Positional(model, list(feed)), feed, axes, opset, dynamo=False, outputs=["logits"])
    save_feed(folder, feed)


class Detections(Positional):
    """One row for each confident detection: a box in pixels, a score and a class."""

    def forward(self, *args: torch.Tensor) -> torch.Tensor:
        found = self.model(args[0])
        score, kind = found.logits[0].softmax(-1)[:, :-1].max(-1, keepdim=True)
        rows = torch.cat([found.pred_boxes[0] * 640, score, kind.float()], 1)
        return rows[score[:, 0] > 0.7]


def detr_name(name: str) -> str:
    """DETR's weights are stored for timm's ResNet; transformers' own needs no torchvision."""
    parts = {"conv": "convolution", "bn": "normalization"}
    renames = {
        r"layer(\d)\.(\d+)": lambda m: f"encoder.stages.{int(m[1]) - 1}.layers.{m[2]}",
        r"model\.(conv|bn)1": lambda m: f"model.embedder.embedder.{parts[m[1]]}",
        r"(conv|bn)(\d)": lambda m: f"layer.{int(m[2]) - 1}.{parts[m[1]]}",
        r"downsample\.0": "shortcut.convolution",
        r"downsample\.1": "shortcut.normalization",
        r"conv_encoder\.": "",
        r"out_proj": "o_proj",
        r"\.fc": ".mlp.fc",
    }
    for pattern, replacement in renames.items():
        name = re.sub(pattern, replacement, name)
    return name


def detector(folder: Path) -> None:
    """It finds nothing in noise, and something in the photo of its feed."""
    config = hf.DetrConfig(backbone_config=hf.ResNetConfig(out_features=["stage4"]), num_labels=91)
    model = hf.DetrForObjectDetection(config)
    stored = load_file(hf_hub_download("facebook/detr-resnet-50", "model.safetensors"))
    model.load_state_dict({detr_name(k): v for k, v in stored.items() if "num_batches" not in k})
    photo = Image.fromarray(skimage.data.astronaut()).resize((192, 192))
    feed = {"images": pixels([photo])}
    path = folder / "model.onnx"
    export(path, Detections(model, []), feed, {}, 17, dynamo=False, outputs=["detections"])
    save_feed(folder, feed)


def untrained(folder: Path, module: torch.nn.Module, feed: Feed, axes: Axes) -> None:
    for weight in module.parameters():
        if weight.ndim == 1:
            weight.data += torch.randn_like(weight) * 0.1
    export(folder / "model.onnx", module, feed, axes, 14, dynamo=False)
    save_feed(folder, feed)


def swin(folder: Path) -> None:
    config = hf.SwinConfig(image_size=112, embed_dim=48, depths=[2, 2, 2], num_heads=[3, 6, 12])
    feed = floats("pixel_values", 2, 3, 112, 112)
    module = Positional(hf.SwinForImageClassification(config), list(feed))
    untrained(folder, module, feed, {"pixel_values": BATCH})


def vae(folder: Path) -> None:
    from diffusers import AutoencoderKL

    model = AutoencoderKL(
        block_out_channels=(32, 64, 64),
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
    )
    axes = {"latent": {0: "batch", 2: "height", 3: "width"}}
    untrained(folder, model.decoder, floats("latent", 1, 4, 16, 16), axes)


def channels_last(folder: Path) -> None:
    """Inverted residual blocks on [B, H, W, C], with Transposes around every convolution."""
    nodes: list[onnx.NodeProto] = []
    weights: list[onnx.TensorProto] = []

    def constant(value: np.ndarray) -> str:
        weights.append(numpy_helper.from_array(value, f"c{len(weights)}"))
        return weights[-1].name

    def normal(scale: float, *shape: int) -> str:
        return constant((RNG.standard_normal(shape) * scale).astype(np.float32))

    def op(kind: str, *operands: str, **attributes: object) -> str:
        nodes.append(helper.make_node(kind, operands, [f"v{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def conv(x: str, wide: int, out: int, size: int = 1, stride: int = 1, group: int = 1) -> str:
        kernel = normal((wide // group * size**2) ** -0.5, out, wide // group, size, size)
        x = op("Transpose", x, perm=[0, 3, 1, 2])
        x = op("Conv", x, kernel, strides=[stride] * 2, pads=[size // 2] * 4, group=group)
        x = op("Mul", op("Transpose", x, perm=[0, 2, 3, 1]), normal(1, out))
        return op("Add", x, normal(0.1, out))

    def relu6(x: str) -> str:
        return op("Clip", x, *(constant(np.array(bound, np.float32)) for bound in (0, 6)))

    def block(x: str, wide: int, out: int, stride: int) -> str:
        inner = 4 * wide
        y = conv(relu6(conv(x, wide, inner)), inner, inner, 3, stride, inner)
        y = op("Mul", y, op("Sigmoid", y))
        gate = op("Relu", conv(op("ReduceMean", y, axes=[1, 2]), inner, wide))
        y = conv(op("Mul", y, op("Sigmoid", conv(gate, wide, inner))), inner, out)
        return op("Add", x, y) if stride == 1 else y

    fine = block(block(block(conv("x", 3, 16, 3, 2), 16, 16, 1), 16, 32, 2), 32, 32, 1)
    coarse = block(block(fine, 32, 64, 2), 64, 64, 1)
    coarse = op("Transpose", coarse, perm=[0, 3, 1, 2])
    coarse = op("Resize", coarse, "", constant(np.array([1, 1, 2, 2], np.float32)))
    coarse = op("Transpose", coarse, perm=[0, 2, 3, 1])
    y = conv(op("Concat", coarse, fine, axis=3), 96, 8)
    given = helper.make_tensor_value_info("x", 1, ["batch", 128, 128, 3])
    result = helper.make_tensor_value_info(y, 1, ["batch", 32, 32, 8])
    graph = helper.make_graph(nodes, "channels_last", [given], [result], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7)
    onnx.save(model, folder / "model.onnx")
    save_feed(folder, floats("x", 1, 128, 128, 3))


DEPLOYED: dict[str, Callable[[Path], None]] = {
    "inputs": inputs,
    "embedder": embedder,
    "whisper": whisper,
    "smollm2": smollm2,
    "smollm2-int4": smollm2_int4,
    "resnet50": lambda folder: classifier(folder, "microsoft/resnet-50"),
    "detector": detector,
    "swin": swin,
    "vae": vae,
    "channels-last": channels_last,
}
# Built only when they are named.
OPTIONAL: dict[str, Callable[[Path], None]] = {
    "vit": lambda folder: classifier(
        folder, "google/vit-base-patch16-224", 14, attn_implementation="eager"
    ),
}


def build_folders(makers: dict[str, Callable[[Path], None]], argv: list[str]) -> None:
    if not argv:
        sys.exit(__doc__)
    for name in argv[1:] or makers:
        folder = Path(argv[0], name)
        if not folder.exists():
            folder.mkdir(parents=True)
            torch.manual_seed(0)
            try:
                (makers | OPTIONAL)[name](folder)
            except BaseException:
                shutil.rmtree(folder)
                raise
        print(name, flush=True)


if __name__ == "__main__":
    build_folders(DEPLOYED, sys.argv[1:])
