import json

import numpy as np
import pytest

from onnxfuse.errors import InputError
from onnxfuse.options import RunOptions
from onnxfuse.pipeline.bench import bench
from onnxfuse.run.timing import FEWEST_ROUNDS, speedup
from tests.support import networks


def test_every_model_is_timed_on_every_input(tmp_path):
    paths = [networks.save(networks.convnet(), tmp_path, name) for name in ("a", "b")]
    inputs = [{"image": np.ones((batch, 3, 8, 8), np.float32)} for batch in (1, 2)]
    result = bench(paths, RunOptions(inputs=inputs), threads=1, profile=True, seconds=0)
    assert [case.label for case in result.cases] == ["input 1", "input 2"]
    first, second = result.cases[0].timings
    assert (first.model, second.model) == tuple(map(str, paths))
    assert first.speedup_low == first.speedup == first.speedup_high == 1
    assert second.speedup_low <= second.speedup <= second.speedup_high
    assert 0 < second.median_ms <= second.p95_ms
    assert second.runs >= FEWEST_ROUNDS
    assert sum(op.calls for op in second.ops if "Conv" in op.op_type) == 3
    assert sum(op.share for op in second.ops) == pytest.approx(1)
    assert json.loads(json.dumps(result.to_dict()))["schema_version"] == 1


def test_invented_input_follows_the_flags(tmp_path):
    path = networks.save(networks.encoder(), tmp_path)
    (case,) = bench([path], RunOptions(dims={"seq": 20}), seconds=0).cases
    assert "seq=20" in case.label
    assert case.timings[0].ops == []


def test_the_ratio_ignores_a_slow_spell_of_the_machine():
    rng = np.random.default_rng(0)
    spell = np.repeat([1.0, 3.0], 20)
    ratio, low, high = speedup(2 * spell * rng.normal(1, 0.02, 40), spell * rng.normal(1, 0.02, 40))
    assert 1.9 < low < ratio < high < 2.1


def test_a_model_that_does_not_take_the_input_is_named(tmp_path):
    paths = [
        networks.save(networks.gated(), tmp_path),
        networks.save(networks.convnet(), tmp_path, "b"),
    ]
    with pytest.raises(InputError, match=r"b\.onnx does not run"):
        bench(paths, RunOptions(), seconds=0)
