"""Models that return what they are given, so that a test states both results outright."""

import numpy as np

from onnxfuse import verify
from tests.support.networks import parse


def echo(source, shape, tail="", output="y", result="float[]"):
    dims = ",".join(["N", *map(str, shape[1:])])
    signature = f"(float[{dims}] old, float[{dims}] new) => ({result} {output})"
    return parse(f"{signature} {{ h = Identity({source}) {tail or f'{output} = Identity(h)'} }}")


def judged(old, new, tail="", *, output="y", result="float[]", batches=1, **budget):
    old, new = np.float32(old), np.float32(new)
    parts = zip(np.array_split(old, batches), np.array_split(new, batches), strict=True)
    inputs = [{"old": a, "new": b} for a, b in parts]
    models = (echo(each, old.shape, tail, output, result) for each in ("old", "new"))
    return verify(*models, inputs=inputs, **budget)


def figure(parity, metric):
    return next(each for each in parity.figures if each.metric == metric)


def scores_for(labels, classes):
    return 5 * np.eye(classes)[labels] - 1
