"""Whole models of random blocks, with subgraphs, extra readers and extra outputs."""

import contextlib

from onnxfuse.rules import catalog
from tests.generated import kernels, layers, plumbing, vision
from tests.generated.attention import attention
from tests.generated.spelling import Speller
from tests.support import runtime
from tests.support.graphs import Value
from tests.support.judge import NEWEST, Original

_SIZES = (
    {"B": 2, "S": 5, "L": 3, "P": 2},
    {"B": 1, "S": 1, "L": 1, "P": 0},
    {"B": 3, "S": 1, "L": 4, "P": 3},
    {"B": 1, "S": 3, "L": 1, "P": 0},
)
# Each of these counts where the original accepts it.
_EMPTY_SIZES = (
    {"B": 0, "S": 3, "L": 2, "P": 1},
    {"B": 2, "S": 0, "L": 2, "P": 1},
    {"B": 2, "S": 3, "L": 0, "P": 0},
)
_NEVER_EMPTY = ("InstanceNormalization", "GroupNormalization")


def _residual(g, x):
    return g.plus(x, _block(g, x))


def _branch(g, x):
    condition = g.either(
        lambda: g.Greater(g.size(x, 1), g.pick(0, 1, 3)),
        lambda: g.const(g.chance(0.5)),
        lambda: g.Equal(g.size(x, 2), g.width),
        lambda: g.Equal(g.size(x, 0), 1),
    )
    return g.branch(condition, lambda: _block(g, x), lambda: _block(g, x) if g.chance(0.5) else x)


def _loop(g, x):
    return g.loop(g.pick(2, 1, 0), x, g.shape, lambda state: _block(g, g.pick(state, state, x)))


def _scan(g, x):
    stacked = g.scan(g.unsqueeze(x, 0), g.shape, lambda each: _block(g, each))
    return g.squeeze(stacked, 0)


_BLOCKS = (
    *[layers.norm, layers.product, attention] * 4,
    *[layers.activation, layers.convolution, plumbing.needless, _residual] * 2,
    *[kernels.kernel] * 3,
    plumbing.layout,
    plumbing.casts,
    _branch,
    _loop,
    _scan,
)


def _block(g, x):
    has_room = len(g.initializers) < 60 and g.depth < 2
    g.depth += 1
    y = g.pick(*g.blocks)(g, x) if has_room else layers.activation(g, x)
    g.depth -= 1
    return y


def _taps(g):
    """Values from inside the blocks, as outputs or with one more reader."""
    tensors = (n for n in g.nodes if n.op_type != "Constant" and "Sequence" not in n.op_type)
    interior = [name for node in tensors for name in node.output]
    for _ in range(g.pick(0, 0, 0, 1, 2) if interior else 0):
        value = Value(g, g.pick(*interior))
        yield g.either(
            lambda v=value: v, lambda v=value: g.Shape(v), lambda v=value: g.unsqueeze(v, 0)
        )


def _flags(g, outputs):
    """Flags that keep the results."""
    choices = {
        "runtimes": g.pick(NEWEST, NEWEST, "onnxruntime:1.22"),
        "opset": g.random.randint(max(g.opset - 4, 13), g.opset + 4),
        "outputs": [g.pick(*outputs).name],
        "fix_dims": {"B": 2} if g.batch == "B" else {},
        "disable": [g.pick(*catalog()).name],
        "strip": True,
        "freeze_initializers": True,
    }
    return {name: value for name, value in choices.items() if value and g.chance(0.15)}


def generate(random, *, for_vision=False):
    """A valid model with its feeds and results, and flags for it. `random` is a `random.Random`."""
    g = Speller(random)
    g.blocks = (*_BLOCKS, *vision.BLOCKS) if for_vision else _BLOCKS
    x = g.input(*g.shape)
    for _ in range(g.pick(1, 1, 2, 2, 3)):
        x = _block(g, x)
    ending = g.pick(
        None, None, plumbing.head, plumbing.head, plumbing.layout_chain, plumbing.shape_arithmetic
    )
    results = [ending(g, x) if ending else g.Identity(x), *_taps(g)]
    outputs = {value.name: value for value in results}.values()
    model, flags = g.model(*outputs, sizes=_SIZES), _flags(g, outputs)
    fixed = flags.get("fix_dims", {})
    feeds = g.feeds([each | fixed for each in _SIZES])
    empty = g.pick(*_EMPTY_SIZES)
    # onnxruntime crashes on these with an empty image.
    has_images = any(each.op_type in _NEVER_EMPTY for each in runtime.nodes_in(model.graph))
    unusual = g.feeds([empty | fixed]) if empty["S"] or not has_images else []
    for feed in (*unusual, *_uneven(g, fixed)):
        with contextlib.suppress(Exception):
            runtime.run(model, [feed])
            feeds.append(feed)
    return Original(model, feeds, g.precision), flags


def _uneven(g, fixed):
    """Feeds in which some inputs have a batch of one, which the original may broadcast."""
    one, several = g.feeds([_SIZES[0] | {"B": size} | fixed for size in (1, 3)])
    for _ in range(2 * (len(one) > 1)):
        yield {name: g.pick(one, several)[name] for name in one}
