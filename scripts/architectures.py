"""Export small models of many architectures, to see how far the rules carry beyond the corpus.

    python scripts/architectures.py OUT_DIR [NAME ...]

Weights are random. Each model becomes OUT_DIR/NAME.onnx, with inputs in NAME.small.npz.
Needs torch, transformers, onnx and onnxscript. Existing files are kept.
"""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers as hf
from corpus import RNG, Axes, Feed, Positional, WithCache, export, floats

WIDTH, HEADS, LAYERS, VOCABULARY = 64, 4, 2, 256
COMMON = {
    "hidden_size": WIDTH,
    "num_attention_heads": HEADS,
    "num_hidden_layers": LAYERS,
    "intermediate_size": 2 * WIDTH,
}
TEXT = COMMON | {"vocab_size": VOCABULARY, "max_position_embeddings": 512, "pad_token_id": 1}
GROUPED = TEXT | {"num_key_value_heads": 2, "head_dim": WIDTH // HEADS}
GPT = {"n_embd": WIDTH, "n_head": HEADS, "n_layer": LAYERS, "vocab_size": VOCABULARY}
SEQUENCE = {0: "batch", 1: "sequence"}

# A recipe gives the module, inputs to export with, inputs to test with, and the dynamic axes.
Recipe = tuple[torch.nn.Module, Feed, Feed, Axes]


def randomize(module: torch.nn.Module) -> None:
    """Leave no scale at one and no bias at zero, which would hide a rule that drops them."""
    for name, tensor in module.state_dict().items():
        if not tensor.is_floating_point():
            continue
        if name.endswith("running_var") or (tensor.ndim == 1 and name.endswith("weight")):
            tensor.uniform_(0.7, 1.3)
        elif tensor.ndim <= 1:
            tensor.normal_(0, 0.2)
        else:
            tensor.normal_(0, tensor[0].numel() ** -0.5)


def tokens(batch: int, length: int, past: int = 0) -> Feed:
    """Row 1 is padded on the right and row 2 on the left."""
    mask = np.ones((batch, past + length), np.int64)
    mask[1:2, -2:] = 0
    mask[2:3, :3] = 0
    return {"input_ids": RNG.integers(2, VOCABULARY, (batch, length)), "attention_mask": mask}


def create(config: Any, attention: str, loader: Any = hf.AutoModel) -> Any:
    return loader.from_config(config, attn_implementation=attention)


def text(config: Any, attention: str = "eager", **extra: Any) -> Recipe:
    feed = tokens(2, 9)
    module = Positional(create(config, attention), list(feed), **extra)
    return module, feed, tokens(3, 11), dict.fromkeys(feed, SEQUENCE)


def half_precision(config: Any, attention: str, **extra: Any) -> Recipe:
    module, *rest = text(config, attention, **extra)
    return (module.half(), *rest)


def cache_feed(batch: int, heads: int, past: int) -> Feed:
    feed: Feed = {}
    for layer in range(LAYERS):
        for kind in ("key", "value"):
            feed |= floats(f"past_key_values.{layer}.{kind}", batch, heads, past, WIDTH // HEADS)
    return feed


def cached(config: Any, attention: str) -> Recipe:
    heads = getattr(config, "num_key_value_heads", HEADS)

    def step(batch: int, new: int, past: int) -> Feed:
        positions = {"position_ids": np.tile(np.arange(past, past + new), (batch, 1))}
        return tokens(batch, new, past) | positions | cache_feed(batch, heads, past)

    feed = step(2, 3, 5)
    axes = {name: {0: "batch", 2: "past"} for name in feed}
    axes |= {"input_ids": SEQUENCE, "position_ids": SEQUENCE}
    axes["attention_mask"] = {0: "batch", 1: "total"}
    module = WithCache(create(config, attention, hf.AutoModelForCausalLM), [])
    return module, feed, step(3, 2, 7), axes


class CrossDecoder(Positional):
    """An encoder-decoder's decoder, with a cache for its self attention if one is fed."""

    def forward(self, *args: torch.Tensor) -> Any:
        named, past = args[: len(self.names)], args[len(self.names) :]
        inputs = dict(zip(self.names, named, strict=True))
        if not past:
            return self.model(**inputs, use_cache=False)[0]
        own = hf.DynamicCache(list(zip(past[::2], past[1::2], strict=True)))
        cache = hf.EncoderDecoderCache(own, hf.DynamicCache())
        out = self.model(**inputs, past_key_values=cache, use_cache=True)
        return out[0], *(t for layer in own.layers for t in (layer.keys, layer.values))


def cross_decoder(config: Any, attention: str, *, past: int = 0) -> Recipe:
    def step(batch: int, new: int, source: int, past: int) -> Feed:
        feed = tokens(batch, new, past) | floats("encoder_hidden_states", batch, source, WIDTH)
        feed["encoder_attention_mask"] = tokens(batch, source)["attention_mask"]
        return feed | (cache_feed(batch, HEADS, past) if past else {})

    feed = step(2, 6, 9, past)
    axes = {name: {0: "batch", 2: "past"} for name in feed}
    axes |= {name: {0: "batch", 1: "source"} for name in feed if name.startswith("encoder")}
    axes["input_ids"] = SEQUENCE
    axes["attention_mask"] = {0: "batch", 1: "total"} if past else SEQUENCE
    module = CrossDecoder(create(config, attention).decoder, list(feed)[:4])
    return module, feed, step(3, 7, 11, 2 * past), axes


def image(config: Any, attention: str = "eager", size: int = 32) -> Recipe:
    feed, test = (floats("pixel_values", batch, 3, size, size) for batch in (2, 3))
    module = Positional(create(config, attention), list(feed))
    return module, feed, test, {"pixel_values": {0: "batch"}}


def speech(config: Any, attention: str) -> Recipe:
    feed = floats("input_values", 2, 400)
    module = Positional(create(config, attention), list(feed))
    return module, feed, floats("input_values", 3, 640), {"input_values": {0: "batch", 1: "time"}}


class TorchEncoder(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layer = torch.nn.TransformerEncoderLayer(WIDTH, HEADS, 2 * WIDTH, batch_first=True)
        self.encoder = torch.nn.TransformerEncoder(layer, LAYERS, enable_nested_tensor=False)

    def forward(self, *args: torch.Tensor) -> Any:
        return self.encoder(args[0], src_key_padding_mask=args[1] == 0)


def torch_encoder(*, fixed_length: bool = False) -> Recipe:
    def step(batch: int, length: int) -> Feed:
        mask = tokens(batch, length)["attention_mask"]
        return floats("x", batch, length, WIDTH) | {"attention_mask": mask}

    torch.backends.mha.set_fastpath_enabled(False)  # its one fused op cannot be exported
    feed = step(2, 11)
    axes = dict.fromkeys(feed, {0: "batch"} if fixed_length else SEQUENCE)
    return TorchEncoder(), feed, step(3, 11 if fixed_length else 7), axes


class InvertedResiduals(torch.nn.Module):
    """MobileNetV3's stem and blocks: depthwise convolutions, HardSwish, squeeze and excite."""

    def __init__(self, narrow: int = 16, wide: int = 48) -> None:
        super().__init__()
        nn = torch.nn

        def conv(into: int, out: int, size: int, **options: Any) -> torch.nn.Module:
            layer = nn.Conv2d(into, out, size, padding=size // 2, bias=False, **options)
            return nn.Sequential(layer, nn.BatchNorm2d(out))

        def block() -> torch.nn.Module:
            widen = [conv(narrow, wide, 1), nn.Hardswish(), conv(wide, wide, 3, groups=wide)]
            squeeze = [nn.AdaptiveAvgPool2d(1), nn.Conv2d(wide, 8, 1), nn.ReLU()]
            gate = nn.Sequential(*squeeze, nn.Conv2d(8, wide, 1), nn.Hardsigmoid())
            return nn.ModuleList(
                [nn.Sequential(*widen, nn.Hardswish()), gate, conv(wide, narrow, 1)]
            )

        self.stem = nn.Sequential(conv(3, narrow, 3, stride=2), nn.Hardswish())
        self.blocks = nn.ModuleList(block() for _ in range(LAYERS))

    def forward(self, *args: torch.Tensor) -> Any:
        x = self.stem(args[0])
        for widen, gate, project in self.blocks:
            wide = widen(x)
            x = x + project(wide * gate(wide))
        return x


def mobilenet() -> Recipe:
    feed, test = (floats("pixel_values", batch, 3, 32, 32) for batch in (2, 3))
    return InvertedResiduals(), feed, test, {"pixel_values": {0: "batch"}}


BART = hf.BartConfig(
    vocab_size=VOCABULARY,
    d_model=WIDTH,
    decoder_layers=LAYERS,
    decoder_attention_heads=HEADS,
    decoder_ffn_dim=2 * WIDTH,
)
T5 = hf.T5Config(
    vocab_size=VOCABULARY,
    d_model=WIDTH,
    d_kv=WIDTH // HEADS,
    d_ff=2 * WIDTH,
    num_layers=LAYERS,
    num_heads=HEADS,
    feed_forward_proj="gated-gelu",
)
DEBERTA = hf.DebertaV2Config(**TEXT, relative_attention=True, pos_att_type=["p2c", "c2p"])
SWIN = hf.SwinConfig(image_size=32, embed_dim=32, depths=[2], num_heads=[HEADS], window_size=4)
CONVNEXT = hf.ConvNextConfig(num_stages=2, hidden_sizes=[16, 32], depths=[1, 1])
WAV2VEC2 = hf.Wav2Vec2Config(
    **COMMON,
    conv_dim=[32, 32],
    conv_stride=[5, 2],
    conv_kernel=[10, 3],
    num_conv_pos_embeddings=16,
    num_conv_pos_embedding_groups=4,
)
DISTILBERT = hf.DistilBertConfig(
    vocab_size=VOCABULARY, dim=WIDTH, n_heads=HEADS, n_layers=LAYERS, hidden_dim=2 * WIDTH
)
decoder = partial(text, use_cache=False)

# Suffixes: tsN = TorchScript exporter at opset N, dynN = dynamo exporter.
ARCHITECTURES: dict[str, Callable[[], Recipe]] = {
    "distilbert-eager-ts13": partial(text, DISTILBERT),
    "bart-decoder-eager-ts14": partial(cross_decoder, BART, "eager"),
    "llama-cache-eager-ts14": partial(cached, hf.LlamaConfig(**GROUPED), "eager"),
    "qwen2-cache-sdpa-ts17": partial(cached, hf.Qwen2Config(**GROUPED), "sdpa"),
    "t5-decoder-eager-ts17": partial(cross_decoder, T5, "eager"),
    "t5-decoder-cache-eager-ts15": partial(cross_decoder, T5, "eager", past=4),
    "gpt2-cache-sdpa-ts14": partial(cached, hf.GPT2Config(**GPT), "sdpa"),
    "gptneox-sdpa-ts16": partial(decoder, hf.GPTNeoXConfig(**TEXT), "sdpa"),
    "gptj-eager-ts14": partial(decoder, hf.GPTJConfig(**GPT, rotary_dim=8)),
    "bloom-eager-ts14": partial(decoder, hf.BloomConfig(**GPT, hidden_size=WIDTH)),
    "mpnet-eager-ts13": partial(text, hf.MPNetConfig(**TEXT)),
    "deberta-eager-ts17": partial(text, DEBERTA),
    "clip-text-eager-ts14": partial(text, hf.CLIPTextConfig(**TEXT)),
    "swin-eager-ts17": partial(image, SWIN),
    "convnext-ts13": partial(image, CONVNEXT),
    "mobilenetv3-ts13": mobilenet,
    "wav2vec2-sdpa-ts14": partial(speech, WAV2VEC2, "sdpa"),
    # TorchScript bakes the length into this module's Reshape.
    "torch-encoder-ts17": partial(torch_encoder, fixed_length=True),
    "llama-float16-eager-ts17": partial(
        half_precision, hf.LlamaConfig(**GROUPED), "eager", use_cache=False
    ),
    "llama-cache-sdpa-dyn23": partial(cached, hf.LlamaConfig(**GROUPED), "sdpa"),
    "qwen3-cache-eager-dyn21": partial(cached, hf.Qwen3Config(**GROUPED), "eager"),
    "bart-decoder-cache-sdpa-dyn18": partial(cross_decoder, BART, "sdpa", past=4),
    "phi-cache-sdpa-dyn20": partial(cached, hf.PhiConfig(**TEXT), "sdpa"),
    "gemma-eager-dyn18": partial(decoder, hf.GemmaConfig(**GROUPED)),
    "distilbert-sdpa-dyn23": partial(text, DISTILBERT, "sdpa"),
    "clip-vision-sdpa-dyn19": partial(
        image, hf.CLIPVisionConfig(**COMMON, image_size=32, patch_size=8), "sdpa"
    ),
    "convnext-dyn22": partial(image, CONVNEXT),
    "torch-encoder-dyn20": torch_encoder,
}


def build(path: Path) -> None:
    exporter = path.stem.rpartition("-")[2]
    torch.manual_seed(0)
    module, feed, test, axes = ARCHITECTURES[path.stem]()
    randomize(module)
    presents = [name.replace("past_key_values", "present") for name in feed if "past" in name]
    opset, dynamo = int(exporter[-2:]), exporter.startswith("dyn")
    export(path, module, feed, axes, opset, dynamo=dynamo, outputs=["output", *presents])
    np.savez(path.with_suffix(".small.npz"), **test)


def main(argv: list[str]) -> int:
    if not argv:
        sys.exit(__doc__)
    folder = Path(argv[0])
    folder.mkdir(parents=True, exist_ok=True)
    failures = 0
    for name in argv[1:] or ARCHITECTURES:
        path = folder / f"{name}.onnx"
        try:
            if not path.with_suffix(".small.npz").exists():
                build(path)
            print(f"{name}: {path.stat().st_size / 1e3:.0f} kB", flush=True)
        except Exception as error:  # one exporter's refusal should not cost the other models
            failures += 1
            print(f"{name}: failed: {' '.join(str(error).split())[:400]}", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
