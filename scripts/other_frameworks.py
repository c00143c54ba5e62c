"""Export models from Keras or from JAX.

    python scripts/other_frameworks.py OUT_DIR keras    # needs tensorflow-cpu and tf2onnx
    python scripts/other_frameworks.py OUT_DIR jax      # needs jax2onnx
    python scripts/other_frameworks.py OUT_DIR keras-vision

The first two write one transformer block, beside those of architectures.py. The third writes two
image classifiers, beside those of vision_corpus.py. The two frameworks pin their dependencies
differently, so give each an environment of its own.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx

WIDTH, HEADS, LENGTH = 64, 4, 11
RNG = np.random.default_rng(0)


def perturbed(weight: Any) -> Any:
    """No scale stays at one and no bias at zero, which would hide a rule that drops them."""
    return weight + RNG.normal(0, 0.1, weight.shape).astype(np.float32)


def keras_block() -> onnx.ModelProto:
    import keras
    import tensorflow as tf
    import tf2onnx

    layers = keras.layers
    x = keras.Input((None, WIDTH))
    keep = keras.Input((1, None), dtype="bool")
    attended = layers.MultiHeadAttention(HEADS, WIDTH // HEADS)(x, x, attention_mask=keep)
    middle = layers.LayerNormalization(epsilon=1e-6)(x + attended)
    # The exact form is written with Erfc, which tf2onnx cannot convert.
    hidden = keras.activations.gelu(layers.Dense(2 * WIDTH)(middle), approximate=True)
    fed = layers.Dense(WIDTH)(hidden)
    model = keras.Model([x, keep], layers.LayerNormalization(epsilon=1e-6)(middle + fed))
    model.set_weights([perturbed(weight) for weight in model.get_weights()])

    signature = [
        tf.TensorSpec((None, None, WIDTH), tf.float32, name="x"),
        tf.TensorSpec((None, None), tf.int64, name="attention_mask"),
    ]
    function = tf.function(lambda x, mask: model([x, tf.cast(mask[:, None, :], tf.bool)]))
    exported: onnx.ModelProto = tf2onnx.convert.from_function(function, signature, opset=17)[0]
    return exported


def keras_classifier(folder: Path, design: str) -> None:
    import keras
    import tensorflow as tf
    import tf2onnx

    keras.utils.set_random_seed(0)
    # tf2onnx would take the constants of a preprocessing layer for inputs.
    settings = {} if design == "MobileNetV2" else {"include_preprocessing": False}
    model = getattr(keras.applications, design)(
        weights=None, classifier_activation=None, **settings
    )
    # With their first statistics, the norms would let the signal die out within a few layers.
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
            layer.beta.assign(perturbed(layer.beta.numpy()) + 1)
    images = RNG.standard_normal((4, 224, 224, 3), np.float32)
    model(images, training=True)
    signature = [tf.TensorSpec((None, 224, 224, 3), tf.float32, name="images")]
    function = tf.function(lambda x: model(x))
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(
        tf2onnx.convert.from_function(function, signature, opset=17)[0], folder / "model.onnx"
    )
    np.savez(folder.with_name(f"{folder.name}.model.npz"), images=images[:1])


def jax_block() -> onnx.ModelProto:
    import jax
    from flax import nnx
    from jax2onnx import to_onnx

    rngs = nnx.Rngs(0)
    parts = (
        nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, rngs=rngs),
        nnx.Linear(WIDTH, 2 * WIDTH, rngs=rngs),
        nnx.Linear(2 * WIDTH, WIDTH, rngs=rngs),
        nnx.LayerNorm(WIDTH, rngs=rngs),
        nnx.LayerNorm(WIDTH, rngs=rngs),
    )
    for part in parts:
        nnx.update(part, jax.tree.map(perturbed, nnx.state(part, nnx.Param)))
    attend, up, down, first_norm, second_norm = parts

    def block(x: Any, mask: Any) -> Any:
        x = first_norm(x + attend(x, mask=mask[:, None, None, :] > 0))
        return second_norm(x + down(nnx.gelu(up(x))))

    batch, length = "batch", "sequence"
    inputs = [(batch, length, WIDTH), (batch, length)]
    exported: onnx.ModelProto = to_onnx(block, inputs, opset=21)
    return exported


def save(model: onnx.ModelProto, path: Path) -> None:
    x, mask = model.graph.input
    mask_type = onnx.helper.tensor_dtype_to_np_dtype(mask.type.tensor_type.elem_type)
    keep = np.ones((3, LENGTH), mask_type)
    keep[1, -2:] = keep[2, :3] = 0
    feed = {x.name: RNG.standard_normal((3, LENGTH, WIDTH), np.float32), mask.name: keep}
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)
    np.savez(path.with_suffix(".small.npz"), **feed)
    print(f"{path.stem}: {path.stat().st_size / 1e3:.0f} kB")


FRAMEWORKS = {"keras": (keras_block, "keras-block-tf17"), "jax": (jax_block, "flax-block-jax21")}
CLASSIFIERS = {"keras-mobilenet": "MobileNetV2", "keras-efficientnet": "EfficientNetV2B0"}

if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[2] not in (*FRAMEWORKS, "keras-vision"):
        sys.exit(__doc__)
    if sys.argv[2] in FRAMEWORKS:
        export, name = FRAMEWORKS[sys.argv[2]]
        save(export(), Path(sys.argv[1], f"{name}.onnx"))
    else:
        for name, design in CLASSIFIERS.items():
            keras_classifier(Path(sys.argv[1], name), design)
