"""Export untrained vision models beside those of deployed_corpus.py, in the same form.

    python scripts/vision_corpus.py OUT_DIR [NAME ...]

Needs what deployed_corpus.py needs, and ultralytics. other_frameworks.py adds the Keras ones.
"""

import sys
from functools import partial
from pathlib import Path

import torch
import transformers as hf
from corpus import Positional, floats
from deployed_corpus import BATCH, build_folders, save_feed, untrained

IMAGE_AXES = {0: "batch", 2: "height", 3: "width"}


def yolo(folder: Path, design: str) -> None:
    """As ultralytics' own exporter writes it, with a dynamic size."""
    from ultralytics import YOLO

    detector = YOLO(design)
    # With their first statistics, the norms would let the signal die out within a few layers.
    for layer in detector.model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1
            layer.bias.data += 1
    with torch.no_grad():
        detector.model.train()(torch.rand(4, 3, 320, 320))
    detector.model.eval().pt_path = str(folder / "model.pt")
    detector.export(format="onnx", dynamic=True, simplify=False, opset=17)
    save_feed(folder, {"images": torch.rand(1, 3, 320, 320).numpy()})


def unet(folder: Path) -> None:
    from diffusers import UNet2DConditionModel

    model = UNet2DConditionModel(
        block_out_channels=(64, 128),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=64,
        attention_head_dim=2,
    )
    feed = floats("sample", 2, 4, 32, 32) | floats("timestep", 2)
    feed |= floats("encoder_hidden_states", 2, 20, 64)
    axes = {"sample": IMAGE_AXES, "timestep": BATCH, "encoder_hidden_states": BATCH | {1: "tokens"}}
    untrained(folder, Positional(model, list(feed)), feed, axes)


def convnext(folder: Path) -> None:
    config = hf.ConvNextConfig(hidden_sizes=[48, 96, 192, 384], depths=[2, 2, 3, 2], num_labels=100)
    feed = floats("pixel_values", 2, 3, 224, 224)
    module = Positional(hf.ConvNextForImageClassification(config), list(feed))
    untrained(folder, module, feed, {"pixel_values": BATCH})


if __name__ == "__main__":
    designs = {"yolo8": "yolov8n.yaml", "yolo11": "yolo11n.yaml"}
    detectors = {name: partial(yolo, design=design) for name, design in designs.items()}
    build_folders({**detectors, "unet": unet, "convnext": convnext}, sys.argv[1:])
