"""In a folder, a decoder gets what its encoder gives for `--inputs`."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from onnxfuse.options import Options, VerifyOptions
from onnxfuse.parity.folder_flags import flags_by_model
from onnxfuse.parity.folders import verify_folders
from tests.support.networks import TOKENIZER, parse

X = np.float32([[[100, 101], [102, 103], [104, 105]]])
STATES = "float[B,S,2] encoder_hidden_states"


def encoder(output="last_hidden_state", width=2):
    return parse(f"(float[B,S,{width}] x) => (float[B,S,{width}] {output}) {{ {output} = Neg(x) }}")


def decoder(name="encoder_hidden_states", body="y = Abs(%s)"):
    return parse(f"(float[B,S,2] {name}) => (float[B,S,2] y) {{ {body % name} }}")


def counter(inputs, outputs, body):
    """Its best token is the last one plus 1."""
    return parse(
        f"""(int64[B,T] input_ids, {inputs}) => (float[B,T,6] logits, {outputs}) {{
            rows = Gather(table, input_ids)  logits = MatMul(rows, shift)  {body} }}""",
        table=np.eye(6),
        shift=np.roll(np.eye(6), 1, axis=1),
    )


def save(folder="in", **models):
    Path(folder).mkdir(exist_ok=True)
    for name, model in models.items():
        onnx.save(model, f"{folder}/{name}.onnx")
    return {name: Path(f"{folder}/{name}.onnx") for name in models}


def inputs_of(sources, **models):
    paths = save(**models)
    flags = flags_by_model(list(paths.values()), Options(inputs=sources))
    return {n: [getattr(each, "feed", each) for each in flags[p].inputs] for n, p in paths.items()}


@pytest.mark.parametrize(
    ("output", "name"),
    [("last_hidden_state", "encoder_hidden_states"), ("latent", "latent"), ("code", "z")],
)
def test_a_decoder_gets_the_encoders_output(output, name):
    found = inputs_of({"x": X}, encoder=encoder(output), decoder=decoder(name), other=decoder("w"))
    (feed,) = found["decoder"]
    assert np.array_equal(feed[name], -X)
    assert found["other"] == []


def test_states_of_another_width_are_not_passed_on():
    x = np.ones((1, 2, 5), "f")
    assert inputs_of({"x": x}, encoder=encoder(width=5), decoder=decoder())["decoder"] == []


def test_feeds_of_its_own_are_kept():
    np.savez("own.npz", encoder_hidden_states=X)
    found = inputs_of([{"x": X}, "own.npz"], encoder=encoder(), decoder=decoder())
    assert found["decoder"] == ["own.npz"]


def test_a_decoder_with_a_cache_picks_its_own_tokens():
    Path("config.json").write_text('{"decoder_start_token_id": 1, "eos_token_id": 4}')
    cached = counter(
        f"{STATES}, float[B,P,6] past_key",
        "float[B,Q,6] present_key",
        "present_key = Concat <axis = 1> (past_key, rows)",
    )
    prompt, step = inputs_of({"x": X}, encoder=encoder(), decoder=cached)["decoder"]
    assert (prompt["input_ids"].tolist(), prompt["past_key"].size) == ([[1, 2, 3]], 0)
    assert (step["input_ids"].tolist(), step["past_key"].argmax(-1).tolist()) == ([[3]], [[1, 2]])
    assert np.array_equal(step["encoder_hidden_states"], -X)


def test_text_reaches_both_decoders_through_the_encoder():
    Path("tokenizer.json").write_text(json.dumps(TOKENIZER))
    Path("config.json").write_text('{"decoder_start_token_id": 3, "eos_token_id": [5]}')
    Path("a.txt").write_text("red fox\nfox\n")
    reader = parse(
        """(int64[B,S] input_ids, int64[B,S] attention_mask) => (float[B,S,2] last_hidden_state) {
            last_hidden_state = Gather(table, input_ids) }""",
        table=np.arange(8.0).reshape(4, 2),
    )
    mask = "int64[B,S] encoder_attention_mask"
    first = counter(
        f"{mask}, {STATES}",
        "float[B,T,6] present_key, float[B,S,2] present_cross",
        "present_key = Identity(rows)  present_cross = Neg(encoder_hidden_states)",
    )
    later = counter(
        f"{mask}, float[B,P,6] past_key, float[B,S,2] past_cross",
        "float[B,Q,6] present_key",
        "present_key = Concat <axis = 1> (past_key, rows)",
    )
    found = inputs_of("a.txt", encoder=reader, decoder=first, decoder_with_past=later)
    (prompt,), (step,) = found["decoder"], found["decoder_with_past"]
    assert (prompt["input_ids"].tolist(), step["input_ids"].tolist()) == ([[3, 4]] * 2, [[5]] * 2)
    assert step["past_cross"][..., 0].tolist() == [[-2, -4], [-4, 0]]
    for feed in (prompt, step):
        assert feed["encoder_attention_mask"].tolist() == [[1, 1], [1, 0]]


@pytest.mark.parametrize(
    ("body", "budget", "status"),
    [
        # Wrong only on states as large as the real ones.
        ("a = Abs(%s)  most = Constant <value = float {50}> ()  y = Min(a, most)", 0.05, "failed"),
        # Wrong only on invented states, which an exact check still includes.
        ("y = Neg(%s)", None, "failed"),
        ("y = Neg(%s)", 0.05, "passed"),
    ],
)
def test_a_budget_rests_on_real_states_and_an_exact_check_on_both(body, budget, status):
    save("a", encoder=encoder(), decoder=decoder())
    save("b", encoder=encoder(), decoder=decoder(body=body))
    _, found = verify_folders("a", "b", VerifyOptions(inputs={"x": X}, max_error=budget))
    assert (found["encoder.onnx"].status, found["decoder.onnx"].status) == ("passed", status)
